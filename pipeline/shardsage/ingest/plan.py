"""What to ingest: the checks that the files' footers allow, and the store's shape and size."""

import base64
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import JobError
from shardsage.ingest.inputs import Inputs
from shardsage.job import EdgeTable, Job, LabelTable, NodeTable
from shardsage.job.schema import MAX_SHARDS
from shardsage.store.hashing import salt
from shardsage.store.id_types import stored_type
from shardsage.store.snapshot import ENDS, FEATURE, KEPT, LabelSet, Manifest, NodeType, Relation, Snapshot
from shardsage.tables import columns
from shardsage.tables.columns import Form
from shardsage.tables.reading import Piece, Role, Survey, first_values, survey
from shardsage.tables.types import TEXTS, common_type

SHARD_BYTES = 128 << 20
MIN_SHARDS = 4
_BYTES_PER_NODE = 512  # a layer's output has to fit beside the shard
_BOOKKEEPING = 12  # bytes of a node's key and index
_ATTRIBUTE_BYTES = {"weight": 8, "split": 1, "time": 8}
_KIND_ROLES: dict[str | None, Role] = {None: "feature", "number": "number", "time": "time"}
_TASK_ROLES: dict[str | None, Role] = {"multilabel": "tags", "regression": "number", "classes": "class"}


@dataclass(frozen=True)
class NodePlan:
    name: str
    table: NodeTable | None
    id_type: pa.DataType
    salt: np.uint64
    mentioned: bool  # whether edges or questions bring nodes of this type
    features: dict[str, Form]
    label_type: pa.DataType | None

    def extends(self, stored: NodeType) -> bool:
        """A column that was null throughout may have shown its width tonight."""
        widths = {name: form.width for name, form in self.features.items()}
        return (str(self.id_type), widths) == (stored.id_type, stored.features)


@dataclass(frozen=True)
class EdgePlan:
    name: str
    table: EdgeTable
    src: NodePlan
    dst: NodePlan
    features: dict[str, Form]
    noun: ClassVar = "edge"

    @property
    def key(self) -> str:
        return f"edges.{self.name}"

    @property
    def ends(self) -> tuple[tuple[str, NodePlan], ...]:
        return (self.table.src, self.src), (self.table.dst, self.dst)

    @property
    def attributes(self) -> dict[str, str]:
        return _attributes(self.table)

    @property
    def relation(self) -> Relation:
        """As the manifest will describe it, before its entries are counted."""
        table, events = self.table, bool(self.table.timestamp or self.features)
        loses_direction = events and not table.directed and self.src.name == self.dst.name
        return Relation(
            name=self.name,
            src_type=self.src.name,
            dst_type=self.dst.name,
            directed=table.directed,
            messages=table.messages,
            min_weight=table.min_weight,
            entries=0,
            attributes=[*self.attributes, *["outgoing"] * loses_direction],
            events=events,
            **described(self.features),
        )


@dataclass(frozen=True)
class LabelPlan:
    name: str
    table: LabelTable
    ends: tuple[tuple[str, NodePlan], ...]  # each with its column
    features: dict[str, Form]
    label_type: pa.DataType
    kept: dict[str, pa.DataType]  # as in LabelTable.kept
    noun: ClassVar = "question"

    @property
    def key(self) -> str:
        return f"labels.{self.name}"

    @property
    def schema(self) -> pa.Schema:
        """Of a part's file. A question's `key` is the sum of its ends'."""
        types = dict.fromkeys(ENDS[: len(self.ends)], pa.int64()) | {"key": pa.uint64()}
        answers = {"label": self.label_type, "split": pa.uint8(), "time": pa.float64()}
        types |= {name: answers[name] for name in answer_columns(self.table)}
        types |= {FEATURE + name: form.stored_type for name, form in self.features.items()}
        for name, (_, nodes) in zip(self.table.ends, self.ends, strict=True):
            types[KEPT + name] = stored_type(nodes.id_type)
        return pa.schema(types | {KEPT + name: stored_type(kind) for name, kind in self.kept.items()})

    def stored(self, rows: list[int]) -> LabelSet:
        types, attributes = [nodes.name for _, nodes in self.ends], answer_columns(self.table)
        blank = [name for name in self.table.features if name not in self.features]
        return LabelSet(
            name=self.name,
            types=types,
            rows=rows,
            blank=blank,
            attributes=attributes,
            **described(self.features),
        )


def described(features: dict[str, Form]) -> dict[str, Any]:
    """A table's `features` and `forms` in the manifest."""
    return {
        "features": {name: form.width for name, form in features.items()},
        "forms": {name: form.holds for name, form in features.items() if form.holds != "numbers"},
    }


def answer_columns(table: NodeTable | LabelTable) -> list[Any]:
    named = {"label": table.label, "split": table.split, "time": table.timestamp}
    return [name for name, column in named.items() if column]


@dataclass(frozen=True)
class Plan:
    shards: int
    nodes: list[tuple[NodePlan, list[Piece]]]
    edges: list[tuple[EdgePlan, list[Piece]]]
    labels: list[tuple[LabelPlan, list[Piece]]]
    surveys: dict[str, Survey]  # by the table's key
    base: Snapshot | None  # holds all but the pieces

    @property
    def schemas(self) -> dict[str, str]:
        """For Manifest.schemas."""
        schemas = {key: pa.schema(found.types).serialize() for key, found in self.surveys.items()}
        return {key: base64.b64encode(schema).decode() for key, schema in schemas.items()}

    def rows(self, kind: str) -> int:
        return sum(found.rows for key, found in self.surveys.items() if key.startswith(kind))

    @property
    def sizes(self) -> tuple[int, int]:
        """Roughly, the bytes of the store, and of the largest exchange, which lies beside it for a while."""
        tables = [found.bytes for key, found in self.surveys.items() if not key.startswith("edges")]
        for plan, _ in self.edges:
            entry = 8 + sum(_ATTRIBUTE_BYTES[name] for name in plan.attributes)
            found = self.surveys[f"edges.{plan.name}"]
            tables.append((found.rows * entry + found.bytes * bool(plan.features)) * (2 - plan.table.directed))
        held = sum(checksum.bytes for checksum in self.base.manifest.files.values()) if self.base else 0
        return held + sum(tables) + self.rows("nodes") * (_BOOKKEEPING + 8 * len(self.edges)), max(tables)


def _attributes(table: EdgeTable) -> dict[str, str]:
    named = {"weight": table.weight, "split": table.split, "time": table.timestamp}
    return {name: column for name, column in named.items() if column}


def _roles(table: NodeTable | EdgeTable | LabelTable) -> dict[str, Role]:
    roles: dict[str | None, Role] = {table.split: "word", table.timestamp: "time"}
    roles = {name: _KIND_ROLES.get(table.kinds.get(name), "word") for name in table.features} | roles
    if isinstance(table, EdgeTable):
        ends, roles[table.weight] = [table.src, table.dst], "number"
    else:
        roles[table.label] = _TASK_ROLES.get(table.task, "label")
        ends = [table.id] if isinstance(table, NodeTable) else [column for column, _ in table.ends.values()]
    for name in table.keep if isinstance(table, LabelTable) else ():
        roles.setdefault(name, "word")
    named: dict[str, Role] = dict.fromkeys(ends, "id")
    return named | {name: role for name, role in roles.items() if name and name not in named}


def make_plan(
    job: Job, inputs: Inputs, earlier: Snapshot | None, *, extend: bool = True, to_learn: bool = True
) -> Plan:
    """If tonight only adds files, and they change no column's type, the plan reads those alone.

    Label tables that are not there `to_learn` from may lack their labels.
    """
    manifest = earlier.manifest if earlier else None
    if extend and earlier and manifest and (added := inputs.added_to(job, manifest)) is not None:
        known = {key: manifest.column_types(key) for key in manifest.schemas}
        surveys = _surveys(job, added, known, to_learn=False)
        # An edge that was dropped for want of a node may have one now.
        revives = any(manifest.dropped.values()) and any(found.rows for found in surveys.values())
        if not revives and all(surveys[key].types == types for key, types in known.items()):
            plan = _plan(job, surveys, manifest, earlier)
            alike = [nodes.extends(earlier.node_type(nodes.name)) for nodes, _ in plan.nodes]
            alike += [own.relation.features == earlier.relation(own.name).features for own, _ in plan.edges]
            held = {stored.name: stored.features for stored in manifest.labels}
            alike += [own.stored([]).features == held[own.name] for own, _ in plan.labels]
            if all(alike):
                return plan
    return _plan(job, _surveys(job, inputs.files, {}, to_learn=to_learn), manifest, None)


def _surveys(
    job: Job, files: dict[str, list[storage.File]], known: dict[str, dict[str, pa.DataType]], *, to_learn: bool
) -> dict[str, Survey]:
    """A file of questions that nobody can answer yet needs no column for their label or split."""
    surveys = {}
    for key, table in job.tables.items():
        look = partial(survey, key, table, files[key], _roles(table), known.get(key))
        answers = [*filter(None, (table.label, table.split))] if isinstance(table, LabelTable) else []
        surveys[key] = found = look(optional=answers)
        if to_learn and any(all(piece.constants.get(name) == "" for piece in found.pieces) for name in answers):
            look()  # which names the column that all files lack
    return surveys


def _plan(job: Job, surveys: dict[str, Survey], earlier: Manifest | None, base: Snapshot | None) -> Plan:
    nodes = {name: _node_plan(job, name, surveys, base) for name in job.node_types}
    size = sum(
        found.bytes + found.rows * _BYTES_PER_NODE * key.startswith("nodes") for key, found in surveys.items()
    )
    fitting = min(MAX_SHARDS, MIN_SHARDS * max(1, math.ceil(size / SHARD_BYTES / MIN_SHARDS)))
    return Plan(
        shards=job.graph.shards or (earlier.shards if earlier else fitting),
        nodes=[(plan, surveys[f"nodes.{name}"].pieces if plan.table else []) for name, plan in nodes.items()],
        edges=[
            (_edge_plan(job, name, nodes, surveys, base), surveys[f"edges.{name}"].pieces)
            for name in sorted(job.edges)
        ],
        labels=[
            (_label_plan(job, name, nodes, surveys, base), surveys[f"labels.{name}"].pieces)
            for name in sorted(job.labels)
        ],
        surveys=surveys,
        base=base,
    )


def _node_plan(job: Job, name: str, surveys: dict[str, Survey], base: Snapshot | None) -> NodePlan:
    table, key = job.nodes.get(name), f"nodes.{name}"
    uses = [(key, table.id, True)] if table else []  # (table, column, whether it brings nodes)
    for relation, edges in sorted(job.edges.items()):
        for column, end in zip((edges.src, edges.dst), job.end_types(relation), strict=True):
            if end == name:
                uses.append((f"edges.{relation}", column, not table or edges.unknown_nodes == "add"))
    for entry, labels in sorted(job.labels.items()):
        for (column, _), end in zip(labels.ends.values(), job.asked_types(entry), strict=True):
            if end == name:
                uses.append((f"labels.{entry}", column, not table or labels.unknown_nodes == "add"))
    if not base and not any(surveys[source].rows for source, *_ in (uses[:1] if table else uses)):
        raise JobError(f"There are no '{name}' nodes: the table that should list them has no rows.")
    mentioned = any(brings for source, _, brings in uses if source != key)
    plan = NodePlan(name, table, _id_type(uses, surveys), salt(name, job.graph.id_salt), mentioned, {}, None)
    if not table:
        return plan
    found = surveys[key]
    features = _forms(key, table, found, base.node_type(name).features if base else {})
    label = table.label and columns.label_type(found.types[table.label], f"{key}: column '{table.label}'")
    return replace(plan, features=features, label_type=label or None)


def _edge_plan(
    job: Job, name: str, nodes: dict[str, NodePlan], surveys: dict[str, Survey], base: Snapshot | None
) -> EdgePlan:
    table, key, (src, dst) = job.edges[name], f"edges.{name}", job.end_types(name)
    features = _forms(key, table, surveys[key], base.relation(name).features if base else {})
    return EdgePlan(name, table, nodes[src], nodes[dst], features)


def _label_plan(
    job: Job, name: str, nodes: dict[str, NodePlan], surveys: dict[str, Survey], base: Snapshot | None
) -> LabelPlan:
    """In a few new rows, a feature may well be null throughout."""
    table, key = job.labels[name], f"labels.{name}"
    found, types = surveys[key], job.asked_types(name)
    widths = next(own.features for own in base.manifest.labels if own.name == name) if base else {}
    filled = [column for column in table.features if found.types[column] != pa.null()]
    return LabelPlan(
        name,
        table,
        tuple((column, nodes[own]) for (column, _), own in zip(table.ends.values(), types, strict=True)),
        _forms(key, table.model_copy(update={"features": filled}), found, widths),
        columns.label_type(found.types[table.label], f"{key}: column '{table.label}'"),
        {
            own: pa.string() if found.types[name] in TEXTS else found.types[name]
            for own, name in table.kept.items()
        },
    )


def _forms(
    key: str, table: NodeTable | EdgeTable | LabelTable, found: Survey, widths: dict[str, int]
) -> dict[str, Form]:
    """`widths` are those of the store that is being extended."""
    forms = {}
    for column in table.features:
        form = columns.feature_form(found.types[column], table.kinds.get(column), f"{key}: column '{column}'")
        forms[column] = replace(form, width=form.width or _width(key, found, column, widths.get(column, 1)))
    return forms


def _id_type(uses: list[tuple[str, str, bool]], surveys: dict[str, Survey]) -> pa.DataType:
    """The node table's id type, widened for ids that only edges bring. Text takes the type of the others."""
    found = [(f"{key}: column '{name}'", surveys[key].types[name], brings) for key, name, brings in uses]
    typed = [use for use in found if use[1] not in (pa.null(), *TEXTS)]
    first, kind, _ = typed[0] if typed else ("", pa.string(), True)
    for where, other, brings in typed:
        if columns.id_family(other, where) != columns.id_family(kind, first):
            raise JobError(f"{where} holds {other}, but {first} holds {kind}. Give the ids one type.")
        kind = common_type(kind, other, where) if brings else kind
    spelling = pa.null()
    for where, text, brings in (use for use in found if use[1] in TEXTS):
        spelling = common_type(spelling, text, where)
        kind = common_type(kind, text, where) if brings else kind
    return kind


def _width(key: str, found: Survey, column: str, earlier: int) -> int:
    """A footer does not say how long a list is; the first one that is there does."""
    present = first_values(found.pieces, column)
    return columns.checked_width(len(present[0]), f"{key}: column '{column}'") if len(present) else earlier
