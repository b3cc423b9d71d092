"""Differentiable operations over a block's lists, on the compiled kernels where those can run."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardsage.nn import tensors
from shardsage.nn.fused import kernels, portable
from shardsage.nn.tensors import to_array
from shardsage.store import rows
from shardsage.store.csr import CSR, group_order
from shardsage.store.native import Array


def mean(sources: Tensor, block: CSR) -> Tensor:
    """Without a gradient. `sources` is contiguous."""
    return _summed(sources, block, block.mean_scales(), sources.dtype)


def _summed(sources: Tensor, block: CSR, scales: Array, dtype: torch.dtype) -> Tensor:
    out, bases = sources.new_empty((len(block), sources.shape[1]), dtype=dtype), np.array([sources.data_ptr()])
    like = to_array(sources.new_empty(0))
    rows.weighted_sum(bases, like, block.offsets, block.nodes, block.kernel_weights, scales, to_array(out))
    return out


def weighted_sum(sources: Tensor, lists: CSR, dtype: torch.dtype) -> Tensor:
    """Σ weight · row over each list, as a new tensor of that type."""
    if tensors.has_kernels(sources.device):
        return _Sum.apply(sources.contiguous(), lists, dtype)
    return portable.weighted_sum(sources, lists).to(dtype)


def take(sources: Tensor, positions: Array) -> Tensor:
    """`index_select`, whose gradient on a CPU is far slower."""
    return weighted_sum(sources, CSR(np.arange(len(positions) + 1), positions), sources.dtype)


def own_and_mean(sources: Tensor, block: CSR, targets: int | None = None) -> tuple[Tensor, Tensor]:
    """The targets' own rows and each list's mean, with one gradient for both. By default each has one list."""
    targets = len(block) if targets is None else targets
    if not tensors.has_kernels(sources.device):
        return portable.own_and_mean(sources, block, targets)
    return _Mean.apply(sources.contiguous(), block, targets, None)


def activated_mean(
    x: Tensor, block: CSR, targets: int, keys: Array, rng_key: np.uint64, rate: float
) -> tuple[Tensor, Tensor]:
    """`own_and_mean` after `relu_dropout`, whose gradients together take one pass over memory, not three."""
    if not tensors.has_kernels(x.device):
        return own_and_mean(relu_dropout(x, keys, rng_key, rate), block, targets)
    with torch.no_grad():  # nothing that made `x` needs it for its own gradient
        relu_dropout(x.data, keys, rng_key, rate)
    return _Mean.apply(x, block, targets, 1 / (1 - rate))


def relu_dropout(x: Tensor, keys: Array, rng_key: np.uint64, rate: float) -> Tensor:
    """Overwrites `x`."""
    if tensors.has_kernels(x.device):
        return _ReluDropout.apply(x, keys, rng_key, rate)
    return portable.dropout(x.relu_(), keys, rng_key, rate) if rate else x.relu_()


def input_dropout(x: Tensor, keys: Array, rng_key: np.uint64, rate: float) -> Tensor:
    """For features, which need no gradient."""
    if rate and not tensors.has_kernels(x.device):
        return portable.dropout(x, keys, rng_key, rate)
    if rate:
        x = x.clone()
        kernels.dropout(to_array(x), kernels.dropout_streams(keys[: len(x)], rng_key), rate, False)
    return x


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sources: Tensor, block: CSR, targets: int, gate_scale: float | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(sources)
        ctx.block, ctx.gate_scale = block, gate_scale
        return sources[:targets].clone(), mean(sources, block)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (sources,), (own, pooled) = ctx.saved_tensors, (to_array(grad.contiguous()) for grad in grads)
        transposed = ctx.block.transposed(len(sources))
        out = sources.detach() if ctx.gate_scale else torch.empty_like(sources)  # a gate is of no more use
        gate, scale = to_array(sources if ctx.gate_scale else sources[:0]), ctx.gate_scale or 1.0
        kernels.sum_backward(
            own, pooled, transposed.offsets, transposed.nodes, transposed.weights, gate, scale, to_array(out)
        )
        return out, None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, lists: CSR, dtype: torch.dtype) -> Tensor:
        ctx.lists, ctx.count, ctx.dtype = lists, len(sources), sources.dtype
        return _summed(sources, lists, np.ones(len(lists), np.float32), dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        lists, (order, offsets) = ctx.lists, group_order(ctx.lists.nodes, ctx.count)
        turned = CSR(offsets, lists.targets[order], None if lists.weights is None else lists.weights[order])
        return _summed(grads[0].contiguous(), turned, np.ones(ctx.count, np.float32), ctx.dtype), None, None


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Array, rng_key: np.uint64, rate: float) -> Tensor:
        kernels.dropout(to_array(x), kernels.dropout_streams(keys[: len(x)], rng_key), rate, True)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        ctx.rate = rate
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (output,) = ctx.saved_tensors
        out = torch.empty_like(output)
        kernels.dropout_backward(to_array(output), to_array(grads[0].contiguous()), ctx.rate, to_array(out))
        return out, None, None, None
