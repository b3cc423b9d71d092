"""A linear map with weights for each group of rows, such as a node type's or a relation's.

Products are added to the output a few rows at a time, while they are in the cache. Groups that mostly lead to
the same rows, as a node type and its dense relations do, stand side by side in one product. A sparse group has
its own, so time follows the rows that there are, and not the rows times the groups.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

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
_DENSE = 0.6  # the share of a node type's rows from which a relation joins its product
_NOTHING = np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Groups:
    """Members, group after group. Each takes one row of the input to one of the output."""

    bounds: Array  # int64 [groups + 1]
    rows: Array  # int64 [members]
    into: Array  # int64 [members], distinct within a group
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
        """Adds to `out`, in place."""
        return add_products(out, Term(self, x, groups))

    def portable(self, x: Tensor, groups: Groups, out: Tensor) -> Tensor:
        sizes = np.diff(groups.bounds).tolist()
        rows, extras = x.index_select(0, beside(groups.rows, x)).split(sizes), beside(groups.extras, x).to(x)
        products = []
        for name, weight in self.weights.items():
            own, width = slice(*groups.bounds[int(name) :][:2]), weight.shape[1] - extras.shape[1]
            products.append(torch.cat([rows[int(name)][:, :width], extras[own]], dim=1) @ weight.to(x).T)
        return out.index_add_(0, beside(groups.into, x), torch.cat(products))


class Term(NamedTuple):
    linear: GroupedLinear
    x: Tensor
    groups: Groups


def add_products(out: Tensor, *terms: Term, stock: bool = False) -> Tensor:
    """In place. Of several terms, the first leads to each row once, and overwrites it."""
    if stock or not tensors.has_kernels(out.device):
        out = out.zero_() if len(terms) > 1 else out
        for linear, x, groups in terms:
            out = linear.portable(x, groups, out)
        return out
    weights = [weight for term in terms for weight in term.linear.weights.values()]
    return _Grouped.apply(out, _products(terms), len(terms), *(term.x.contiguous() for term in terms), *weights)


class _Part(NamedTuple):
    """One group's columns in a product."""

    term: int
    weight: int  # among those of all terms
    groups: Groups
    members: Array  # int64 [the product's rows]; -1 where the group has none


class _Product(NamedTuple):
    into: Array
    parts: list[_Part]

    def runs(self) -> Iterator[tuple[slice, int]]:
        """Some of its rows, and the rows of their matrix."""
        for start in range(0, len(self.into), _RUN_ROWS):
            count = min(_RUN_ROWS, len(self.into) - start)
            step = 1 << max(4, count.bit_length() - _SHAPE_BITS)
            yield slice(start, start + count), -(-count // step) * step

    def in_place(self, matrix: Tensor, run: slice, rows: int) -> Tensor | None:
        """The run's rows of the output or its gradient, if they stand together there and need no padding."""
        into = self.into[run]
        return matrix[into[0] : into[-1] + 1] if len(into) == rows and (np.diff(into) == 1).all() else None


def _products(terms: Sequence[Term]) -> list[_Product]:
    products: list[_Product] = []
    product_of, places = np.empty((2, len(terms[0].groups.into)), np.int64)  # by row of the output
    numbered = ((term, int(name)) for term, own in enumerate(terms) for name in own.linear.weights)
    for weight, (term, group) in enumerate(numbered):
        groups = terms[term].groups
        members = np.arange(*groups.bounds[group : group + 2])
        if not len(into := groups.into[members]):
            continue
        if term:
            shared = products[number := product_of[into[0]]]
            if len(into) >= _DENSE * len(shared.into) and (product_of[into] == number).all():
                shared.parts.append(_Part(term, weight, groups, spread := np.full(len(shared.into), -1)))
                spread[places[into]] = members
                continue
        elif len(terms) > 1:
            product_of[into], places[into] = len(products), np.arange(len(into))
        products.append(_Product(into, [_Part(term, weight, groups, members)]))
    return products


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, products: list[_Product], terms: int, *given: Tensor) -> Tensor:
        inputs, weights, outputs = list(map(to_array, given[:terms])), given[terms:], to_array(out)
        ctx.shapes, ctx.terms, ctx.work = [own.shape for own in given], terms, []
        for product in products:
            own = [weights[part.weight].detach() for part in product.parts]
            weight, runs = torch.cat(own, dim=1).to(out.dtype).T.contiguous(), []
            edges = [0, *accumulate(each.shape[1] for each in own)]
            for run, rows in product.runs():
                taken = out.new_empty((rows, len(weight)))
                for part, *columns in zip(product.parts, edges, edges[1:], strict=False):
                    source = inputs[part.term], part.groups.rows, part.groups.extras, part.members[run]
                    kernels.take_rows(*source, to_array(taken), *columns)
                overwrites = terms > 1 and not product.parts[0].term
                if overwrites and (direct := product.in_place(out.detach(), run, rows)) is not None:
                    torch.mm(taken, weight, out=direct)
                elif overwrites:
                    outputs[product.into[run]] = to_array(taken @ weight)[: run.stop - run.start]
                else:
                    sums, members = to_array(taken @ weight), np.arange(run.start, run.stop)
                    kernels.add_rows_at(sums, 0, out.shape[1], product.into, members, outputs)
                runs += [(run, taken)] * any(ctx.needs_input_grad)
            ctx.work.append((product, weight, edges, runs))
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, needed = grads[0].contiguous(), ctx.needs_input_grad[3 : 3 + ctx.terms]
        d_inputs = [
            grad.new_zeros(shape) if own else None for own, shape in zip(needed, ctx.shapes, strict=False)
        ]
        d_weights, outputs = dict[int, Tensor](), to_array(grad)
        for product, weight, edges, runs in ctx.work:
            d_weight, spans = (
                torch.zeros(weight.shape),
                list(zip(product.parts, edges, edges[1:], strict=False)),
            )
            for run, taken in runs:
                if (own := product.in_place(grad, run, len(taken))) is None:
                    own, members = grad.new_empty((len(taken), grad.shape[1])), np.arange(run.start, run.stop)
                    kernels.take_rows(outputs, product.into, _NOTHING, members, to_array(own), 0, own.shape[1])
                if own.dtype == d_weight.dtype:
                    d_weight.addmm_(taken.T, own)
                else:
                    d_weight += taken.T @ own
                d_taken = to_array(own @ weight.T) if any(needed) else _NOTHING
                for (term, _, groups, members), start, stop in spans:
                    if (d_x := d_inputs[term]) is not None:
                        columns = start, stop - groups.extras.shape[1]
                        kernels.add_rows_at(d_taken, *columns, groups.rows, members[run], to_array(d_x))
            for part, start, stop in spans:
                d_weights[part.weight] = d_weight[start:stop].T.contiguous()
        del ctx.work
        shapes = enumerate(ctx.shapes[ctx.terms :])
        return (
            grad,
            None,
            None,
            *d_inputs,
            *(d_weights[i] if i in d_weights else torch.zeros(shape) for i, shape in shapes),
        )
