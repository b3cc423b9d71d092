"""A relation's stored lists: which parts hold them, and one part of them in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardsage.store import ids
from shardsage.store.csr import CSR
from shardsage.store.files import Table, as_numpy
from shardsage.store.native import Array
from shardsage.store.pairs import Packing, in_order
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import EDGE_COLUMNS, Relation, Snapshot, Split

_FLOAT32_STEP = 2.0**-23  # a weight of 0.7 from a float32 column still reaches a `min_weight` of 0.7


@dataclass(frozen=True)
class PartEdges:
    """The edges that end at one part's nodes. Every array here has an element for each list entry."""

    reader: Reader
    part: int
    lists: CSR  # without weights
    columns: dict[str, Array]  # those of EDGE_COLUMNS that the relation has

    def __len__(self) -> int:
        return len(self.lists.nodes)

    @cached_property
    def keys(self) -> Array:
        """The same from both ends of an edge, and every night."""
        own = as_numpy(self.reader.layout.nodes.read(self.part)["key"])
        return np.repeat(own, self.lists.counts) + self.reader.gather(self.reader.keys, self.lists.nodes)

    @property
    def weights(self) -> Array:
        return self.columns["weight"] if "weight" in self.columns else np.ones(len(self))

    @property
    def times(self) -> Array:
        """NaN for an edge that has none."""
        return self.columns["time"] if "time" in self.columns else np.full(len(self), np.nan)

    @property
    def splits(self) -> Array:
        """As the table marks them. An edge without a mark is for training."""
        given = self.columns.get("split", np.zeros(len(self), np.uint8))
        return np.maximum(given, np.uint8(Split.TRAIN))

    def weighs(self, least: float | None = None) -> Array:
        """Whether the weight is above zero, and at least `least`."""
        if "weight" not in self.columns:
            return np.ones(len(self), bool)
        return (self.weights > 0) & (self.weights >= (least or 0) * (1 - _FLOAT32_STEP))

    def where(self, keep: Array) -> "PartEdges":
        columns = {name: values[keep] for name, values in self.columns.items()}
        return replace(self, lists=self.lists.where(keep), columns=columns)


def merged(pieces: Sequence[PartEdges], packing: Packing, *, recurring: bool = False) -> PartEdges:
    """Each pair of nodes once, in key order, merged as by `Packing.to_lists`."""
    reads = {"weight": "weights", "split": "splits", "time": "times"}
    joined = {"pair": np.concatenate([packing.pack(p.lists.targets, p.lists.nodes) for p in pieces])}
    for name in (name for name in reads if any(name in piece.columns for piece in pieces)):
        joined[name] = np.concatenate([getattr(piece, reads[name]) for piece in pieces])
    offsets, nodes, columns = packing.to_lists(in_order(joined), len(pieces[0].lists), recurring=recurring)
    return replace(pieces[0], lists=CSR(offsets, nodes), columns=columns)


@dataclass(frozen=True)
class StoredEdges:
    """A relation's lists. Only the node types at which its edges end have a table."""

    relation: Relation
    tables: tuple[Table, ...]

    @staticmethod
    def of(snapshot: Snapshot, name: str) -> "StoredEdges":
        relation, layout = snapshot.relation(name), snapshot.layout
        folder = layout.edges(name).folder
        return StoredEdges(relation, tuple(Table(folder, layout.parts_of(t)) for t in relation.stored_at))

    def batch(self, part: int) -> pa.RecordBatch | None:
        return next((table.read(part) for table in self.tables if part in table.parts), None)

    def degrees(self, reader: Reader, nodes: Array) -> Array:
        """The number of entries of nodes of one type."""
        for table in self.tables:
            if len(nodes) and int(ids.parts_of(nodes)[0]) in table.parts:
                return reader.degrees(Adjacency(table, reader.keys), nodes)
        return np.zeros(len(nodes), np.int64)

    def read(self, reader: Reader, part: int) -> PartEdges:
        columns: dict[str, Array]
        if (batch := self.batch(part)) is None:
            lists = CSR(np.zeros(len(reader.layout.nodes.read(part)) + 1, np.int64), np.empty(0, np.int64))
            columns = {name: np.empty(0, EDGE_COLUMNS[name]) for name in self.relation.attributes}
        else:
            lists = CSR(as_numpy(batch["neighbors"].offsets), as_numpy(batch["neighbors"]))
            columns = {name: as_numpy(batch[name]) for name in batch.schema.names if name in EDGE_COLUMNS}
        return PartEdges(reader, part, lists, columns)
