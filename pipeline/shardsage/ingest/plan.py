"""What to ingest: the user's files, the checks that their footers allow, and the store's shape."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import JobError
from shardsage.graph.hashing import salt
from shardsage.graph.snapshot import Manifest, Source
from shardsage.ingest import columns
from shardsage.ingest.tables import Piece, Survey, common_type, find_files, survey
from shardsage.job import EdgeTable, Job, NodeTable
from shardsage.job.schema import MAX_SHARDS
from shardsage.records import digest

SHARD_BYTES = 128 << 20
MIN_SHARDS = 4
_BYTES_PER_NODE = 512  # a layer's output has to fit beside the shard
_NOT_FOR_INGEST = {"path", "task", "display"}


@dataclass(frozen=True)
class Inputs:
    """The files of each table, by the table's key in the job, such as `edges.cites`."""

    files: dict[str, list[storage.File]]
    digest: str

    @staticmethod
    def find(job: Job) -> "Inputs":
        tables: dict[str, NodeTable | EdgeTable] = {f"nodes.{name}": t for name, t in job.nodes.items()}
        tables |= {f"edges.{name}": table for name, table in job.edges.items()}
        files = {key: find_files(key, table.path) for key, table in tables.items()}
        settings = {key: t.model_dump(exclude=_NOT_FOR_INGEST) for key, t in tables.items()}
        return Inputs(files, digest(files, settings, job.graph.id_salt))

    def match(self, job: Job, manifest: Manifest) -> bool:
        return manifest.inputs == self.digest and job.graph.shards in (None, manifest.shards)

    @property
    def sources(self) -> dict[str, list[Source]]:
        return {
            key: [Source(path=file.url, bytes=file.size, stamp=file.stamp) for file in files]
            for key, files in self.files.items()
        }


@dataclass(frozen=True)
class NodePlan:
    name: str
    table: NodeTable | None
    id_type: pa.DataType
    salt: np.uint64
    features: dict[str, tuple[int, pa.DataType]]  # width and float type
    label_type: pa.DataType | None


@dataclass(frozen=True)
class EdgePlan:
    name: str
    table: EdgeTable
    src: NodePlan
    dst: NodePlan

    @property
    def ends(self) -> tuple[tuple[str, NodePlan], ...]:
        return (self.table.src, self.src), (self.table.dst, self.dst)


@dataclass(frozen=True)
class Plan:
    shards: int
    nodes: list[tuple[NodePlan, list[Piece]]]
    edges: list[tuple[EdgePlan, list[Piece]]]


def node_columns(table: NodeTable) -> list[str]:
    return [c for c in (table.id, *table.features, table.label, table.split, table.timestamp) if c]


def edge_columns(table: EdgeTable) -> list[str]:
    return [c for c in (table.src, table.dst, table.weight, table.split, table.timestamp) if c]


def make_plan(job: Job, inputs: Inputs, earlier: Manifest | None) -> Plan:
    def look(key: str, names: list[str]) -> Survey:
        return survey(key, inputs.files[key], names)

    node_surveys = {name: look(f"nodes.{name}", node_columns(t)) for name, t in job.nodes.items()}
    edge_surveys = {name: look(f"edges.{name}", edge_columns(t)) for name, t in sorted(job.edges.items())}
    nodes = {}
    for name in job.node_types:
        id_type = _id_type(job, name, node_surveys, edge_surveys)
        nodes[name] = NodePlan(name, job.nodes.get(name), id_type, salt(name, job.graph.id_salt), {}, None)
        if name in job.nodes:
            nodes[name] = _with_columns(nodes[name], job.nodes[name], node_surveys[name])
    size = sum(found.bytes + found.rows * _BYTES_PER_NODE for found in node_surveys.values())
    size += sum(found.bytes for found in edge_surveys.values())
    fitting = min(MAX_SHARDS, max(MIN_SHARDS, math.ceil(size / SHARD_BYTES)))
    return Plan(
        shards=job.graph.shards or (earlier.shards if earlier else fitting),
        nodes=[(plan, node_surveys[name].pieces if plan.table else []) for name, plan in nodes.items()],
        edges=[
            (EdgePlan(name, job.edges[name], *(nodes[end] for end in job.end_types(name))), found.pieces)
            for name, found in edge_surveys.items()
        ],
    )


def _id_type(job: Job, name: str, nodes: dict[str, Survey], edges: dict[str, Survey]) -> pa.DataType:
    """The node table's id type, widened for ids that only edges bring."""
    uses = []  # (where, type, whether it brings nodes)
    if name in nodes:
        uses.append(
            (f"nodes.{name}: column '{job.nodes[name].id}'", nodes[name].types[job.nodes[name].id], True)
        )
    for relation, found in edges.items():
        table = job.edges[relation]
        for column, end in zip((table.src, table.dst), job.end_types(relation), strict=True):
            if end == name and found.rows:
                brings = name not in nodes or table.unknown_nodes == "add"
                uses.append((f"edges.{relation}: column '{column}'", found.types[column], brings))
    if not uses or (name in nodes and not nodes[name].rows):
        raise JobError(f"There are no '{name}' nodes: the table that should list them has no rows.")
    first, kind, _ = uses[0]
    for where, other, brings in uses:
        columns.check_id_type(other, where)
        if pa.types.is_integer(other) != pa.types.is_integer(kind):
            raise JobError(f"{where} holds {other}, but {first} holds {kind}. Give the ids one type.")
        kind = common_type(kind, other, where) if brings else kind
    return kind


def _with_columns(plan: NodePlan, table: NodeTable, found: Survey) -> NodePlan:
    def where(column: str) -> str:
        return f"nodes.{plan.name}: column '{column}'"

    kinds = {name: columns.feature_type(found.types[name], where(name)) for name in table.features}
    features = {}
    if kinds:  # a footer does not say how long a list is; the first rows do
        piece = replace(found.pieces[0], batch_rows=16)
        rows = columns.Rows(next(piece.batches([table.id, *kinds])), piece.url, (table.id,))
        features = {n: (rows.features(n, None, kind).type.list_size, kind) for n, kind in kinds.items()}
    label_type = columns.label_type(found.types[table.label], where(table.label)) if table.label else None
    return replace(plan, features=features, label_type=label_type)
