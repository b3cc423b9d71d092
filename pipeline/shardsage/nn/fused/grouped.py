"""A linear map with weights for each group of rows, such as a node type's or a relation's.

Each group's products are added to the output a few rows at a time, while they are in the cache. So time follows
the rows that there are, and not the rows times the groups.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn import tensors
from shardsage.nn.fused import kernels
from shardsage.nn.tensors import beside, to_array
from shardsage.store.csr import group_order
from shardsage.store.native import Array

_RUN_ROWS = 1024
_SHAPE_BITS = 3  # oneDNN compiles a product anew for each shape, so row counts round up to this many bits
_GAIN = 0.6


@dataclass(frozen=True)
class Groups:
    """Members, group after group. Each takes one row of the input to one of the output."""

    bounds: Array  # int64 [groups + 1]
    rows: Array  # int64 [members]
    into: Array  # int64 [members]
    extras: Array  # float32 [members, extras]: further inputs

    @staticmethod
    def of(groups: Array, count: int, *, bias: bool) -> "Groups":
        """Row i is in `groups[i]`, and stays row i."""
        order, bounds = group_order(groups, count)
        return Groups(bounds, order, order, np.ones((len(order), int(bias)), np.float32))


class GroupedLinear(nn.Module):
    """Group g reads the first `widths[g]` columns, and the extras. One with the width None has no members."""

    def __init__(self, widths: Sequence[int | None], extras: int, width_out: int) -> None:
        super().__init__()
        self.weights = nn.ParameterDict()
        for group, width in enumerate(widths):
            if width is not None:
                weight, bound = torch.zeros(width_out, width + extras), _GAIN * (3 / max(width, 1)) ** 0.5
                weight[:, :width].uniform_(-bound, bound)
                self.weights[str(group)] = weight

    def forward(self, x: Tensor, groups: Groups, out: Tensor) -> Tensor:
        """Adds to `out`, in place. The compiled kernels do the work where they can run."""
        if not tensors.has_kernels(x.device):
            return self.portable(x, groups, out)
        return _Grouped.apply(out, x.contiguous(), groups, list(map(int, self.weights)), *self.weights.values())

    def portable(self, x: Tensor, groups: Groups, out: Tensor) -> Tensor:
        sizes = np.diff(groups.bounds).tolist()
        rows, extras = x.index_select(0, beside(groups.rows, x)).split(sizes), beside(groups.extras, x).to(x)
        products = []
        for name, weight in self.weights.items():
            own, width = slice(*groups.bounds[int(name) :][:2]), weight.shape[1] - extras.shape[1]
            products.append(torch.cat([rows[int(name)][:, :width], extras[own]], dim=1) @ weight.to(x).T)
        return out.index_add_(0, beside(groups.into, x), torch.cat(products))


def _runs(groups: Groups, group: int) -> Iterator[tuple[slice, int]]:
    """Some members, and the rows of their matrix."""
    first, stop = groups.bounds[group : group + 2].tolist()
    for start in range(first, stop, _RUN_ROWS):
        count = min(_RUN_ROWS, stop - start)
        step = 1 << max(4, count.bit_length() - _SHAPE_BITS)
        yield slice(start, start + count), -(-count // step) * step


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, out: Tensor, x: Tensor, groups: Groups, numbers: list[int], *weights: Tensor
    ) -> Tensor:
        inputs, outputs = to_array(x), to_array(out)
        ctx.groups, ctx.shape, ctx.work = groups, x.shape, []
        for group, weight in zip(numbers, weights, strict=True):
            runs, weight = [], weight.detach().to(x.dtype)
            for run, rows in _runs(groups, group):
                taken = x.new_empty((rows, weight.shape[1]))
                kernels.take_rows(inputs, groups.rows[run], groups.extras[run], to_array(taken))
                kernels.add_rows_at(to_array(taken @ weight.T), weight.shape[0], groups.into[run], outputs)
                runs += [(run, taken)] * any(ctx.needs_input_grad)
            ctx.work.append((weight, runs))
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, groups, d_weights = grads[0].contiguous(), ctx.groups, []
        d_x, outputs = grad.new_zeros(ctx.shape) if ctx.needs_input_grad[1] else None, to_array(grad)
        no_extras = np.empty((0, 0), np.float32)
        for weight, runs in ctx.work:
            d_weights.append(d_weight := torch.zeros(weight.shape))
            for run, taken in runs:
                own = grad.new_empty((len(taken), len(weight)))
                kernels.take_rows(outputs, groups.into[run], no_extras, to_array(own))
                d_weight += own.T @ taken
                if d_x is not None:
                    width = weight.shape[1] - groups.extras.shape[1]
                    kernels.add_rows_at(to_array(own @ weight), width, groups.rows[run], to_array(d_x))
        del ctx.work
        return grad, d_x, None, None, *d_weights
