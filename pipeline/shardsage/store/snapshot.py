"""The graph store's manifest: which immutable files make up one state of the user's tables."""

import base64
import operator
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardsage.storage.records import FileChecksum, Record
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.files import Table
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.pairs import Packing

MANIFEST = "manifest.json"
FEATURE = "feature:"  # the prefix of feature columns in a node file
KEPT = "kept:"  # the prefix of the columns of a question that its prediction repeats
ENDS = ("node", "other")  # a question's columns of node numbers

# What a list entry may have beside its neighbour and its features.
EDGE_COLUMNS = {"weight": np.float64, "split": np.uint8, "time": np.float64, "outgoing": np.uint8}

Holds = Literal["numbers", "time", "words"]


class Split(IntEnum):
    """Where an edge is listed under several splits, the highest holds."""

    NONE = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


class Source(Record):
    """One of the user's files, as it was when read."""

    path: str
    bytes: int
    stamp: str


class NodeType(Record):
    name: str
    id_type: str
    """The Arrow type of the user's ids."""
    rows: list[int]
    """Nodes in each shard."""
    features: dict[str, int]
    """The width of each feature column, in the job's order."""
    forms: dict[str, Holds] = {}
    """What the feature columns hold, if not numbers."""
    attributes: list[Literal["label", "split", "time"]]

    @property
    def count(self) -> int:
        return sum(self.rows)


class Relation(Record):
    name: str
    src_type: str
    dst_type: str
    directed: bool
    messages: bool
    min_weight: float | None
    entries: int
    """List entries: an undirected edge has one at each end."""
    attributes: list[Literal["weight", "split", "time", "outgoing"]]
    events: Annotated[bool, Field(exclude_if=operator.not_)] = False
    """Whether each row of the table is an entry, in time order. Otherwise each pair is one, in key order."""
    features: Annotated[dict[str, int], Field(exclude_if=operator.not_)] = {}
    forms: Annotated[dict[str, Holds], Field(exclude_if=operator.not_)] = {}

    @property
    def stored_at(self) -> list[str]:
        """The node types that have its lists."""
        return [self.dst_type] if self.directed else sorted({self.src_type, self.dst_type})

    @property
    def recurring(self) -> bool:
        """Whether a pair's second row is a repeat, as of a purchase. Within a type it may be the same edge."""
        return self.src_type != self.dst_type

    @property
    def count(self) -> int:
        return self.entries if self.directed else self.entries // 2


class LabelSet(Record):
    """A label table. Each question lies in the part of its first node."""

    name: str
    types: list[str]
    """The node type of each end."""
    rows: list[int]
    """Questions in each shard."""
    features: dict[str, int]
    forms: dict[str, Holds]
    blank: list[str] = []
    """Feature columns that are not stored, as no row has a value that would tell what they hold."""
    attributes: list[Literal["label", "split", "time"]]


class IdSpace(Record):
    """What a node's key follows from, besides its id."""

    types: dict[str, str]
    """The Arrow type of each node type's ids."""
    salt: int


class Manifest(Record):
    """A graph store."""

    version: Literal[1, 2] = 2
    id: str
    """A digest of the contents: the same tables, saved again, keep it."""
    inputs: str
    """A digest of the sources and of the settings that ingest reads."""
    settings: str = ""
    """A digest of those settings alone."""
    run_id: str | None = None
    """What `{run_id}` in the tables' paths stood for."""
    shards: int
    id_salt: int
    node_types: list[NodeType]
    relations: list[Relation]
    labels: list[LabelSet] = []
    sources: dict[str, list[Source]]
    schemas: dict[str, str] = {}
    """The Arrow schema of each table's columns, in base64."""
    listed: dict[str, int] = {}
    """For each type to which edges may add nodes, those that its own table lists."""
    dropped: dict[str, int] = {}
    """By relation, the edges that led to unknown nodes; by `labels.<name>`, such questions."""
    files: dict[str, FileChecksum]
    """By path below the manifest."""

    def column_types(self, key: str) -> dict[str, pa.DataType]:
        """Of the user's table with this key."""
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.schemas[key])))
        return {field.name: field.type for field in schema}

    @model_validator(mode="after")
    def _upgraded(self) -> Self:
        """Version 1 is version 2 without events, and with empty lists for the types that a relation lacks."""
        layout = Layout("", tuple(node_type.name for node_type in self.node_types), self.shards)
        for relation in self.relations if self.version == 1 else ():
            for name in set(layout.types) - set(relation.stored_at):
                for part in layout.parts_of(name):
                    self.files.pop(layout.edges(relation.name).url(part).lstrip("/"), None)
        return self


@dataclass(frozen=True)
class Layout:
    """The tables of a store, which ingest fills before there is a manifest."""

    folder: str
    types: tuple[str, ...]
    shards: int

    @property
    def parts(self) -> range:
        return range(len(self.types) * self.shards)

    def parts_of(self, node_type: str) -> range:
        first = self.types.index(node_type) * self.shards
        return range(first, first + self.shards)

    def type_of(self, part: int) -> str:
        return self.types[part // self.shards]

    @property
    def nodes(self) -> Table:
        return Table(f"{self.folder}/nodes", self.parts)

    def numbers(self, part: int) -> Array:
        """Of all the part's nodes."""
        return ids.numbers(part, np.arange(len(self.nodes.read(part))))

    def nodes_of(self, node_type: str) -> Table:
        return Table(self.nodes.folder, self.parts_of(node_type))

    @property
    def index(self) -> Table:
        return Table(f"{self.folder}/index", self.parts)

    @property
    def moved(self) -> Table:
        """While a snapshot is extended: the new `number` of each of its nodes."""
        return Table(f"{self.folder}/moved", self.parts)

    def edges(self, relation: str) -> Table:
        """Only the parts of the types that the relation is `stored_at` have a file."""
        return Table(f"{self.folder}/edges/{relation}", self.parts)

    def labels(self, name: str) -> Table:
        """Only the parts of the first end's type have a file."""
        return Table(f"{self.folder}/labels/{name}", self.parts)


@dataclass(frozen=True)
class Snapshot:
    folder: str
    manifest: Manifest

    @staticmethod
    def current(workdir: Workdir) -> "Snapshot | None":
        return Snapshot.named(workdir, workdir.graphs.current())

    @staticmethod
    def named(workdir: Workdir, name: str | None) -> "Snapshot | None":
        """None if its manifest is damaged too, so that the tables are read again."""
        manifest = name and Manifest.find_whole(f"{workdir.graphs.entry(name)}/{MANIFEST}")
        return Snapshot(workdir.graphs.entry(name), manifest) if name and manifest else None

    @property
    def layout(self) -> Layout:
        return Layout(self.folder, tuple(t.name for t in self.manifest.node_types), self.manifest.shards)

    @property
    def packing(self) -> Packing:
        return Packing.fitting(max(max(t.rows) for t in self.manifest.node_types), len(self.layout.parts))

    def node_type(self, name: str) -> NodeType:
        return next(node_type for node_type in self.manifest.node_types if node_type.name == name)

    def relation(self, name: str) -> Relation:
        return next(relation for relation in self.manifest.relations if relation.name == name)

    def salt_of(self, node_type: str) -> np.uint64:
        return salt(node_type, self.manifest.id_salt)

    @property
    def id_types(self) -> dict[str, str]:
        return {node_type.name: node_type.id_type for node_type in self.manifest.node_types}

    @property
    def id_space(self) -> IdSpace:
        return IdSpace(types=self.id_types, salt=self.manifest.id_salt)

    @property
    def counts(self) -> dict[str, int]:
        """By the tables' keys."""
        nodes = {f"nodes.{node_type.name}": node_type.count for node_type in self.manifest.node_types}
        nodes |= {f"listed.{name}": count for name, count in self.manifest.listed.items()}
        return nodes | {f"edges.{relation.name}": relation.count for relation in self.manifest.relations}

    @property
    def part_rows(self) -> list[int]:
        return [rows for node_type in self.manifest.node_types for rows in node_type.rows]

    @property
    def node_count(self) -> int:
        return sum(node_type.count for node_type in self.manifest.node_types)

    @property
    def edge_count(self) -> int:
        return sum(relation.count for relation in self.manifest.relations)
