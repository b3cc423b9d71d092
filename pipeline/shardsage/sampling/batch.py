"""From seed nodes to all that the model needs to embed them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from shardsage.sampling.block import Block, Hop
from shardsage.sampling.times import Frontier, Times, pair_keys
from shardsage.store import draws
from shardsage.store.csr import CSR
from shardsage.store.hashing import hashed, salt, uniform
from shardsage.store.ids import MISSING, KeyIndex, parts_of
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, PackedColumn, Reducer

ROW_COST = 20  # a row's matrix products take about as long as reading this many neighbours


@dataclass(frozen=True)
class Limits:
    """Of one batch."""

    rows: int
    edges: int


@dataclass(frozen=True)
class Batch:
    """Each hop adds nodes to the end of the frontier, so a layer's targets come first among its sources."""

    seeds: Array  # int64 [seeds]: each seed's row in the last layer's output
    keys: Array  # uint64 [frontier]
    inputs: Any  # [frontier, features], as Features gave them
    blocks: list[Block]  # one for each layer, the first layer's first
    rng_key: np.uint64  # seeds dropout
    types: Array | None = None  # int64 [frontier], for a typed model
    codes: CSR | None = None  # each row's words, where the model's encoder reads those apart from the inputs
    id_vectors: Array | None = None  # float32 [frontier, dim], in place of the model's own


class EdgeSet:
    """Edges by a 64-bit hash of their ends. Unless they are directed, either way round is the same edge."""

    def __init__(self, ends: Array, other_ends: Array, *, directed: bool = False) -> None:
        self._other_salt = salt("other end" if directed else "end")
        self._index = KeyIndex(np.unique(self._keys(ends, other_ends)))

    def _keys(self, ends: Array, other_ends: Array) -> Array:
        return hashed(ends, salt("end")) + hashed(other_ends, self._other_salt)

    def has(self, ends: Array, other_ends: Array) -> Array:
        return self._index.find(self._keys(ends, other_ends)) != MISSING


def id_dropout_draws(keys: Array, rng_key: np.uint64) -> Array:
    """Id dropout: each step zeroes the id embeddings of the nodes whose draw is below the rate."""
    return uniform(keys, rng_key ^ salt("ids"))


@dataclass(frozen=True)
class NeighborDropout:
    """Nodes that lose their neighbours too for a step, so that the model learns to go by features alone."""

    parts: tuple[int, ...]
    share: float

    def among(self, reader: Reader, nodes: Array, rng_key: np.uint64) -> Array:
        chosen = id_dropout_draws(reader.gather(reader.keys, nodes), rng_key) < self.share
        return chosen & np.isin(parts_of(nodes), self.parts)


@dataclass(frozen=True)
class IdVectors:
    """In the store. Nodes of other parts than these have zeros."""

    rows: Column
    parts: tuple[int, ...]
    dim: int

    def of(self, reader: Reader, nodes: Array) -> Array:
        out, stored = np.zeros((len(nodes), self.dim), np.float32), np.isin(parts_of(nodes), self.parts)
        if stored.any():
            out[stored] = reader.gather(self.rows, nodes[stored])
        return out


class Features(Protocol):
    """The model's input rows: arrays, or tensors on a GPU."""

    def rows(self, reader: Reader, nodes: Array) -> Any: ...

    def reduce(self, reader: Reader, lists: CSR, reducer: Reducer = "mean") -> Any: ...

    def codes(self, reader: Reader, nodes: Array) -> CSR | None: ...


@dataclass(frozen=True, kw_only=True)
class TypedColumn(PackedColumn):
    """Reads like the row that all node types share. A typed model reads the same table without the zeros."""

    own: Column  # each type's own columns, from the first place on
    codes: Adjacency | None  # if the words are not among those


def model_column(inputs: Column) -> Column:
    return inputs.own if isinstance(inputs, TypedColumn) else inputs


@dataclass(frozen=True)
class StoredFeatures:
    column: Column
    dtype: type
    coarse: Column | None = None  # the same rows in fewer bits, for the means

    def rows(self, reader: Reader, nodes: Array) -> Array:
        return reader.gather(model_column(self.column), nodes, self.dtype)

    def reduce(self, reader: Reader, lists: CSR, reducer: Reducer = "mean") -> Array:
        return reader.reduce(self.coarse or model_column(self.column), lists, reducer, self.dtype)

    def codes(self, reader: Reader, nodes: Array) -> CSR | None:
        codes = self.column.codes if isinstance(self.column, TypedColumn) else None
        return reader.sample(codes, nodes) if codes else None


@dataclass(frozen=True)
class Sampler:
    hops: tuple[Hop, ...]  # outward from the seeds
    features: Features
    average_outer: bool
    """Features need no gradient, so for a linear first layer their owners average the outer hop."""
    seed: int = 0
    neighbor_dropout: NeighborDropout | None = None
    id_vectors: IdVectors | None = None

    def batch(
        self,
        reader: Reader,
        seeds: Array,
        step: int = 0,
        left_out: EdgeSet | None = None,
        times: Times | None = None,
    ) -> Batch:
        """`times` has a row for each seed. Only a model of dated questions reads its `before`."""
        draw = partial(self._batch, seeds, step, left_out, times)
        return reader.near_shards(draw) if isinstance(self.features, StoredFeatures) else draw(reader)

    def before(self, limit: float, id_vectors: IdVectors | None) -> "Sampler":
        return replace(self, hops=tuple(hop.before(limit) for hop in self.hops), id_vectors=id_vectors)

    def frontier(self, seeds: Array, times: Times | None = None) -> tuple[Frontier, Array]:
        """The distinct seeds, and each seed's row."""
        matters = times and (self.hops[0].past or times.without is not None)
        return Frontier.of(seeds, times if matters else None)

    def _batch(
        self, seeds: Array, step: int, left_out: EdgeSet | None, times: Times | None, reader: Reader
    ) -> Batch:
        frontier, positions = self.frontier(seeds, times)
        frontier, blocks = self.expand(reader, frontier, step, left_out)
        keys, schema = reader.gather(reader.keys, frontier.nodes), self.hops[0].schema
        inputs, codes = self.inputs(reader, frontier)
        types = schema.types_of(frontier.nodes) if schema else None
        rng_key, vectors = self.dropout_key(step), None
        if self.id_vectors:
            vectors = self.id_vectors.of(reader, frontier.nodes)
            if self.neighbor_dropout:  # where features can stand in for them
                vectors[self.neighbor_dropout.among(reader, frontier.nodes, rng_key)] = 0
        return Batch(positions, keys, inputs, blocks, rng_key, types, codes, vectors)

    def inputs(self, reader: Reader, frontier: Frontier) -> tuple[Any, CSR | None]:
        """Rows and codes.

        A node that is not there yet, such as one that a question of its own instant meets, has zeros.
        """
        rows, past = self.features.rows(reader, frontier.nodes), self.hops[0].past
        codes = self.features.codes(reader, frontier.nodes)
        if not (frontier.times and past):
            return rows, codes
        rows = np.require(rows, requirements="W") if isinstance(rows, np.ndarray) else rows
        for column in past.dates:
            column.put_ages(reader, frontier, rows)
        if past.node_times:
            absent = reader.gather(past.node_times, frontier.nodes) >= frontier.times.limits
            if absent.any():
                rows[np.flatnonzero(absent)] = 0
                codes = None if codes is None else codes.where(~absent[codes.targets])
        return rows, codes

    def dropout_key(self, step: int) -> np.uint64:
        return salt(self.seed, "dropout", step)

    def neighbors_key(self, step: int, depth: int) -> np.uint64:
        return salt(self.seed, "neighbors", step, depth)

    def expand(
        self, reader: Reader, frontier: Frontier, step: int = 0, left_out: EdgeSet | None = None
    ) -> tuple[Frontier, list[Block]]:
        """From distinct seeds to the first layer's sources, and the blocks that lead back."""
        blocks = []
        for depth, hop in enumerate(self.hops):
            targets, rng_key = frontier.nodes, self.neighbors_key(step, depth)
            block = hop.draw(reader, targets, rng_key, frontier.times)
            if frontier.times and frontier.times.without is not None:
                rows = block.targets
                block = block.where(pair_keys(targets[rows], block.nodes) != frontier.times.without[rows])
            if left_out:
                block = block.where(~left_out.has(targets[block.targets], block.nodes))
            if self.neighbor_dropout:
                dropped = self.neighbor_dropout.among(reader, targets, self.dropout_key(step))
                block = block.where(~dropped[block.targets])
            if hop.shuffle:
                order = draws.shuffled_edges(block.offsets, reader.gather(reader.keys, targets), ~rng_key)
                block = block.take(block.offsets, order)
            if self.is_averaged(depth):
                block = hop.typed(block, targets)
                blocks.append(block.with_reduced(self.features.reduce(reader, block.reducible)))
            else:
                frontier, sources = self._grown(frontier, block, depth)
                blocks.append(hop.typed(replace(block, nodes=sources), targets))
        return frontier, blocks[::-1]

    def _grown(self, frontier: Frontier, block: Block, depth: int) -> tuple[Frontier, Array]:
        """With the block's neighbours, and the row of each."""
        hop = self.hops[depth]
        if frontier.times and depth == len(self.hops) - 1 and hop.past and not hop.past.changes_inputs:
            frontier, rows = frontier.with_timeless(block.nodes)
        else:
            frontier, rows = frontier.with_neighbors(block.nodes, block.counts, deep=len(self.hops) > 2)
        if hop.schema and len(set(hop.schema.types)) > 1:  # a type's products then need no copies
            return frontier.grouped(hop.schema.types_of(frontier.nodes), len(block), rows)
        return frontier, rows

    def is_averaged(self, depth: int) -> bool:
        return self.average_outer and depth == len(self.hops) - 1 and not self.hops[depth].past

    def cost(self, reader: Reader, seeds: Array, limits: Limits, times: Times | None = None) -> int | None:
        """A batch's work, counted in edges; None beyond the limits. Finding out stays within them."""
        frontier, cost = self.frontier(seeds, times)[0], 0
        for depth, hop in enumerate(self.hops):
            edges, rows = (int(counts.sum()) for counts in hop.sizes(reader, frontier.nodes))
            if edges > limits.edges or rows > limits.rows:
                return None
            cost += edges + ROW_COST * rows
            if self.is_averaged(depth):
                return cost
            block = hop.draw(reader, frontier.nodes, times=frontier.times)
            if len(frontier := frontier.with_neighbors(block.nodes, block.counts)[0]) > limits.rows:
                return None
        return cost + ROW_COST * len(frontier) // 2
