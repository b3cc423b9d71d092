"""In each relation, means of ReLU(h_u + U e) over several windows of the newest events, and event counts.

Each quarter of the columns has its own window: an event with k newer ones weighs exp(−(k / span)²), for a span
of 1, 3, 9 or no end. The counts decay by age, and say how active the node has lately been.

The outer hop has most of a batch's edges. So a layer over input rows takes plain means of those and of the
edges' features, over all events and over the newest three or so, and has no gradient to find for any edge.
"""

import math

import numpy as np
import torch
from torch import Tensor

from shardsage.nn import tensors
from shardsage.nn.fused import ops
from shardsage.nn.layer import LayerShape
from shardsage.nn.relational import LOG_SCALE, EdgeMessages, Relational
from shardsage.nn.tensors import to_array
from shardsage.sampling.block import Lists
from shardsage.store.csr import CSR
from shardsage.store.native import Array, kernel, narrow, widen

_REACH = 64  # events, beyond which no window but the endless one has any weight


def _windows(*spans: float) -> Array:
    """float32 [_REACH + 1, 1 + spans]: the weight of the events from each rank on. Column 0 is not read."""
    weights = np.exp(-np.square(np.arange(_REACH + 1)[:, None] / np.array([1, *spans])))
    return np.cumsum(np.where(weights > 1e-9, weights, 0)[::-1], axis=0)[::-1].astype(np.float32)


_WINDOWS = _windows(3, 1, 9)  # a width that four does not divide gets the first two, or one
_PLAIN_WINDOWS = _windows(3)


class Conv(Relational):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.messages = None if shape.reads_inputs else EdgeMessages(self.shape)

    def read(
        self, lists: Lists, sources: Tensor, targets: Tensor, reduced: Tensor | None
    ) -> tuple[Tensor, Array]:
        """The extras also have the log of the decayed count at each lifetime, and the newest event's inputs.

        Without messages, the newest few events' mean stands for that one.
        """
        assert lists.strata is not None
        bands = math.gcd(sources.shape[1], _WINDOWS.shape[1])
        windows = _WINDOWS[:, :bands].copy() if self.messages else _PLAIN_WINDOWS
        shares = _shares(lists.offsets, lists.strata, lists.kernel_weights, windows)
        extras = np.empty((len(lists), self.extra_width), np.float32)
        counts = np.empty((len(lists), self.shape.lifetimes), np.float32)
        _means(lists.offsets, lists.edge_inputs, shares, lists.sizes, bool(self.messages), counts, extras)
        first = 2 + self.shape.edge_width
        extras[:, 1] = LOG_SCALE * np.log(lists.sizes)
        np.multiply(np.log(counts, out=counts), LOG_SCALE, out=extras[:, first : first + counts.shape[1]])
        if self.messages:
            return self.messages.pooled(lists, sources, shares), extras
        return _two_means(sources, lists, shares), extras

    def reduced_width(self, source_width: int) -> int:
        return source_width * (_PLAIN_WINDOWS.shape[1] if self.shape.reads_inputs else 1)

    @property
    def extra_width(self) -> int:
        return super().extra_width + self.shape.edge_width + self.shape.lifetimes


def _two_means(sources: Tensor, lists: Lists, shares: Array) -> Tensor:
    """Interleaved, as a relation reads only as many of the first columns as its sources fill."""
    if sources.requires_grad or not tensors.has_kernels(sources.device):
        each = (CSR(lists.offsets, lists.nodes, own.copy()) for own in shares.T)
        return torch.stack([ops.weighted_sum(sources, own, sources.dtype) for own in each], dim=2).flatten(1)
    out = sources.new_empty((len(lists), 2 * sources.shape[1]))
    _interleaved(to_array(sources.contiguous()), lists.offsets, lists.nodes, shares, to_array(out))
    return out


@kernel
def _interleaved(sources: Array, offsets: Array, nodes: Array, shares: Array, out: Array) -> None:
    total = np.empty(out.shape[1], np.float32)
    for i in range(len(out)):
        for j in range(len(total)):
            total[j] = 0
        for edge in range(offsets[i], offsets[i + 1]):
            node, a, b = np.uint64(nodes[edge]), shares[edge, 0], shares[edge, 1]
            for j in range(sources.shape[1]):
                value = widen(sources[node, j])
                total[2 * j] += a * value
                total[2 * j + 1] += b * value
        for j in range(len(total)):
            out[i, j] = narrow(total[j], out)


@kernel
def _means(
    offsets: Array, inputs: Array, shares: Array, sizes: Array, last_alone: bool, counts: Array, out: Array
) -> None:
    """The extras but for the logarithms, whose arguments go into `counts`. The first band never forgets."""
    width, lifetimes = inputs.shape[1] - 1, counts.shape[1]
    mean, newest = np.empty(width, np.float32), np.empty(width, np.float32)
    for i in range(len(out)):
        for j in range(width):
            mean[j] = newest[j] = 0
        for edge in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
            a, b = shares[edge, 0], np.float32(edge + 1 == offsets[i + 1]) if last_alone else shares[edge, 1]
            for j in range(width):
                mean[j] += a * inputs[edge, j]
                newest[j] += b * inputs[edge, j]
        out[i, 0] = 1
        for j in range(width):
            out[i, 2 + j], out[i, 2 + width + lifetimes + j] = mean[j], newest[j]
        for j in range(lifetimes):
            counts[i, j] = 1 + sizes[i] * mean[width - lifetimes + j]


@kernel
def _shares(offsets: Array, strata: Array, weights: Array, windows: Array) -> Array:
    """float32 [edges, windows], adding up to 1 in each list. A draw has the share of its whole stratum."""
    out, totals = np.empty((len(strata), windows.shape[1]), np.float32), np.empty(windows.shape[1], np.float32)
    for i in range(len(offsets) - 1):
        first, stop, newer = np.uint64(offsets[i]), np.uint64(offsets[i + 1]), 0
        for band in range(len(totals)):
            totals[band] = 0
        for turn in range(stop - first):
            edge = stop - turn - np.uint64(1)
            older, each = min(newer + int(strata[edge]), _REACH), weights[edge] / strata[edge]
            for band in range(len(totals)):
                share = (windows[newer, band] - windows[older, band]) * each if band else weights[edge]
                out[edge, band], totals[band] = share, totals[band] + share
            newer = older
        for band in range(len(totals)):
            scale = 1 / totals[band]
            for place in range(first, stop):
                out[place, band] *= scale
    return out
