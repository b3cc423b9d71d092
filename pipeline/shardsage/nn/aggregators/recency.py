"""In each relation, running means of ReLU(h_u + U e) that forget at several rates, beside counts of the events.

Each quarter of the columns has its own rate: an event's weight falls by a factor of e with every 1.5, 6 or 24
newer ones, or never. The counts decay by age, and say how active the node has lately been.

The outer hop has most of a batch's edges. So a layer over input rows takes plain means of those and of the
edges' features, over all events and over the newest three or so, and has no gradient to find for any edge.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardsage.nn.fused import ops
from shardsage.nn.layer import LayerShape
from shardsage.nn.relational import LOG_SCALE, EdgeMessages, Relational, of_edges
from shardsage.sampling.block import Lists
from shardsage.store.csr import CSR
from shardsage.store.native import Array, kernel

_SPANS = np.array([1e9, 6, 1.5, 24])  # in events. A width that four does not divide gets the first two, or one
_PLAIN_SPANS = np.array([1e9, 3])


class Conv(Relational):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.messages = None if shape.reads_inputs else EdgeMessages(self.shape)

    def reduce(self, lists: Lists, sources: Tensor, targets: Tensor) -> Tensor:
        if self.messages:
            spans = _SPANS[: math.gcd(sources.shape[1], len(_SPANS))]
            return self.messages.pooled(lists, sources, _shares_of(lists, spans))
        each = (CSR(lists.offsets, lists.nodes, shares.copy()) for shares in _shares_of(lists, _PLAIN_SPANS).T)
        # Interleaved, as a relation reads only as many of the first columns as its sources fill.
        return torch.stack([ops.weighted_sum(sources, own, sources.dtype) for own in each], dim=2).flatten(1)

    def reduced_width(self, source_width: int) -> int:
        return source_width * (len(_PLAIN_SPANS) if self.shape.reads_inputs else 1)

    @property
    def extra_width(self) -> int:
        return super().extra_width + self.shape.edge_width + self.shape.lifetimes

    def extras(self, lists: Lists) -> Array:
        """Also the log of the decayed count at each lifetime, and the newest event's inputs.

        Without messages, the newest few events' mean stands for that one.
        """
        means = super().extras(lists)
        counts = means[:, -self.shape.lifetimes :] * lists.sizes[:, None]
        if self.messages:
            newest = lists.edge_inputs[lists.offsets[1:] - 1]
        else:
            each = replace(of_edges(lists), weights=_shares_of(lists, _PLAIN_SPANS[1:]).ravel())
            newest = ops.mean(torch.from_numpy(lists.edge_inputs), each).numpy()
        return np.hstack([means, LOG_SCALE * np.log1p(counts), newest[:, :-1]])


def _shares_of(lists: Lists, spans: Array) -> Array:
    assert lists.strata is not None
    return _shares(lists.offsets, lists.strata, lists.kernel_weights, spans)


@kernel
def _shares(offsets: Array, strata: Array, weights: Array, spans: Array) -> Array:
    """float32 [edges, spans], adding up to 1 in each list. A draw has the share of its whole stratum."""
    out, kept = np.empty((len(strata), len(spans)), np.float32), np.exp(-1 / spans)
    for i in range(len(offsets) - 1):
        for band in range(len(spans)):
            left, total = 1.0, 0.0
            for edge in range(offsets[i + 1] - 1, offsets[i] - 1, -1):
                after = left * (kept[band] if strata[edge] == 1 else math.exp(-strata[edge] / spans[band]))
                out[edge, band] = (left - after) * spans[band] * weights[edge] / strata[edge]
                left, total = after if after > 1e-9 else 0.0, total + out[edge, band]
            for edge in range(offsets[i], offsets[i + 1]):
                out[edge, band] /= total
    return out
