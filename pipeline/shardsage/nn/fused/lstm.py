"""An LSTM over each target's list.

Lists are sorted longest first, so each step is one product over those still running, with no padding.
A source is multiplied by W_ih once, however many lists it is in.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn import tensors
from shardsage.nn.device.slots import Slots
from shardsage.nn.fused import dense, kernels, portable
from shardsage.nn.tensors import beside, to_array
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.native import Array


@dataclass(frozen=True)
class Steps:
    """A block's edges, step by step."""

    order: Array  # the targets that have neighbours, longest list first
    bounds: Array  # step t is tokens bounds[t]:bounds[t + 1], for the first targets of `order`
    sources: Array  # [tokens]
    last: Array  # the final token of each target in `order`

    @staticmethod
    def of(block: CSR) -> "Steps":
        counts = block.counts
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        running = np.searchsorted(-counts[order], -np.arange(counts.max(initial=0)))
        bounds, firsts = offsets_of(running), block.offsets[order]
        edges = np.concatenate([firsts[:0], *(firsts[:n] + t for t, n in enumerate(running))])
        return Steps(order, bounds, block.nodes[edges], bounds[counts[order] - 1] + np.arange(len(order)))

    def tokens(self, step: int, count_of: int) -> slice:
        """The tokens of `step` that belong to the lists still running at step `count_of`."""
        return slice(self.bounds[step], self.bounds[step] + self.bounds[count_of + 1] - self.bounds[count_of])


def last_states(lstm: nn.LSTM, sources: Tensor, block: CSR) -> Tensor:
    """[targets, width]: the hidden state after each list; zero for an empty one."""
    if isinstance(block, Slots):
        return block.last_states(lstm, block.split(sources)[1])
    steps = Steps.of(block)
    if not tensors.has_kernels(sources.device):
        last = portable.last_states(lstm, sources[beside(steps.sources, sources)], steps.bounds)
        return last.new_zeros((len(block), last.shape[1])).index_copy(0, beside(steps.order, last), last)
    w_ih, w_hh, b_ih, b_hh = lstm.parameters()
    projected = dense.summed_products([sources], [w_ih], b_ih + b_hh)
    return _Recurrence.apply(projected, w_hh.to(sources.dtype), steps, len(block))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, w_hh: Tensor, steps: Steps, targets: int) -> Tensor:
        tokens, width = len(steps.sources), w_hh.shape[1]
        gates, hidden = projected.new_empty((tokens, 4 * width)), projected.new_empty((tokens, width))
        cells, start = np.empty((tokens, width), np.float32), np.zeros((len(steps.order), width), np.float32)
        for t in range(len(steps.bounds) - 1):
            now = steps.tokens(t, t)
            if t:
                torch.mm(hidden[steps.tokens(t - 1, t)], w_hh.T, out=gates[now])
            else:
                gates[now] = 0
            before = cells[steps.tokens(t - 1, t)] if t else start
            kernels.lstm_step(
                to_array(gates[now]),
                to_array(projected),
                steps.sources[now],
                before,
                cells[now],
                to_array(hidden[now]),
            )
        ctx.state = steps, gates, hidden, cells, start, w_hh.detach(), projected.shape
        out = projected.new_zeros((targets, width))
        out[steps.order] = hidden[steps.last]
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        steps, gates, hidden, cells, start, w_hh, shape = ctx.state
        del ctx.state  # the gates are overwritten below
        d_hidden, d_cell = grads[0][steps.order], np.zeros_like(start)
        d_projected, d_w_hh = torch.zeros(shape), torch.zeros(w_hh.shape)
        for t in reversed(range(len(steps.bounds) - 1)):
            now = steps.tokens(t, t)
            before = cells[steps.tokens(t - 1, t)] if t else start
            kernels.lstm_step_backward(
                to_array(gates[now]),
                steps.sources[now],
                before,
                cells[now],
                to_array(d_hidden),
                d_cell,
                d_projected.numpy(),
            )
            if t:
                torch.mm(gates[now], w_hh, out=d_hidden[: now.stop - now.start])
                d_w_hh += gates[now].T @ hidden[steps.tokens(t - 1, t)]
        return d_projected.to(gates.dtype), d_w_hh.to(gates.dtype), None, None
