"""One hop of a batch: what a layer knows of the graph."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shardsage.store import draws
from shardsage.store.csr import CSR
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column

_PER_EDGE = ("nodes", "weights", "relations", "ages", "edge_rows")


@dataclass(frozen=True)
class Block(CSR):
    """Each target's incoming edges. In a batch, `nodes` are positions among the layer's sources.

    For a layer that reads events, every event is an edge, and a whole list is in order of relation and time.
    Otherwise each neighbour stands once, and the three fields that describe events are None.
    """

    relations: Array | None = None  # int64 [edges]: 2 · the relation's index, + 1 against its direction
    ages: Array | None = None  # float32 [edges]: in units of the training period; NaN without a time
    edge_rows: Array | None = None  # float32 [edges, features]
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
    rows: Column | None  # encoded features
    now: float  # ages count back from here
    period: float | None  # their unit; None if the layers read no ages


@dataclass(frozen=True)
class Hop:
    """How a layer's neighbours are drawn."""

    edges: Adjacency  # with `events`, it lists their rows in place of nodes
    fanout: int = draws.ALL
    replace: bool = False
    shuffle: bool = False  # for an aggregator that depends on the order
    fixed: bool = False  # the same draw at every step
    events: Events | None = None

    def draw(self, reader: Reader, targets: Array, rng_key: Any = 0) -> Block:
        """With the neighbours' node numbers."""
        lists = reader.sample(self.edges, targets, self.fanout, self.replace, 0 if self.fixed else rng_key)
        if not (events := self.events):
            return Block(lists.offsets, lists.nodes, lists.weights)
        ages = (events.now - reader.gather(events.time, lists.nodes)) / events.period if events.period else None
        return Block(
            lists.offsets,
            reader.gather(events.source, lists.nodes),
            lists.weights,
            relations=reader.gather(events.relation, lists.nodes).astype(np.int64),
            ages=None if ages is None else ages.astype(np.float32),
            edge_rows=reader.gather(events.rows, lists.nodes, np.float32) if events.rows else None,
        )
