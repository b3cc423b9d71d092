"""Vectors for the nodes from the graph alone: power iteration on the unit sphere.

Random rows, a function of the nodes' keys, are averaged over neighbours, from the items to the other nodes and
back. After each such round the items' rows are whitened, or all would end up alike. So far that would find the
graph's leading eigenvectors, and spend a dimension on every cluster. Giving each row unit length at every
step lets far-apart clusters share dimensions, and ranks as well with a third of the width.

A step is one pass over some parts, and the driver sees only [dim, dim] matrices. No step picks out single
eigenvectors, whose signs and order rounding could change.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, offsets_of, row_chunks
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column

ROUNDS = 3
_LABEL = "spectral start"
_DEGREE_POWER = 0.25  # a row counts less in its neighbours' means by this power, and more in the covariance
_OWN_SHARE = 0.5  # where all nodes move at once, it keeps neighbours from swapping places for ever
_RIDGE = 1e-2  # of the mean variance: a direction far below that is not blown up
_ELEMENT_SIZE = 0.1  # of a first vector. Beside it, a training step is a small change
_CHUNK_VALUES, _CHUNK_EDGES = 1 << 20, 1 << 20


@dataclass(frozen=True)
class Covariance:
    variances: Array  # float64 [dim], around 1
    directions: Array  # float64 [dim, dim]

    def power(self, exponent: float) -> Array:
        """float32 [dim, dim]. Rows times this keep what they share if it is positive, and lose it if not."""
        return (self.directions * self.variances**exponent @ self.directions.T).astype(np.float32)


@dataclass(frozen=True)
class Positions:
    """A row for each node, of length degree^-¼. One that no path joins to an item has zero."""

    edges: Adjacency
    dim: int
    items: range  # the parts whose rows are whitened: one node type's, or all
    tables: tuple[Table, ...] = ()  # one for the items, and for the parts on either side of them

    @staticmethod
    def find(store: Store, edges: Adjacency, items: range, dim: int, seed: int) -> "Positions":
        drawn = store.cached("spectral-seed", partial(_random_rows, edges, dim, seed), items).table
        found = Positions(edges, dim, items, (drawn,)).refined(store, edges, ROUNDS)
        store.discard_if_alone(drawn)
        return found

    def refined(self, store: Store, edges: Adjacency, rounds: int) -> "Positions":
        """After more rounds, which may run on other edges."""
        others = self._others(store)
        moves = [*others, *[self.items, None, *others] * rounds]  # None whitens
        states, made = [replace(self, edges=edges)], []
        for parts in moves:
            made.append(table := store.table("spectral", (states[-1], bool(parts)), parts or self.items))
            kept = (other for other in states[-1].tables if other.parts != table.parts)
            states.append(replace(states[-1], tables=(*kept, table)))
        if all(map(store.holds, states[-1].tables)):
            return states[-1]
        for parts, before, table in zip(moves, states, made, strict=False):
            if parts:
                store.fill(_LABEL, table, partial(_moved, before))
            else:
                whitening = before._covariance(store, [self.items]).power(-0.5)
                store.fill(_LABEL, table, partial(_whitened, before, whitening))
            for replaced in before.tables:
                if replaced.parts == table.parts and replaced not in self.tables:
                    store.discard_if_alone(replaced)
        return states[-1]

    def covariance(self, store: Store) -> Covariance:
        """Of the rows that moved last, which tells what much of the graph has in common."""
        return self._covariance(store, self._others(store))

    def _covariance(self, store: Store, sides: list[range]) -> Covariance:
        moments = store.map_parts(_LABEL, partial(_moments, self), [part for side in sides for part in side])
        variances, directions = np.linalg.eigh(np.sum(moments, axis=0))
        return Covariance(variances / (variances.mean() or 1) + _RIDGE, directions)

    def _others(self, store: Store) -> list[range]:
        around = range(self.items.start), range(self.items.stop, store.layout.parts.stop)
        return list(filter(None, around)) or [self.items]

    def column(self, part: int) -> Column:
        return Column(next(table for table in self.tables if part in table.parts), "row")

    def mixed(self, reader: Reader, part: int, nodes: Array, mixing: Array) -> Array:
        """The rows of nodes of the part's type, times `mixing`, at unit length."""
        return _with_length(reader.gather(self.column(part), nodes) @ mixing, 1)

    def runs(self, reader: Reader, part: int) -> Iterator[tuple[slice, Array, Array]]:
        """Bounded runs of the part: their place, their nodes, and the lengths of their rows."""
        nodes = reader.layout.numbers(part)
        degrees = reader.degrees(self.edges, nodes)
        for run in row_chunks(offsets_of(degrees), _CHUNK_VALUES // self.dim, _CHUNK_EDGES):
            yield run, nodes[run], _lengths(degrees[run])

    def stored(self, part: int) -> Array:
        return as_numpy(self.column(part).table.read(part)["row"])

    def means(self, reader: Reader, lists: CSR) -> Array:
        """A new array. Neighbours that have no row yet count as zero."""
        total, scales = np.zeros((len(lists), self.dim), np.float32), lists.mean_scales()
        for table in self.tables:
            first, stop = ids.bounds_of(table.parts)
            if (held := (first <= lists.nodes) & (lists.nodes < stop)).all():
                return np.require(reader.reduce(Column(table, "row"), lists, "mean"), requirements="W")
            if held.any():
                shares = scales / (own := lists.where(held)).mean_scales()
                total += shares[:, None] * reader.reduce(Column(table, "row"), own, "mean")
        return total


def start_length(dim: int) -> float:
    """Of a first vector."""
    return _ELEMENT_SIZE * dim**0.5


def spectral_vectors(
    store: Store, edges: Adjacency, wanted: Column, dim: int, seed: int, items: range | None = None
) -> Column:
    """float32 [dim] for each row of `wanted`, a column of node numbers. A node without neighbours gets zero."""
    positions = Positions.find(store, edges, items or store.layout.parts, dim, seed)
    mixing = positions.covariance(store).power(0.25)
    return store.cached("spectral-start", partial(_finished, positions, mixing, wanted)).column("row")


def _lengths(degrees: Array) -> Array:
    return ((degrees > 0) * degrees.clip(1) ** -_DEGREE_POWER).astype(np.float32)


def _with_length(rows: Array, lengths: Array | float, out: Array | None = None) -> Array:
    """In place, unless there is an `out`."""
    scales = lengths / np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-20)
    return np.multiply(rows, scales[:, None], out=rows if out is None else out)


def _random_rows(edges: Adjacency, dim: int, seed: int, reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.numbers(part)
    keys, lengths = reader.gather(reader.keys, nodes), _lengths(reader.degrees(edges, nodes))
    words = np.stack([hashed(keys, salt(seed, "spectral", word)) for word in range(-(-dim // 64))], axis=1)
    signs = np.unpackbits(words.view(np.uint8), axis=1, count=dim).view(np.int8) * 2 - 1
    return {"row": vectors(signs * (lengths[:, None] / dim**0.5))}


def _moved(positions: Positions, reader: Reader, part: int) -> dict[str, pa.Array]:
    out = np.empty((len(reader.layout.numbers(part)), positions.dim), np.float32)
    for run, nodes, lengths in positions.runs(reader, part):
        means = positions.means(reader, reader.sample(positions.edges, nodes))
        if positions.items == reader.layout.parts:
            means = _with_length(means, lengths) + _OWN_SHARE * positions.stored(part)[run]
        _with_length(means, lengths, out[run])
    return {"row": vectors(out)}


def _moments(positions: Positions, reader: Reader, part: int) -> Array:
    """In float64, so that the sum does not depend on how the graph is cut."""
    total, rows = np.zeros((positions.dim, positions.dim)), positions.stored(part)
    for run, _, lengths in positions.runs(reader, part):
        weighted = rows[run] / np.square(lengths, dtype=np.float64).clip(1e-20)[:, None]
        total += weighted.T @ weighted
    return total


def _whitened(positions: Positions, whitening: Array, reader: Reader, part: int) -> dict[str, pa.Array]:
    out = np.empty_like(rows := positions.stored(part))
    for run, _, lengths in positions.runs(reader, part):
        _with_length(np.matmul(rows[run], whitening, out=out[run]), lengths)
    return {"row": vectors(out)}


def _finished(
    positions: Positions, mixing: Array, wanted: Column, reader: Reader, part: int
) -> dict[str, pa.Array]:
    nodes = as_numpy(wanted.table.read(part)[wanted.name])
    return {"row": vectors(start_length(positions.dim) * positions.mixed(reader, part, nodes, mixing))}
