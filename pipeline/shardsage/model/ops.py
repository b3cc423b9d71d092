"""Differentiable operations over a block's lists, on the compiled kernels where those can run."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.graph import rows
from shardsage.graph.lists import Lists
from shardsage.graph.native import Array
from shardsage.graph.shard import Reducer
from shardsage.model import kernels, portable, tensors
from shardsage.model.tensors import to_array


def linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """In the input's precision; the weights themselves stay float32."""
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return nn.functional.linear(x, layer.weight.to(x.dtype), bias)


def weighted_sum(sources: Tensor, block: Lists, scales: Array) -> Tensor:
    """Without a gradient. `sources` is contiguous."""
    out, bases = sources.new_empty((len(block), sources.shape[1])), np.array([sources.data_ptr()])
    like = to_array(sources.new_empty(0))
    rows.weighted_sum(bases, like, block.offsets, block.nodes, block.kernel_weights, scales, to_array(out))
    return out


def reduce(sources: Tensor, block: Lists, reducer: Reducer) -> tuple[Tensor, Tensor]:
    """The targets' own rows and the mean or maximum of their neighbours', with one gradient for both."""
    if not tensors.has_kernels(sources.device):
        return sources[: len(block)], portable.reduce(sources, block, reducer)
    return _Reduce.apply(sources.contiguous(), block, reducer)


def relu_dropout(x: Tensor, keys: Array, purpose: np.uint64, rate: float) -> Tensor:
    """Overwrites `x`."""
    if rate and not tensors.has_kernels(x.device):
        return portable.dropout(x.relu_(), keys, purpose, rate)
    return _ReluDropout.apply(x, keys, purpose, rate) if rate else x.relu_()


def input_dropout(x: Tensor, keys: Array, purpose: np.uint64, rate: float) -> Tensor:
    """For features, which need no gradient."""
    if rate and not tensors.has_kernels(x.device):
        return portable.dropout(x, keys, purpose, rate)
    if rate:
        x = x.clone()
        kernels.dropout(to_array(x), kernels.dropout_streams(keys[: len(x)], purpose), rate, False)
    return x


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, block: Lists, reducer: Reducer) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.block, ctx.reducer, ctx.shape = block, reducer, sources.shape
        if reducer == "max":
            out = sources.new_empty((len(block), sources.shape[1]))
            ctx.winners = np.empty(out.shape, np.int32)
            bases, like = np.array([sources.data_ptr()]), to_array(sources.new_empty(0))
            rows.maximum(bases, like, block.offsets, block.nodes, to_array(out), ctx.winners)
        else:
            ctx.scales = block.mean_scales()
            out = weighted_sum(sources, block, ctx.scales)
        return sources[: len(block)].clone(), out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (own, pooled), block = grads, ctx.block
        out = torch.zeros(ctx.shape)
        if own is not None:
            out[: len(block)] = own
        grad = to_array(pooled.contiguous())
        if ctx.reducer == "max":
            kernels.max_backward(grad, ctx.winners, out.numpy())
        else:
            kernels.sum_backward(
                grad, block.offsets, block.nodes, block.kernel_weights, ctx.scales, out.numpy()
            )
        return out.to(pooled.dtype), None, None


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
