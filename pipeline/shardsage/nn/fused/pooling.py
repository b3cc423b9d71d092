"""The mean or maximum of ReLU(W h + b) over each list, a run of sources at a time.

A first layer has a hundred thousand sources. Taken whole, the bias, the ReLU and their gradients would
each be another pass over memory.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.fused import kernels
from shardsage.nn.fused.ops import mean
from shardsage.nn.tensors import to_array
from shardsage.store import rows
from shardsage.store.csr import CSR
from shardsage.store.shard import Reducer

_RUN_VALUES = 1 << 18


def pool(sources: Tensor, dense: nn.Linear, block: CSR, reducer: Reducer) -> Tensor:
    weight, bias = dense.weight.to(sources.dtype), dense.bias
    return (_MaxPool if reducer == "max" else _MeanPool).apply(sources.contiguous(), weight, bias, block)


def _messages(sources: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    messages = torch.empty_like(sources)
    for run in _runs(sources):
        kernels.add_bias(to_array(torch.mm(sources[run], weight.T, out=messages[run])), to_array(bias), True)
    return messages


def _runs(sources: Tensor) -> list[slice]:
    size = max(1024, _RUN_VALUES // sources.shape[1])
    return [slice(start, start + size) for start in range(0, len(sources), size)]


class _MeanPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, weight: Tensor, bias: Tensor, block: CSR) -> Tensor:
        messages = _messages(sources, weight, bias)
        ctx.save_for_backward(sources, weight, messages)
        ctx.block = block
        return mean(messages, block)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        (sources, weight, messages), block, grad = ctx.saved_tensors, ctx.block, grads[0].contiguous()
        transposed = block.transposed(len(sources))
        d_sources = torch.empty_like(sources) if ctx.needs_input_grad[0] else None
        d_weight, d_bias = torch.zeros(weight.shape), torch.zeros(len(weight))
        for run in _runs(sources):
            d_messages, bounds = (
                torch.empty_like(gate := messages[run]),
                transposed.offsets[run.start : run.stop + 1],
            )
            arrays = to_array(grad[:0]), to_array(grad), bounds, transposed.nodes, transposed.kernel_weights
            kernels.sum_backward(*arrays, to_array(gate), 1.0, to_array(d_messages))
            d_weight += d_messages.T @ sources[run]
            kernels.add_rows(to_array(d_messages), d_bias.numpy())
            if d_sources is not None:
                torch.mm(d_messages, weight, out=d_sources[run])
        return d_sources, d_weight, d_bias, None


class _MaxPool(torch.autograd.Function):
    """Only winners have a gradient, so the backward pass costs a product for each target, not each source."""

    @staticmethod
    def forward(ctx: Any, sources: Tensor, weight: Tensor, bias: Tensor, block: CSR) -> Tensor:
        messages, out = _messages(sources, weight, bias), sources.new_empty((len(block), len(weight)))
        ctx.save_for_backward(sources, weight)
        ctx.winners = np.empty(out.shape, np.int32)
        bases, like = np.array([messages.data_ptr()]), to_array(messages.new_empty(0))
        rows.maximum(bases, like, block.offsets, block.nodes, to_array(out), ctx.winners)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        (sources, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[0]
        d_sources = torch.zeros(sources[: None if wanted else 0].shape)
        d_weight, d_bias = torch.zeros(weight.shape), torch.zeros(len(weight))
        arrays = map(to_array, (grads[0].contiguous(), sources, weight, d_sources, d_weight, d_bias))
        kernels.max_pool_backward(ctx.winners, *arrays)
        return d_sources if wanted else None, d_weight, d_bias, None
