"""Differentiable operations over a block's lists, on the compiled kernels where those can run."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardsage.graph import rows
from shardsage.graph.lists import Lists
from shardsage.graph.native import Array
from shardsage.model import kernels, portable, tensors
from shardsage.model.tensors import to_array


def mean(sources: Tensor, block: Lists) -> Tensor:
    """Without a gradient. `sources` is contiguous."""
    out, bases = sources.new_empty((len(block), sources.shape[1])), np.array([sources.data_ptr()])
    like, scales = to_array(sources.new_empty(0)), block.mean_scales()
    rows.weighted_sum(bases, like, block.offsets, block.nodes, block.kernel_weights, scales, to_array(out))
    return out


def own_and_mean(sources: Tensor, block: Lists) -> tuple[Tensor, Tensor]:
    """The targets' own rows and the mean of their neighbours', with one gradient for both."""
    if not tensors.has_kernels(sources.device):
        return sources[: len(block)], portable.reduce(sources, block, "mean")
    return _Mean.apply(sources.contiguous(), block, None)


def activated_mean(
    x: Tensor, block: Lists, keys: Array, purpose: np.uint64, rate: float
) -> tuple[Tensor, Tensor]:
    """`own_and_mean` after `relu_dropout`, whose gradients together take one pass over memory, not three."""
    if not tensors.has_kernels(x.device):
        return own_and_mean(relu_dropout(x, keys, purpose, rate), block)
    with torch.no_grad():  # nothing that made `x` needs it for its own gradient
        relu_dropout(x.data, keys, purpose, rate)
    return _Mean.apply(x, block, 1 / (1 - rate))


def relu_dropout(x: Tensor, keys: Array, purpose: np.uint64, rate: float) -> Tensor:
    """Overwrites `x`."""
    if tensors.has_kernels(x.device):
        return _ReluDropout.apply(x, keys, purpose, rate)
    return portable.dropout(x.relu_(), keys, purpose, rate) if rate else x.relu_()


def input_dropout(x: Tensor, keys: Array, purpose: np.uint64, rate: float) -> Tensor:
    """For features, which need no gradient."""
    if rate and not tensors.has_kernels(x.device):
        return portable.dropout(x, keys, purpose, rate)
    if rate:
        x = x.clone()
        kernels.dropout(to_array(x), kernels.dropout_streams(keys[: len(x)], purpose), rate, False)
    return x


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, block: Lists, gate_scale: float | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(sources)
        ctx.block, ctx.gate_scale = block, gate_scale
        return sources[: len(block)].clone(), mean(sources, block)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (sources,), (own, pooled) = ctx.saved_tensors, (to_array(grad.contiguous()) for grad in grads)
        turned, out = ctx.block.turned(len(sources)), torch.empty_like(sources)
        gate, scale = to_array(sources if ctx.gate_scale else sources[:0]), ctx.gate_scale or 1.0
        kernels.sum_backward(
            own, pooled, turned.offsets, turned.nodes, turned.weights, gate, scale, to_array(out)
        )
        return out, None, None


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Array, purpose: np.uint64, rate: float) -> Tensor:
        kernels.dropout(to_array(x), kernels.dropout_streams(keys[: len(x)], purpose), rate, True)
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
