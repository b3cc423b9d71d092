"""One hop of a batch: what a layer knows of the graph."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shardsage.sampling.history import History
from shardsage.sampling.times import Times
from shardsage.store import draws, ids
from shardsage.store.csr import CSR, relative_weights
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, EventLists

_PER_EDGE = ("nodes", "weights", "relations", "ages", "edge_rows", "strata")


@dataclass(frozen=True)
class Block(CSR):
    """Each target's incoming edges. In a batch, `nodes` are positions among the layer's sources.

    For a layer that reads events, every event is an edge, and a whole list is in order of relation and time.
    Otherwise each neighbour stands once, and the three fields that describe events are None.
    """

    relations: Array | None = None  # int64 [edges]: 2 · the relation's index, + 1 against its direction
    ages: Array | None = None  # float32 [edges]: in units of the training period; NaN without a time
    edge_rows: Array | None = None  # float32 [edges, features]
    strata: Array | None = None  # float32 [edges]: for dated questions, how many events each one stands for
    activity: Array | None = None  # float32 [targets, relations, ACTIVITY], for a layer that reads histories
    reduced: Any | None = None  # [targets, width]: the layer's reduction of its sources, if that is done

    @property
    def per_edge(self) -> dict[str, Any]:
        """The fields with an element for each edge that this block has."""
        return {name: values for name in _PER_EDGE if (values := getattr(self, name)) is not None}

    def take(self, offsets: Array, edges: Array | slice) -> Self:
        return replace(self, offsets=offsets, **{name: own[edges] for name, own in self.per_edge.items()})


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

    @property
    def widest(self) -> int:
        """The most edges that a target gets."""
        return min(self.fanout * (self.past.relations if self.past else 1), draws.ALL)

    def before(self, limit: float) -> Self:
        return replace(self, history=replace(self.history, limit=limit)) if self.history else self

    def draw(self, reader: Reader, targets: Array, rng_key: Any = 0, times: Times | None = None) -> Block:
        """With the neighbours' node numbers."""
        if self.past:
            return self._as_of(self.past, reader, targets, 0 if self.fixed else rng_key, times)
        if self.history:
            return self._newest(self.history, reader, targets, rng_key)
        lists = reader.sample(self.edges, targets, self.fanout, self.replace, 0 if self.fixed else rng_key)
        if not (events := self.events):
            return Block(lists.offsets, lists.nodes, lists.weights)
        ages = (events.now - reader.gather(events.time, lists.nodes)) / events.period if events.period else None
        return events.block(reader, lists, ages)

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

    def _newest(self, history: History, reader: Reader, targets: Array, rng_key: Any) -> Block:
        events, parts, relations = self.events, ids.parts_of(targets), history.numbers.shape[1]
        assert events
        found = reader.search_events(
            self.edges, events.relation, events.time, targets, relations, history.bounds
        )
        lists = history.newest(parts, found, self.fanout)
        if history.dropout:
            lists = history.dropped(lists, reader.gather(reader.keys, targets), np.uint64(rng_key))
        if events.weight:
            weights = relative_weights(lists.offsets, reader.gather(events.weight, lists.nodes))
            lists = replace(lists, weights=weights)
        ages = history.clock.ages(reader.gather(events.time, lists.nodes), history.limit)
        activity = history.activity(parts, found[:, :, -1:] - found[:, :, :-1])
        return replace(events.block(reader, lists, ages), activity=activity)
