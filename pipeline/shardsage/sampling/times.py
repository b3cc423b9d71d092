"""The times of questions. A node that is read as of two times stands twice in a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardsage.store.csr import extend_frontier, group_order
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array


@dataclass(frozen=True)
class Times:
    """Each row sees only the nodes and edges that are dated strictly before its time, at every hop."""

    before: Array  # float64 [rows]; NaN sees everything
    own_instant: Array | bool = False  # [rows]: whether it also sees itself and its own edges of that very time
    without: Array | None = None  # uint64 [rows]: the `pair_keys` of two nodes whose edges it never sees, or 0

    @staticmethod
    def joined(pieces: "Sequence[Times | None]", sizes: Sequence[int]) -> "Times | None":
        """The rows of a piece that is None see everything."""
        if not any(pieces):
            return None
        each = [(own or Times(np.full(size, np.nan)))[:] for own, size in zip(pieces, sizes, strict=True)]
        before, own_instant, without = map(
            np.concatenate, zip(*((own.before, own.own_instant, own.pairs) for own in each), strict=True)
        )
        return Times(before, own_instant, without if any(own.without is not None for own in each) else None)

    def __getitem__(self, rows: Array | slice) -> "Times":
        own_instant = np.broadcast_to(self.own_instant, self.before.shape)[rows]
        return Times(self.before[rows], own_instant, None if self.without is None else self.without[rows])

    @property
    def pairs(self) -> Array:
        return np.zeros(len(self.before), np.uint64) if self.without is None else self.without

    @property
    def limits(self) -> Array:
        """float64 [rows]: what is dated from here on is not there for the row itself."""
        before = np.where(np.isnan(self.before), np.inf, self.before)
        return np.nextafter(before, np.inf, out=before, where=self.own_instant) + 0.0  # which has no -0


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

    def with_neighbors(
        self, neighbors: Array, counts: Array, *, deep: bool = False
    ) -> tuple["Frontier", Array]:
        """Each row's neighbours are read as of its time. Also gives each neighbour's row.

        Only in a `deep` batch, of over two hops, can a neighbour lead to the edges that a row is `without`.
        """
        if not (times := self.times):
            return self.extend(neighbors, None)
        without = np.repeat(times.without, counts) if deep and times.without is not None else None
        return self.extend(neighbors, Times(np.repeat(times.before, counts), False, without))

    def with_timeless(self, neighbors: Array) -> tuple["Frontier", Array]:
        """The same for a last hop, if its rows' inputs are alike at all times."""
        distinct, rows = extend_frontier(neighbors[:0], neighbors)
        return Frontier(np.concatenate([self.nodes, distinct])), rows + len(self)

    def grouped(self, groups: Array, kept: int, rows: Array) -> tuple["Frontier", Array]:
        """After the first `kept`, each group's rows stand together. Also gives the new places of `rows`."""
        groups = np.where(np.arange(len(self)) < kept, 0, groups + 1)
        order, places = group_order(groups, groups.max(initial=0) + 1)[0], np.empty(len(self), np.int64)
        places[order] = np.arange(len(self))
        return Frontier(self.nodes[order], self.times and self.times[order]), places[rows]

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
        without = None if self.times.without is None else joined(self.times.without, times.pairs)
        grown_times = Times(joined(self.times.before, times.before), own_instant, without)
        return Frontier(joined(self.nodes, nodes), grown_times), rows


def pair_keys(ends: Array, other_ends: Array) -> Array:
    """The same either way round."""
    return hashed(ends, salt("end")) + hashed(other_ends, salt("end"))


def _keys(nodes: Array, times: Times) -> Array:
    keys = hashed(times.limits, salt("time")) + nodes.view(np.uint64) * 2 + times.own_instant
    return (keys if times.without is None else keys + times.without).view(np.int64)
