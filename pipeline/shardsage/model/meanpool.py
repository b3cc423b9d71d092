"""mean(ReLU(W h + b)) over each list, a run of sources at a time.

A first layer has a hundred thousand sources. Taken whole, the bias, the ReLU and their gradients would
each be another pass over memory.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.graph.lists import Lists, group_order
from shardsage.model.ops import weighted_sum

_RUN_VALUES = 1 << 18


def mean_pool(sources: Tensor, dense: nn.Linear, block: Lists) -> Tensor:
    return _MeanPool.apply(sources, dense.weight.to(sources.dtype), dense.bias.to(sources.dtype), block)


def _runs(sources: Tensor) -> list[slice]:
    size = max(1024, _RUN_VALUES // sources.shape[1])
    return [slice(start, start + size) for start in range(0, len(sources), size)]


class _MeanPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, weight: Tensor, bias: Tensor, block: Lists) -> Tensor:
        messages = torch.empty_like(sources)
        for run in _runs(sources):
            torch.addmm(bias, sources[run], weight.T, out=messages[run]).relu_()
        ctx.save_for_backward(sources, weight, messages)
        ctx.block, ctx.scales = block, block.mean_scales()
        return weighted_sum(messages, block, ctx.scales)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        (sources, weight, messages), block, grad = ctx.saved_tensors, ctx.block, grads[0].contiguous()
        order, offsets = group_order(block.nodes, len(sources))  # the lists turned round: each source's targets
        targets = block.targets[order]
        shares = ctx.scales[targets] if block.weights is None else ctx.scales[targets] * block.weights[order]
        d_sources = torch.empty_like(sources) if ctx.needs_input_grad[0] else None
        d_weight, d_bias = torch.zeros(weight.shape), torch.zeros(len(weight))
        for run in _runs(sources):
            bounds = offsets[run.start : run.stop + 1]
            edges = slice(bounds[0], bounds[-1])
            turned = Lists(bounds - bounds[0], targets[edges], shares[edges])
            summed = weighted_sum(grad, turned, np.ones(len(turned), np.float32))
            d_messages = torch.ops.aten.threshold_backward(summed, messages[run], 0)
            d_weight += d_messages.T @ sources[run]
            d_bias += d_messages.sum(dim=0)
            if d_sources is not None:
                torch.mm(d_messages, weight, out=d_sources[run])
        return d_sources, d_weight.to(weight.dtype), d_bias.to(weight.dtype), None
