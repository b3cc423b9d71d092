"""The shards that one process has mapped, and the requests that they answer.

A shard actor and a reader on the same host both run this class, so they give the same answers.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from shardsage.store import draws, ids, packed, rows, strata
from shardsage.store.csr import CSR, differences, offsets_of, running_sums
from shardsage.store.files import Table, as_numpy, ragged
from shardsage.store.native import HALF, Array

Reducer = Literal["mean", "max"]

NO_WINNERS = np.empty((0, 0), np.int32)
_NO_BASES = np.empty(0, np.int64)


@dataclass(frozen=True)
class Column:
    table: Table
    name: str


@dataclass(frozen=True)
class PackedColumn(Column):
    """Reads like a column of float16 vectors. See `packed` for what is stored."""

    width: int
    spans: tuple[packed.Spans, ...]  # for each node type
    has_codes: bool


@dataclass(frozen=True)
class Adjacency:
    """In-neighbours of every node: a table with `neighbors`, and `cumulative` weights if weighted."""

    table: Table
    keys: Column
    weighted: bool = False
    limit: int = draws.ALL  # only this many of each list count

    def whole_part(self, part: int) -> CSR:
        """The stored lists of all the part's nodes, regardless of `limit`."""
        batch = self.table.read(part)
        offsets, nodes = as_numpy(batch["neighbors"].offsets), as_numpy(batch["neighbors"])
        return CSR(
            offsets, nodes, differences(offsets, as_numpy(batch["cumulative"])) if self.weighted else None
        )


@dataclass(frozen=True)
class EventLists:
    """Each node's events: consecutive rows of a table, by relation and time."""

    lists: Adjacency
    relation: Column
    time: Column
    relations: int  # the most that one node has


def adjacency_columns(lists: CSR) -> dict[str, pa.Array]:
    """One part of an Adjacency's table."""
    columns = {"neighbors": ragged(lists.offsets, lists.nodes)}
    if lists.weights is not None:
        columns["cumulative"] = ragged(lists.offsets, running_sums(lists.offsets, lists.weights))
    return columns


@dataclass(frozen=True)
class _Mapped:
    arrays: list[Array]  # keeps the files mapped while kernels hold their addresses
    bases: Array  # int64 [parts]; 0 for a part that is held elsewhere
    sizes: Array  # int64 [parts]

    @property
    def like(self) -> Array:
        return np.empty(0, self.arrays[0].dtype)

    def empty(self, count: int, dtype: type | None = None) -> Array:
        return np.empty((count, *self.arrays[0].shape[1:]), dtype or self.arrays[0].dtype)


class Shards:
    def __init__(self, held: Array) -> None:
        self._held = held  # bool [shards]
        self._columns: dict[tuple[Column, bool], _Mapped] = {}

    def _map(self, column: Column, *, offsets: bool = False) -> _Mapped:
        if mapped := self._columns.get((column, offsets)):
            return mapped
        parts = column.table.parts
        mapped = _Mapped([], np.zeros(parts.stop, np.int64), np.zeros(parts.stop, np.int64))
        for part in parts:
            if self._held[part % len(self._held)]:
                stored = column.table.read(part)[column.name]
                array = as_numpy(stored.offsets if offsets else stored)
                mapped.arrays.append(array)
                mapped.bases[part], mapped.sizes[part] = array.ctypes.data, len(array)
        return self._columns.setdefault((column, offsets), mapped)

    def _adjacency(self, adjacency: Adjacency) -> tuple[Array, Array, Array]:
        neighbors, cumulative = Column(adjacency.table, "neighbors"), Column(adjacency.table, "cumulative")
        sums = self._map(cumulative).bases if adjacency.weighted else _NO_BASES
        return self._map(neighbors, offsets=True).bases, self._map(neighbors).bases, sums

    def look_up(self, parts: Array, keys: Array, stored: Column, index: Column) -> Array:
        starts = self._map(index)
        return ids.look_up(self._map(stored).bases, starts.bases, starts.sizes, len(self._held), parts, keys)

    def gather(self, nodes: Array, column: Column, dtype: type | None = None) -> Array:
        if isinstance(column, PackedColumn):
            each = CSR(np.arange(len(nodes) + 1), nodes)
            return self._unpack(each, np.ones(len(nodes), np.float32), column, dtype or HALF)
        mapped = self._map(column)
        out = mapped.empty(len(nodes), dtype)
        if out.ndim == 1:  # by size and as bytes, so that few compiled kernels serve every type
            rows.copy_scalars(mapped.bases, nodes, out.view(f"u{out.itemsize}"))
        elif out.dtype == mapped.like.dtype:
            rows.copy(mapped.bases, nodes, out.view(np.uint8))
        else:
            rows.convert(mapped.bases, mapped.like, nodes, out)
        return out

    def reduce(self, lists: CSR, scales: Array, column: Column, reducer: Reducer, dtype: type) -> Array:
        if isinstance(column, PackedColumn):
            assert reducer == "mean"
            return self._unpack(lists, scales, column, dtype)
        mapped = self._map(column)
        out = mapped.empty(len(lists), dtype)
        if reducer == "max":
            rows.maximum(mapped.bases, mapped.like, lists.offsets, lists.nodes, out, NO_WINNERS)
        else:
            weights = lists.kernel_weights
            rows.weighted_sum(mapped.bases, mapped.like, lists.offsets, lists.nodes, weights, scales, out)
        return out

    def _unpack(self, lists: CSR, scales: Array, column: PackedColumn, dtype: type) -> Array:
        dense = self._map(Column(column.table, "row")).bases if any(column.spans) else _NO_BASES
        codes, bases = Column(column.table, "codes"), (_NO_BASES, _NO_BASES)
        if column.has_codes:
            bases = self._map(codes, offsets=True).bases, self._map(codes).bases
        out: Array = np.empty((len(lists), column.width), dtype)
        summed = lists.offsets, lists.nodes, lists.kernel_weights, scales
        packed.weighted_sum(dense, packed.span_table(column.spans), len(self._held), *bases, *summed, out)
        return out

    def degrees(self, nodes: Array, adjacency: Adjacency) -> Array:
        return draws.spans(self._adjacency(adjacency)[0], nodes, adjacency.limit)[1]

    def sample(self, nodes: Array, adjacency: Adjacency, fanout: int, replace: bool, rng_key: int) -> CSR:
        offset_bases, node_bases, sum_bases = self._adjacency(adjacency)
        starts, degrees = draws.spans(offset_bases, nodes, adjacency.limit)
        offsets = offsets_of((degrees > 0) * fanout if replace else np.minimum(degrees, fanout))
        keys = self.gather(nodes, adjacency.keys)
        drawn, weights = draws.sample(
            node_bases, sum_bases, nodes, keys, starts, degrees, offsets, replace, np.uint64(rng_key)
        )
        return CSR(offsets, drawn, weights if adjacency.weighted else None)

    def step(self, nodes: Array, bits: Array, adjacency: Adjacency) -> Array:
        return draws.step(*self._adjacency(adjacency), nodes, bits)

    def search_events(
        self, nodes: Array, lists: Adjacency, relation: Column, time: Column, relations: int, bounds: Array
    ) -> Array:
        bases = self._adjacency(lists)[0], self._map(relation).bases, self._map(time).bases
        return draws.search_events(*bases, nodes, relations, bounds)

    def sample_past(self, nodes: Array, limits: Array, events: EventLists, fanout: int, rng_key: int) -> CSR:
        offset_bases, keys = self._adjacency(events.lists)[0], self.gather(nodes, events.lists.keys)
        room = int(draws.spans(offset_bases, nodes, min(fanout * events.relations, draws.ALL))[1].sum())
        bases = offset_bases, self._map(events.relation).bases, self._map(events.time).bases
        return CSR(*strata.sample_past(*bases, nodes, keys, limits, room, fanout, np.uint64(rng_key)))

    def locate(self, parts: Array, values: Array, cumulative: Column) -> Array:
        mapped = self._map(cumulative)
        return draws.locate(mapped.bases, mapped.sizes, parts, values)
