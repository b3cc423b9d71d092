"""One hop of a batch: what a layer knows of the graph."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from shardsage.sampling.ages import DateColumn
from shardsage.sampling.history import History
from shardsage.sampling.times import Times
from shardsage.store import draws, ids, runs
from shardsage.store.csr import CSR, NO_WEIGHTS, relative_weights
from shardsage.store.native import Array, kernel
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, EventLists

LIFETIMES = 9  # 1, 1/4, 1/16 ... of the training period: of a year, down to eight minutes
_PER_EDGE = ("nodes", "weights", "relations", "ages", "edge_rows", "strata")


@dataclass(frozen=True)
class Block(CSR):
    """Each target's incoming edges. In a batch, `nodes` are positions among the layer's sources.

    For a layer that reads relations, every event is an edge, and the fanout holds for each relation. Otherwise
    each neighbour stands once, and the fields that describe events are None.
    """

    relations: Array | None = None  # int64 [edges]: 2 · the relation's index, + 1 against its direction
    ages: Array | None = None  # float32 [edges]: in units of the training period; NaN without a time
    edge_rows: Array | None = None  # float32 [edges, features]
    strata: Array | None = None  # float32 [edges]: how many events of its relation each one stands for
    activity: Array | None = None  # float32 [targets, relations, ACTIVITY], for a layer that reads histories
    types: Array | None = None  # int64 [targets], for a typed layer: the index among the model's node types
    lists: "Lists | None" = None  # for a typed layer: the same edges by relation
    reduced: Any | None = (
        None  # [targets or lists, width]: the layer's reduction of its sources, if that is done
    )

    @cached_property
    def edge_inputs(self) -> Array:
        """float32 [edges, features + LIFETIMES + 1]: each event's features, what is left of it, and a 1.

        Without ages there are no lifetimes.
        """
        rows = np.empty((len(self.nodes), 0), np.float32) if self.edge_rows is None else self.edge_rows
        if self.ages is None:
            return _edge_inputs(rows, NO_WEIGHTS, 0)
        return _edge_inputs(rows, self.ages, LIFETIMES)

    @property
    def reducible(self) -> "Block":
        """Whose lists a layer reduces."""
        return self if self.lists is None else self.lists

    def keys_of_lists(self, keys: Array) -> Array:
        """For random draws: one for each row of `reduced`, from the targets' keys."""
        return keys if self.lists is None else keys[self.lists.owners] + self.lists.numbers.view(np.uint64)

    def with_reduced(self, reduced: Any) -> Self:
        """Without the edges, of which nothing more is needed."""
        lists = None if self.lists is None else self.lists.take(self.lists.offsets, slice(0))
        return replace(self.take(self.offsets, slice(0)), lists=lists, reduced=reduced)

    @property
    def per_edge(self) -> dict[str, Any]:
        """The fields with an element for each edge that this block has."""
        return {name: values for name in _PER_EDGE if (values := getattr(self, name)) is not None}

    def take(self, offsets: Array, edges: Array | slice) -> Self:
        return replace(self, offsets=offsets, **{name: own[edges] for name, own in self.per_edge.items()})


@kernel
def _edge_inputs(rows: Array, ages: Array, lifetimes: int) -> Array:
    out = np.empty((len(rows), rows.shape[1] + lifetimes + 1), np.float32)
    for edge in range(len(rows)):
        for j in range(rows.shape[1]):
            out[edge, j] = rows[edge, j]
        left = np.exp(-np.float64(ages[edge])) if lifetimes else 0.0
        for j in range(lifetimes):
            left = left if left > 1e-9 else 0.0  # also without a time. Tinier numbers would slow the products
            out[edge, rows.shape[1] + j], left = left, left**4
        out[edge, -1] = 1
    return out


@dataclass(frozen=True, kw_only=True)
class Lists(Block):
    """A block's edges as one list for each relation and target that has any, relation after relation."""

    owners: Array  # int64 [lists]: the target
    bounds: Array  # int64 [relations + 1]: each relation's first list
    sizes: Array  # float32 [lists]: the events that the list was drawn from

    @property
    def numbers(self) -> Array:
        """int64 [lists]: the relation."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    @staticmethod
    def of(block: Block, relations: int) -> "Lists":
        assert block.relations is not None and block.strata is not None
        *stretches, offsets, owners, sizes, bounds = runs.by_relation(
            block.offsets, block.relations, block.strata, relations
        )
        unread = {"relations"} if block.ages is not None else {"relations", "strata"}
        kept = (name for name in block.per_edge if name not in unread)
        edges: dict[str, Any] = {name: runs.joined(getattr(block, name), *stretches) for name in kept}
        return Lists(offsets, **edges, owners=owners, bounds=bounds, sizes=sizes)


@dataclass(frozen=True)
class Schema:
    """How a typed model numbers a graph's node types and relations."""

    types: tuple[int, ...]  # by part
    relations: int  # Block.relations are below this

    def types_of(self, nodes: Array) -> Array:
        return np.array(self.types)[ids.parts_of(nodes)]


@dataclass(frozen=True)
class Events:
    """The columns of a table with a row for each visible event at each end that it reaches."""

    source: Column
    relation: Column
    time: Column
    weight: Column | None
    rows: Column | None  # encoded features
    now: float  # ages count back from here
    period: float | None  # their unit; None if the layers read no ages

    def block(self, reader: Reader, lists: CSR, ages: Array | None) -> Block:
        """From lists of this table's rows."""
        return Block(
            lists.offsets,
            reader.gather(self.source, lists.nodes),
            lists.weights,
            relations=reader.gather(self.relation, lists.nodes).astype(np.int64),
            ages=None if ages is None else ages.astype(np.float32),
            edge_rows=reader.gather(self.rows, lists.nodes, np.float32) if self.rows else None,
        )


@dataclass(frozen=True)
class Past:
    """What a hop needs to read the graph as of each target's own time."""

    relations: int  # the most that one node has, each direction apart
    node_times: Column | None  # if any node has one
    dates: tuple[DateColumn, ...] = ()

    @property
    def changes_inputs(self) -> bool:
        """Whether a node's input row depends on the time as of which it is read."""
        return bool(self.node_times or self.dates)


@dataclass(frozen=True)
class Hop:
    """How a layer's neighbours are drawn."""

    edges: Adjacency  # with `events`, it lists their rows in place of nodes
    fanout: int = draws.ALL
    replace: bool = False
    shuffle: bool = False  # for an aggregator that depends on the order
    fixed: bool = False  # the same draw at every step
    events: Events | None = None
    history: History | None = None  # with it, the newest events of each relation take the place of a sample
    past: Past | None = None  # with it, the fanout is for each relation, and a target may have a time
    schema: Schema | None = None  # for typed layers

    @property
    def widest(self) -> int:
        """The most edges that a target gets."""
        return min(self.fanout * self.most_lists, draws.ALL)

    @property
    def most_lists(self) -> int:
        """That one target has."""
        return self.past.relations if self.past else self.edges.most_runs or 1

    def sizes(self, reader: Reader, targets: Array) -> tuple[Array, Array]:
        """For each target, the most edges that it gets, and the most rows that a layer holds for it."""
        degrees = reader.degrees(self.edges, targets)
        lists = reader.degrees(self.edges.runs, targets) if self.edges.most_runs else self.most_lists
        edges = np.minimum(degrees, min(self.fanout, degrees.max(initial=0)) * lists)
        return edges, np.clip(degrees, 1, np.maximum(lists, 1)) if self.schema else np.ones_like(degrees)

    def typed(self, block: Block, targets: Array) -> Block:
        """The block as the layer reads it. This comes last, when its edges change no more."""
        if not self.schema:
            return block
        return replace(block, types=self.schema.types_of(targets), lists=Lists.of(block, self.schema.relations))

    def before(self, limit: float) -> Self:
        return replace(self, history=replace(self.history, limit=limit)) if self.history else self

    def draw(self, reader: Reader, targets: Array, rng_key: Any = 0, times: Times | None = None) -> Block:
        """With the neighbours' node numbers."""
        if self.past:
            return self._as_of(self.past, reader, targets, 0 if self.fixed else rng_key, times)
        if self.history:
            return self._newest(self.history, reader, targets)
        lists = reader.sample(self.edges, targets, self.fanout, self.replace, 0 if self.fixed else rng_key)
        if not self.edges.most_runs:
            return Block(lists.offsets, lists.nodes, lists.weights)
        block = self.from_runs(lists, reader.sample(self.edges.runs, targets))
        if not (events := self.events):
            return block
        ages = (events.now - reader.gather(events.time, lists.nodes)) / events.period if events.period else None
        return replace(events.block(reader, lists, ages), strata=block.strata)

    def from_runs(self, lists: CSR, found: CSR) -> Block:
        """From what was drawn, and the runs that it was drawn from."""
        drawn = draws.counts(lengths := runs.lengths_of(found), self.fanout, self.replace)
        strata = np.repeat((lengths / drawn).astype(np.float32), drawn)
        relations = np.repeat(runs.relations_of(found), drawn)
        return Block(lists.offsets, lists.nodes, lists.weights, relations=relations, strata=strata)

    def _as_of(self, past: Past, reader: Reader, targets: Array, rng_key: Any, times: Times | None) -> Block:
        events, times = self.events, times or Times(np.full(len(targets), np.nan))
        assert events and events.period
        stored = EventLists(self.edges, events.relation, events.time, past.relations)
        lists = reader.sample_past(stored, targets, times.limits, self.fanout, rng_key)
        strata = lists.kernel_weights
        if events.weight:
            weights = relative_weights(lists.offsets, strata * reader.gather(events.weight, lists.nodes))
            lists = replace(lists, weights=weights)
        now = np.repeat(np.where(np.isfinite(times.before), times.before, events.now), lists.counts)
        ages = (now - reader.gather(events.time, lists.nodes)) / events.period
        return replace(events.block(reader, lists, ages), strata=strata)

    def _newest(self, history: History, reader: Reader, targets: Array) -> Block:
        events, parts, relations = self.events, ids.parts_of(targets), history.numbers.shape[1]
        assert events
        found = reader.search_events(
            self.edges, events.relation, events.time, targets, relations, history.bounds
        )
        lists = history.newest(parts, found, self.fanout)
        if events.weight:
            weights = relative_weights(lists.offsets, reader.gather(events.weight, lists.nodes))
            lists = replace(lists, weights=weights)
        ages = history.clock.ages(reader.gather(events.time, lists.nodes), history.limit)
        activity = history.activity(parts, found[:, :, -1:] - found[:, :, :-1])
        return replace(events.block(reader, lists, ages), activity=activity)
