"""Neighbour lists on the device, and `store.draws` over them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardsage.nn.device import hashing
from shardsage.nn.device.columns import Numbering
from shardsage.nn.tensors import onto
from shardsage.store.files import as_numpy
from shardsage.store.shard import Adjacency

MAX_ROWS = 2**31 - 1  # of nodes, and so of one node's neighbours


@dataclass(frozen=True)
class Drawn:
    rows: Tensor  # int32 [targets, fanout]; in an empty slot, the target itself
    filled: Tensor  # int64 [targets]
    weights: Tensor  # bool or float32 [targets, fanout]; zero in an empty slot

    def shares(self, dtype: torch.dtype) -> Tensor:
        """Each slot's part in its target's mean."""
        totals = self.filled if self.weights.dtype == torch.bool else self.weights.sum(dim=1)
        return (self.weights / torch.where(totals > 0, totals, 1)[:, None]).to(dtype)


class DeviceAdjacency:
    """An Adjacency, in which a node goes by its row in a Numbering."""

    def __init__(self, edges: Adjacency, numbering: Numbering) -> None:
        def joined(pieces: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
            """Two more values at the end give empty slots something to read."""
            return torch.cat([*(own.to(dtype) for own in pieces), numbering.starts.new_zeros(2, dtype=dtype)])

        device, parts = numbering.starts.device, [edges.table.read(part) for part in edges.table.parts]
        counts = np.concatenate([np.diff(as_numpy(own[edges.column].offsets)) for own in parts])
        lengths, self._halvings = onto(counts, device), int(counts.max()).bit_length()
        self._starts, self._degrees = lengths.cumsum(0) - lengths, lengths.clamp(max=edges.limit)
        self._rows = joined((numbering.rows(as_numpy(own[edges.column])) for own in parts), torch.int32)
        self._sums = None
        if edges.weighted:
            self._sums = joined((onto(as_numpy(own["cumulative"]), device) for own in parts), torch.float64)

    @staticmethod
    def size(edges: Adjacency) -> int:
        """In bytes, while it is loaded."""
        return sum(edges.table.read(part).nbytes for part in edges.table.parts)

    def sample(
        self, targets: Tensor, streams: Tensor, fanout: int, replace: bool, shuffle: Tensor | None
    ) -> Drawn:
        """`draws.sample`, and with streams to `shuffle` by, `draws.shuffled_edges`."""
        starts, degrees = self._starts[targets], self._degrees[targets]
        counts = (degrees > 0) * fanout if replace else degrees.clamp(max=fanout)
        slots = torch.arange(fanout, device=targets.device)[:, None]  # all else is [fanout, targets] too
        is_filled, is_whole = slots < counts, (degrees <= fanout) & (not replace)
        if self._sums is not None:
            places = self._by_weight(starts, degrees, streams, slots, replace)
        elif replace:
            places = hashing.below(hashing.draw(streams, slots), degrees)
        else:
            places = _floyd(streams, slots, degrees.clamp(min=fanout))
        places = torch.where(is_whole, slots.to(places.dtype), places)
        if shuffle is not None:
            places = places.gather(0, _shuffled(shuffle, slots, is_filled))
        edges = torch.where(is_filled, places + starts, -1)
        rows, weights = torch.where(is_filled, self._rows[edges], targets), is_filled
        if self._sums is not None:
            own = self._sums[edges] - torch.where(places > 0, self._sums[edges - 1], 0)
            weights = torch.where(is_whole, own.float(), 1) * is_filled
        return Drawn(rows.T.contiguous(), counts, weights.T.contiguous())

    def _by_weight(
        self, starts: Tensor, degrees: Tensor, streams: Tensor, slots: Tensor, replace: bool
    ) -> Tensor:
        assert self._sums is not None
        if replace:
            points = hashing.unit(hashing.draw(streams, slots))
        else:  # by a tensor, since CUDA would multiply by a number's reciprocal, and round otherwise
            points = (slots + hashing.unit(hashing.draw(streams, slots[:1]))) / (slots[-1:] + 1)
        low, high = starts, starts + (degrees - 1).clamp(min=0)
        values = points * self._sums[high]
        for _ in range(self._halvings):
            is_above = self._sums[middle := (low + high) >> 1] > values
            low, high = (
                torch.where(is_above, low, torch.minimum(middle + 1, high)),
                torch.where(is_above, middle, high),
            )
        return (low - starts).expand_as(points)


def _floyd(streams: Tensor, slots: Tensor, degrees: Tensor) -> Tensor:
    """Distinct places below each degree."""
    bounds = degrees - len(slots) + 1 + slots
    places, lasts = hashing.below(hashing.draw(streams, slots), bounds).int(), bounds.int() - 1
    for j in range(1, len(slots)):
        torch.where((places[:j] == places[j]).any(dim=0), lasts[j], places[j], out=places[j])
    return places


def _shuffled(streams: Tensor, slots: Tensor, is_filled: Tensor) -> Tensor:
    """Empty slots stay where they are."""
    others = torch.where(is_filled, hashing.below(hashing.draw(streams, slots), slots + 1), slots)
    order = slots.expand_as(others).clone(memory_format=torch.contiguous_format)
    for j in range(1, len(slots)):
        order[j] = order.gather(0, others[j : j + 1])[0]
        order.scatter_(0, others[j : j + 1], j)
    return order
