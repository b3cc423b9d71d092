"""The shards that one process has mapped, and the requests that they answer.

A shard actor and a reader on the same host both run this class, so they give the same answers.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from shardsage.store import draws, ids, packed, rows, runs, strata
from shardsage.store.csr import CSR, differences, offsets_of, relative_weights, running_sums
from shardsage.store.files import Table, as_numpy, ragged
from shardsage.store.native import BFLOAT, HALF, QUARTER, Array

Reducer = Literal["mean", "max"]

SCALE = "_scale"  # ends the name of a ScaledColumn's scales
NO_WINNERS = np.empty((0, 0), np.int32)
NO_BASES = np.empty(0, np.int64)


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
    shifts: tuple[int, ...] = ()  # for each node type, what is taken off its codes' positions


@dataclass(frozen=True)
class ScaledColumn(Column):
    """Reads like vectors of floats from zero up. It holds bytes, and beside them a scale for each row."""

    @property
    def scales(self) -> Column:
        return Column(self.table, self.name + SCALE)


@dataclass(frozen=True)
class Adjacency:
    """In-neighbours of every node: a table with `neighbors`, and `cumulative` weights if weighted."""

    table: Table
    keys: Column
    weighted: bool = False
    limit: int = draws.ALL  # only this many of each list count
    most_runs: int = 0  # above zero, lists are by relation (see `runs`), and a fanout holds for each run
    column: str = "neighbors"

    @property
    def runs(self) -> "Adjacency":
        return Adjacency(self.table, self.keys, column="runs")

    def whole_part(self, part: int) -> CSR:
        """The stored lists of all the part's nodes, regardless of `limit`."""
        batch = self.table.read(part)
        offsets, nodes = as_numpy(batch["neighbors"].offsets), as_numpy(batch["neighbors"])
        if not self.weighted:
            return CSR(offsets, nodes)
        bounds = (
            offsets_of(runs.lengths_of(CSR(offsets, as_numpy(batch["runs"])))) if self.most_runs else offsets
        )
        return CSR(offsets, nodes, differences(bounds, as_numpy(batch["cumulative"])))


@dataclass(frozen=True)
class EventLists:
    """Each node's events: consecutive rows of a table, by relation and time."""

    lists: Adjacency
    relation: Column
    time: Column
    relations: int  # the most that one node has


def columns_by_relation(lists: CSR, relations: Array) -> dict[str, pa.Array]:
    """`adjacency_columns` where each relation's edges stand together. Weights count within runs."""
    found = runs.find(lists.offsets, relations)
    columns = {"neighbors": ragged(lists.offsets, lists.nodes), "runs": ragged(found.offsets, found.nodes)}
    if lists.weights is not None:
        bounds = offsets_of(runs.lengths_of(found))
        sums = running_sums(bounds, relative_weights(bounds, lists.weights))
        columns["cumulative"] = ragged(lists.offsets, sums)
    return columns


def adjacency_columns(lists: CSR) -> dict[str, pa.Array]:
    """One part of an Adjacency's table."""
    columns = {"neighbors": ragged(lists.offsets, lists.nodes)}
    if lists.weights is not None:
        columns["cumulative"] = ragged(lists.offsets, running_sums(lists.offsets, lists.weights))
    return columns


@dataclass(frozen=True)
class Copies:
    """The same nodes' rows of some tables, which every host has beside its own shards."""

    index: Column  # as `routing.build_index` makes it
    tables: tuple[tuple[Table, Table], ...]  # each whole table, and those rows of it

    @property
    def fetched(self) -> list[Table]:
        return [self.index.table, *(rows for _, rows in self.tables)]

    def of(self, table: Table) -> Table | None:
        return dict(self.tables).get(table)


@dataclass(frozen=True)
class Mapped:
    """Some parts of a column, as kernels read them."""

    arrays: list[Array]  # keeps the files mapped while kernels hold their addresses
    bases: Array  # int64 [parts]; 0 for a part that is held elsewhere
    sizes: Array  # int64 [parts]

    @staticmethod
    def of(by_part: dict[int, Array]) -> "Mapped":
        bases, sizes = np.zeros((2, max(by_part, default=-1) + 1), np.int64)
        for part, array in by_part.items():
            bases[part], sizes[part] = array.ctypes.data, len(array)
        return Mapped(list(by_part.values()), bases, sizes)

    @property
    def like(self) -> Array:
        return np.empty(0, self.arrays[0].dtype)

    def empty(self, count: int, dtype: type | None = None) -> Array:
        return np.empty((count, *self.arrays[0].shape[1:]), dtype or self.arrays[0].dtype)

    def gather(self, nodes: Array, dtype: type | None = None) -> Array:
        out = self.empty(len(nodes), dtype)
        if out.ndim == 1:  # by size and as bytes, so that few compiled kernels serve every type
            rows.copy_scalars(self.bases, nodes, out.view(f"u{out.itemsize}"))
        elif out.dtype == self.like.dtype:
            rows.copy(self.bases, nodes, out.reshape(len(out), math.prod(out.shape[1:])).view(np.uint8))
        else:
            rows.convert(self.bases, self.like, nodes, out)
        return out

    def reduce(self, lists: CSR, scales: Array, reducer: Reducer, dtype: type | None) -> Array:
        out = self.empty(len(lists), dtype)
        if reducer == "max":
            rows.maximum(self.bases, self.like, lists.offsets, lists.nodes, out, NO_WINNERS)
        else:
            weights = lists.kernel_weights
            rows.weighted_sum(self.bases, self.like, lists.offsets, lists.nodes, weights, scales, out)
        return out


class Shards:
    def __init__(self, held: Array, copies: Copies | None = None) -> None:
        """In the other shards' parts, a node's number is that of its row in the `copies`."""
        self._held, self._copies = held, copies  # bool [shards]
        self._columns: dict[tuple[Column, bool], Mapped] = {}

    def _map(self, column: Column, *, offsets: bool = False) -> Mapped:
        if mapped := self._columns.get((column, offsets)):
            return mapped
        arrays, copy = {}, self._copies.of(column.table) if self._copies else None
        everywhere = self._copies and column == self._copies.index
        for part in column.table.parts:
            if table := column.table if everywhere or self._held[part % len(self._held)] else copy:
                stored = table.read(part)[column.name]
                arrays[part] = as_numpy(stored.offsets if offsets else stored)
        return self._columns.setdefault((column, offsets), Mapped.of(arrays))

    def index_for(self, column: Column) -> Array:
        """Where the index of the copies is mapped; nowhere, unless they have the column."""
        return (
            self._map(self._copies.index).bases if self._copies and self._copies.of(column.table) else NO_BASES
        )

    def _adjacency(self, adjacency: Adjacency) -> tuple[Array, Array, Array]:
        neighbors, cumulative = Column(adjacency.table, adjacency.column), Column(adjacency.table, "cumulative")
        sums = self._map(cumulative).bases if adjacency.weighted else NO_BASES
        return self._map(neighbors, offsets=True).bases, self._map(neighbors).bases, sums

    def look_up(self, parts: Array, keys: Array, stored: Column, index: Column) -> Array:
        starts = self._map(index)
        return ids.look_up(self._map(stored).bases, starts.bases, starts.sizes, len(self._held), parts, keys)

    def gather(self, nodes: Array, column: Column, dtype: type | None = None) -> Array:
        if isinstance(column, PackedColumn | ScaledColumn):
            sent = HALF if isinstance(column, PackedColumn) else BFLOAT
            return self.reduce(CSR(np.arange(len(nodes) + 1), nodes), column, "mean", dtype or sent)
        return self._map(column).gather(nodes, dtype)

    def reduce(self, lists: CSR, column: Column, reducer: Reducer, dtype: type) -> Array:
        assert reducer == "mean" or not isinstance(column, PackedColumn | ScaledColumn)
        scales = lists.mean_scales()
        if isinstance(column, PackedColumn):
            return self._unpack(lists, scales, column, dtype)
        if isinstance(column, ScaledColumn):
            weights = self.gather(lists.nodes, column.scales)
            lists = CSR(
                lists.offsets, lists.nodes, weights if lists.weights is None else weights * lists.weights
            )
        return self._map(column).reduce(lists, scales, reducer, dtype)

    def reduce_piece(self, lists: CSR, column: Column, reducer: Reducer, dtype: type) -> Array:
        """One owner's part of a reduction. That of rounded rows is rounded too, to send less."""
        if isinstance(column, ScaledColumn):
            dtype = BFLOAT
        elif not isinstance(column, PackedColumn) and self._map(column).like.dtype == QUARTER:
            dtype = QUARTER
        return self.reduce(lists, column, reducer, dtype)

    def _unpack(self, lists: CSR, scales: Array, column: PackedColumn, dtype: type) -> Array:
        numbers = self._map(Column(column.table, "row")) if any(column.spans) else None
        dense, like = (
            (numbers.bases, numbers.like) if numbers and numbers.arrays else (NO_BASES, np.empty(0, HALF))
        )
        codes, bases = Column(column.table, "codes"), (NO_BASES, NO_BASES)
        if column.has_codes:
            bases = self._map(codes, offsets=True).bases, self._map(codes).bases
        out: Array = np.empty((len(lists), column.width), dtype)
        summed = lists.offsets, lists.nodes, lists.kernel_weights, scales
        spans, shifts = packed.span_table(column.spans), np.array(column.shifts, np.int64)
        packed.weighted_sum(dense, like, spans, shifts, len(self._held), *bases, *summed, out)
        return out

    def degrees(self, nodes: Array, adjacency: Adjacency) -> Array:
        return draws.spans(self._adjacency(adjacency)[0], nodes, adjacency.limit)[1]

    def sample(self, nodes: Array, adjacency: Adjacency, fanout: int, replace: bool, rng_key: int) -> CSR:
        offset_bases, node_bases, sum_bases = self._adjacency(adjacency)
        starts, degrees = draws.spans(offset_bases, nodes, adjacency.limit)
        keys, found = self.gather(nodes, adjacency.keys), None
        if adjacency.most_runs:
            found = self.sample(nodes, adjacency.runs, draws.ALL, False, 0)
            nodes, keys, starts = runs.as_lists(found.offsets, found.nodes, nodes, keys, starts)
            degrees = runs.lengths_of(found)
        offsets = offsets_of(draws.counts(degrees, fanout, replace))
        drawn, weights = draws.sample(
            node_bases, sum_bases, nodes, keys, starts, degrees, offsets, replace, np.uint64(rng_key)
        )
        return CSR(
            offsets if found is None else offsets[found.offsets], drawn, weights if adjacency.weighted else None
        )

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
