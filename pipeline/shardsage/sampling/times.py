"""The times of questions. A node that is read as of two times stands twice in a batch."""

from dataclasses import dataclass

import numpy as np

from shardsage.store.csr import extend_frontier
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array


@dataclass(frozen=True)
class Times:
    """Each row sees only the nodes and edges that are dated strictly before its time, at every hop."""

    before: Array  # float64 [rows]; NaN sees everything
    own_instant: Array | bool = False  # [rows]: whether it also sees itself and its own edges of that very time

    def __getitem__(self, rows: Array | slice) -> "Times":
        return Times(self.before[rows], np.broadcast_to(self.own_instant, self.before.shape)[rows])

    @property
    def limits(self) -> Array:
        """float64 [rows]: what is dated from here on is not there for the row itself."""
        before = np.where(np.isnan(self.before), np.inf, self.before)
        return np.where(self.own_instant, np.nextafter(before, np.inf), before) + 0.0  # which has no -0


@dataclass(frozen=True)
class Frontier:
    """The distinct rows of a batch: nodes, or with `times` nodes as of a time."""

    nodes: Array
    times: Times | None = None

    @staticmethod
    def of(seeds: Array, times: Times | None) -> tuple["Frontier", Array]:
        """With each seed's row."""
        return Frontier(seeds[:0].astype(np.int64), times and times[:0]).extend(seeds, times)

    def __len__(self) -> int:
        return len(self.nodes)

    def with_neighbors(self, neighbors: Array, counts: Array) -> tuple["Frontier", Array]:
        """Each row's neighbours are read as of its time. Also gives each neighbour's row."""
        return self.extend(neighbors, self.times and Times(np.repeat(self.times.before, counts)))

    def extend(self, nodes: Array, times: Times | None) -> tuple["Frontier", Array]:
        if not (self.times and times):
            grown, rows = extend_frontier(self.nodes, nodes)
            return Frontier(grown), rows
        distinct, rows = extend_frontier(_keys(self.nodes, self.times), _keys(nodes, times))

        def joined(old: Array, new: Array | bool) -> Array:
            out = np.empty(len(distinct), old.dtype)
            out[rows], out[: len(old)] = new, old
            return out

        own_instant = joined(np.asarray(self.times.own_instant), times.own_instant)
        return Frontier(
            joined(self.nodes, nodes), Times(joined(self.times.before, times.before), own_instant)
        ), rows


def _keys(nodes: Array, times: Times) -> Array:
    return (hashed(times.limits, salt("time")) + nodes.view(np.uint64) * 2 + times.own_instant).view(np.int64)
