"""Vectors for the nodes from the graph alone: its leading eigenvectors, scaled by their eigenvalues.

Random rows, a function of the nodes' keys, are averaged over neighbours again and again, so that what varies
slowly across the graph remains: subspace iteration with a Chebyshev filter. A step is one pass over the parts,
and the driver sees only [dim, dim] matrices. No step picks out single eigenvectors, whose signs and order
rounding could change.

The operator is gain(degree) · the mean over neighbours. With a gain of 1, its leading eigenvectors would be
spent on the graph's smallest clusters and loose ends. It is symmetric for rows weighted by degree / gain.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.polynomial.chebyshev import chebpts1

from shardsage.store.cache import Build, Store
from shardsage.store.csr import offsets_of, row_chunks
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column

_ROUNDS = 2  # of filtering and orthonormalising. Full convergence would rank worse
_ROOTS = np.interp(chebpts1(5), [-1, 1], [-1, 0.15]).tolist()  # of the filter, which damps that range
_FULL_GAIN = 256  # the degree from which the gain is 1
_DEGREE_POWER = 0.2  # of the gain, and of the length by which a vector says "popular"
_VALUE_POWER = 0.5
_FAINT = 1e-9  # a direction with less than this share of the strongest's variance is rounding noise
_CHUNK_VALUES, _CHUNK_EDGES = 1 << 20, 1 << 20


def spectral_vectors(store: Store, edges: Adjacency, wanted: Column, dim: int, seed: int) -> Column:
    """float32 [dim] for each row of `wanted`, a column of node numbers. A node without neighbours gets zero."""
    key = edges, wanted, dim, seed
    result = store.table("spectral", key)
    if store.holds(result):
        return Column(result, "row")

    def after(earlier: _Basis | None, step: object, build: Build) -> _Basis:
        table = store.fill("spectral start", store.table("spectral-step", (key, step)), build).table
        if earlier:
            store.discard_if_alone(earlier.table)
        return _Basis(table, edges, dim)

    def total(moment: Callable[[Reader, int], Array]) -> Array:
        return np.sum(store.map_parts("spectral start", moment, store.layout.parts), axis=0)

    basis, mixing = after(None, None, partial(_random_rows, edges, dim, seed)), None
    for turn in range(_ROUNDS):
        for root in _ROOTS:
            basis, mixing = after(basis, (turn, root), partial(_filtered, basis, root, mixing)), None
        mixing = _of_eigenvalues(total(partial(_gram, basis)), _whitened)
    operator = mixing @ total(partial(_projected_operator, basis)) @ mixing
    mixing = mixing @ _of_eigenvalues(operator, lambda values: values.clip(0) ** _VALUE_POWER)
    store.fill("spectral start", result, partial(_finished, basis, mixing, wanted))
    store.discard_if_alone(basis.table)
    return Column(result, "row")


def _of_eigenvalues(matrix: Array, function: Callable[[Array], Array]) -> Array:
    """A function of the matrix's symmetric part."""
    values, directions = np.linalg.eigh((matrix + matrix.T) / 2)
    return directions * function(values) @ directions.T


def _whitened(variances: Array) -> Array:
    return np.sqrt(variances.clip(0)) / (variances.clip(0) + (_FAINT * variances.max() or 1))


def _gain(degrees: Array) -> Array:
    return (degrees.clip(1, _FULL_GAIN) / _FULL_GAIN) ** _DEGREE_POWER


def _scale(degrees: Array) -> Array:
    """What takes the rows to where the operator is symmetric."""
    return np.sqrt(degrees / _gain(degrees))


@dataclass(frozen=True)
class _Basis:
    table: Table
    edges: Adjacency
    dim: int

    def runs(self, reader: Reader, part: int) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Bounded runs of the part: their place, nodes, rows, and float32 [nodes, 1] degrees."""
        nodes, rows = reader.layout.numbers(part), as_numpy(self.table.read(part)["row"])
        degrees = reader.degrees(self.edges, nodes)
        for run in row_chunks(offsets_of(degrees), _CHUNK_VALUES // self.dim, _CHUNK_EDGES):
            yield run, nodes[run], rows[run], degrees[run, None].astype(np.float32)

    def means(self, reader: Reader, nodes: Array) -> Array:
        return reader.reduce(Column(self.table, "row"), reader.sample(self.edges, nodes), "mean")


def _random_rows(edges: Adjacency, dim: int, seed: int, reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.numbers(part)
    keys, degrees = reader.gather(reader.keys, nodes), reader.degrees(edges, nodes)[:, None]
    words = np.stack([hashed(keys, salt(seed, "spectral", word)) for word in range(-(-dim // 64))], axis=1)
    signs = np.unpackbits(words.view(np.uint8), axis=1, count=dim).view(np.int8) * 2 - 1
    return {"row": vectors(signs * ((degrees > 0) / _scale(degrees.clip(1))).astype(np.float32))}


def _filtered(
    basis: _Basis, root: float, mixing: Array | None, reader: Reader, part: int
) -> dict[str, pa.Array]:
    """(operator − root) · rows · mixing."""
    out = np.empty((len(reader.layout.numbers(part)), basis.dim), np.float32)
    for run, nodes, rows, degrees in basis.runs(reader, part):
        means = basis.means(reader, nodes) * _gain(degrees)
        means -= root * rows
        out[run] = means if mixing is None else means @ mixing.astype(np.float32)
    return {"row": vectors(out)}


def _gram(basis: _Basis, reader: Reader, part: int) -> Array:
    """In float64, since the variances span more than float32 could add up."""
    total = np.zeros((basis.dim, basis.dim))
    for _, _, rows, degrees in basis.runs(reader, part):
        scaled = rows * _scale(degrees.astype(np.float64))
        total += scaled.T @ scaled
    return total


def _projected_operator(basis: _Basis, reader: Reader, part: int) -> Array:
    total = np.zeros((basis.dim, basis.dim))
    for _, nodes, rows, degrees in basis.runs(reader, part):
        total += (rows * degrees.astype(np.float64)).T @ basis.means(reader, nodes).astype(np.float64)
    return total


def _finished(basis: _Basis, mixing: Array, wanted: Column, reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = as_numpy(wanted.table.read(part)[wanted.name])
    degrees = reader.degrees(basis.edges, nodes)[:, None].astype(np.float32)
    rows = reader.gather(Column(basis.table, "row"), nodes) @ mixing.astype(np.float32)
    rows *= _scale(degrees) * degrees**_DEGREE_POWER
    return {"row": vectors(rows)}
