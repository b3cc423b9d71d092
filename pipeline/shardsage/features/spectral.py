"""Vectors for the nodes from the graph alone: its leading eigenvectors, scaled by their eigenvalues.

Random rows, a function of the nodes' keys, are averaged over neighbours again and again, so that what varies
slowly across the graph remains: subspace iteration. Between users and items the rows go back and forth, which
is a truncated SVD. Any other graph takes a Chebyshev filter, and three times the passes. Neither runs to
convergence, which would rank worse.

A step is one pass over the parts, and the driver sees only [dim, dim] matrices. No result depends on single
eigenvectors, whose signs and order rounding could change.

The operator is gain(degree) · the mean over neighbours. With a gain of 1, its leading eigenvectors would be
spent on the graph's smallest clusters and loose ends. It is symmetric for rows weighted by degree / gain.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.polynomial.chebyshev import chebpts1

from shardsage.store.cache import Store
from shardsage.store.csr import offsets_of, row_chunks
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column

_LABEL = "spectral start"
_ROUND_TRIPS, _FILTERINGS = 3, 2
_ROOTS = np.interp(chebpts1(5), [-1, 1], [-1, 0.15]).tolist()  # of the filter, which damps that range
_FULL_GAIN, _GAIN_POWER = 256, 0.2  # the degree from which the gain is 1, and how it rises until then
_FAINT = 1e-10  # a direction with less than this share of the strongest's variance is rounding noise
_FLAT = 16  # see `_is_flat`
_ELEMENT_SIZE = 0.1  # of a first vector. Beside it, a training step is a small change
_CHUNK_VALUES, _CHUNK_EDGES = 1 << 20, 1 << 20


@dataclass(frozen=True)
class _Rows:
    table: Table
    edges: Adjacency
    dim: int

    def runs(self, reader: Reader, part: int) -> Iterator[tuple[slice, Array, Array]]:
        """Bounded runs of any part: their place, nodes, and float32 [nodes, 1] degrees."""
        degrees = reader.degrees(self.edges, nodes := reader.layout.numbers(part))
        for run in row_chunks(offsets_of(degrees), _CHUNK_VALUES // self.dim, _CHUNK_EDGES):
            yield run, nodes[run], degrees[run, None].astype(np.float32)

    def read(self, part: int) -> Array:
        return as_numpy(self.table.read(part)["row"])

    def moved(self, store: Store, parts: range, root: float = 0, mixing: Array | None = None) -> "_Rows":
        """(operator − root) · rows · mixing, for the nodes of `parts`."""
        table = store.table("spectral", (self, root, mixing is None), parts)
        store.fill(_LABEL, table, partial(_moved, self, root, mixing))
        return replace(self, table=table)

    def products(self, store: Store, other: "_Rows") -> Array:
        """float64 [dim, dim]: the inner products of the columns with the other's."""
        return np.sum(store.map_parts(_LABEL, partial(_products, self, other), self.table.parts), axis=0)

    def whitening(self, store: Store) -> Array:
        """What makes the columns orthonormal."""
        variances, directions = np.linalg.eigh(self.products(store, self))
        variances = variances.clip(0)
        return directions * np.sqrt(variances) / (variances + (_FAINT * variances.max() or 1)) @ directions.T


@dataclass(frozen=True)
class Projection:
    """The vectors of one side of the graph."""

    rows: _Rows
    mixing: Array  # float32 [dim, width]

    def of(self, reader: Reader, nodes: Array, length_power: float = 0) -> Array:
        """Each vector's length is raised to that power. A node without neighbours has zero."""
        out = reader.gather(Column(self.rows.table, "row"), nodes) @ self.mixing
        lengths = np.sqrt(np.einsum("ij,ij->i", out, out)).clip(1e-20)
        scales = _scale(reader.degrees(self.rows.edges, nodes).astype(np.float32))
        out *= ((scales * lengths) ** length_power / lengths)[:, None]
        return out


@dataclass(frozen=True)
class Spectrum:
    """The leading eigenvectors are `basis` · `whitening` · `directions`."""

    basis: _Rows  # of the items, or of all nodes
    image: _Rows  # the operator times that: of the users, or of all nodes
    whitening: Array
    directions: Array
    values: Array  # the eigenvalues, none below zero

    @staticmethod
    def find(store: Store, edges: Adjacency, dim: int, seed: int, item_type: str | None = None) -> "Spectrum":
        layout, relations = store.layout, store.snapshot.manifest.relations
        apart = len(layout.types) == 2 and all(
            own.src_type != own.dst_type for own in relations if own.messages
        )
        parts = layout.parts_of(item_type) if item_type and apart else layout.parts
        rows = _Rows(store.cached("spectral", partial(_random_rows, edges, dim, seed), parts).table, edges, dim)
        for turn in range(_FILTERINGS if parts == layout.parts else _ROUND_TRIPS):
            rows = _filtered(store, rows, rows.whitening(store) if turn and not _is_flat(store, rows) else None)
        return Spectrum._spanned_by(store, rows)

    def refined(self, store: Store, edges: Adjacency) -> "Spectrum":
        """For a graph that has some more edges, one more round is enough. It uses this spectrum up."""
        store.discard_if_alone(self.image.table)
        return Spectrum._spanned_by(store, _filtered(store, replace(self.basis, edges=edges), self.whitening))

    @staticmethod
    def _spanned_by(store: Store, basis: _Rows) -> "Spectrum":
        whitening, image = basis.whitening(store), basis.moved(store, _other_side(store, basis))
        two_sided = image.table.parts != basis.table.parts
        operator = whitening @ image.products(store, image if two_sided else basis) @ whitening
        values, directions = np.linalg.eigh((operator + operator.T) / 2)
        return Spectrum(basis, image, whitening, directions, values.clip(0) ** (0.5 if two_sided else 1))

    def projection(self, store: Store, part: int, sharpness: float, width: int) -> Projection:
        """For the part's side. In inner products, an eigenvector counts by its eigenvalue to the `sharpness`.

        The basis' side gets vectors whose mean squared length is 1.
        """
        floor = 0.01 * self.values.max() or 1  # below it the weights fall to zero, whatever the sharpness
        weights = self.values * (self.values + floor) ** (sharpness / 2 - 1)
        weights *= _node_count(store, self.basis) ** 0.5 / (np.linalg.norm(weights) or 1)
        rows = self.basis if part in self.basis.table.parts else self.image
        weights /= 1 if rows is self.basis else self.values + floor
        mixing = (self.whitening @ (self.directions * weights) @ self.directions[:width].T).astype(np.float32)
        return Projection(rows, mixing)

    def discard(self, store: Store) -> None:
        for rows in (self.basis, self.image):
            store.discard_if_alone(rows.table)


def start_length(dim: int) -> float:
    """Of a first vector."""
    return _ELEMENT_SIZE * dim**0.5


def spectral_vectors(store: Store, edges: Adjacency, wanted: Column, dim: int, seed: int) -> Column:
    """float32 [dim] of one length for each row of `wanted`, a column of node numbers."""
    if not store.holds(table := store.table("spectral-start", (edges, wanted, dim, seed))):
        spectrum = Spectrum.find(store, edges, dim, seed)
        store.fill(_LABEL, table, partial(_finished, spectrum.projection(store, 0, 1, dim), wanted))
        spectrum.discard(store)
    return Column(table, "row")


def _filtered(store: Store, rows: _Rows, whitening: Array | None) -> _Rows:
    """One round, which uses the rows up."""
    own, other = rows.table.parts, _other_side(store, rows)
    mixing = None if whitening is None else whitening.astype(np.float32)
    for parts, root in [(own, root) for root in _ROOTS] if own == other else [(other, 0), (own, 0)]:
        earlier, rows, mixing = rows, rows.moved(store, parts, root, mixing), None
        store.discard_if_alone(earlier.table)
    return rows


def _other_side(store: Store, rows: _Rows) -> range:
    own, every = rows.table.parts, store.layout.parts
    return every[: own.start] or every[own.stop :] or every


def _node_count(store: Store, rows: _Rows) -> int:
    return sum(store.snapshot.part_rows[part] for part in rows.table.parts)


def _is_flat(store: Store, rows: _Rows) -> bool:
    """Whether the eigenvalues lie so close that float32 holds all round trips without whitening.

    They do for a small share of a sparse graph's, which is also where whitening would take most of the time.
    """
    count, degree = _node_count(store, rows), 2 * store.snapshot.edge_count / store.snapshot.node_count
    return rows.table.parts != store.layout.parts and _FLAT * degree < rows.dim < count / _FLAT


def _gain(degrees: Array) -> Array:
    return (degrees.clip(1, _FULL_GAIN) / _FULL_GAIN) ** _GAIN_POWER


def _scale(degrees: Array) -> Array:
    """What takes the rows to where the operator is symmetric."""
    return np.sqrt(degrees / _gain(degrees))


def _random_rows(edges: Adjacency, dim: int, seed: int, reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.numbers(part)
    keys, degrees = reader.gather(reader.keys, nodes), reader.degrees(edges, nodes)[:, None]
    words = np.stack([hashed(keys, salt(seed, "spectral", word)) for word in range(-(-dim // 64))], axis=1)
    signs = np.unpackbits(words.view(np.uint8), axis=1, count=dim).view(np.int8) * 2 - 1
    return {"row": vectors(signs * ((degrees > 0) / _scale(degrees.clip(1))).astype(np.float32))}


def _moved(rows: _Rows, root: float, mixing: Array | None, reader: Reader, part: int) -> dict[str, pa.Array]:
    out = np.empty((len(reader.layout.numbers(part)), rows.dim), np.float32)
    for run, nodes, degrees in rows.runs(reader, part):
        means = reader.reduce(Column(rows.table, "row"), reader.sample(rows.edges, nodes), "mean")
        np.multiply(means, _gain(degrees), out=out[run])
        if root:
            out[run] -= root * rows.read(part)[run]
        if mixing is not None:
            out[run] = out[run] @ mixing
    return {"row": vectors(out)}


def _products(left: _Rows, right: _Rows, reader: Reader, part: int) -> Array:
    """In float64, since the variances span more than float32 could add up."""
    total, ours, theirs = np.zeros((left.dim, left.dim)), left.read(part), right.read(part)
    for run, _, degrees in left.runs(reader, part):
        scaled = ours[run] * (scales := _scale(degrees.astype(np.float64)))
        total += scaled.T @ (scaled if left == right else theirs[run] * scales)
    return total


def _finished(projection: Projection, wanted: Column, reader: Reader, part: int) -> dict[str, pa.Array]:
    rows = projection.of(reader, as_numpy(wanted.table.read(part)[wanted.name]))
    return {"row": vectors(np.multiply(rows, start_length(rows.shape[1]), out=rows))}
