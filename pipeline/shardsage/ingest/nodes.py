"""Tasks that send nodes to their shards and build each part's node file."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.ingest.edges import batches_of
from shardsage.ingest.plan import EdgePlan, LabelPlan, NodePlan
from shardsage.storage.records import FileChecksum, Outcome
from shardsage.store import exchange, ids
from shardsage.store.files import as_numpy, vectors
from shardsage.store.id_types import stored_type
from shardsage.store.reader import Reader
from shardsage.store.snapshot import FEATURE, Layout
from shardsage.tables.columns import Rows
from shardsage.tables.reading import Piece

Files = dict[str, FileChecksum]  # by URL


def scatter_listed(plan: NodePlan, shards: int, prefix: str, piece: Piece) -> Files:
    """Send a piece of a node table to its shards."""
    table, files = plan.table, Files()
    assert table
    for i, batch in enumerate(piece.batches()):
        rows = Rows(batch, piece, (table.id,))
        columns = _identity(plan, rows.ids(table.id, plan.id_type))
        columns |= {FEATURE + name: rows.features(name, form) for name, form in plan.features.items()}
        columns |= rows.answers(table, plan.label_type)
        if plan.mentioned:  # so that a later night can tell a duplicate from a node that only edges knew
            columns["listed"] = pa.repeat(True, len(batch))
        files |= _scatter(f"{prefix}-{i}", columns, shards)
    return files


def scatter_mentioned(
    plan: NodePlan, shards: int, source: EdgePlan | LabelPlan, prefix: str, piece: Piece
) -> Files:
    """Send the ids that a piece of an edge or label table mentions to their shards."""
    names, files = [column for column, end in source.ends if end.name == plan.name], Files()
    ends = tuple(column for column, _ in source.ends)
    for i, batch in enumerate(batches_of(source, piece, ends)):
        rows = Rows(batch, piece, ends)
        mentioned = [rows.ids(name, plan.id_type).cast(stored_type(plan.id_type)) for name in names]
        files |= _scatter(f"{prefix}-{i}", _identity(plan, pa.chunked_array(mentioned).unique()), shards)
    return files


def _identity(plan: NodePlan, values: pa.Array) -> dict[str, pa.Array]:
    return {"key": pa.array(ids.keys_of(values, plan.salt)), "id": values.cast(stored_type(plan.id_type))}


def _scatter(url: str, columns: dict[str, pa.Array], shards: int) -> Files:
    groups = ids.shards_of(as_numpy(columns["key"]), shards)
    return {url: exchange.scatter(url, pa.record_batch(columns), groups, shards)}


def build_part(
    plan: NodePlan,
    base: Layout | None,
    listed: exchange.Inbox,
    mentioned: Sequence[exchange.Inbox],
    reader: Reader,
    part: int,
) -> Outcome:
    """Write a part's nodes in key order, and its index. Counts the table's nodes, which win over mentions."""
    layout, held = reader.layout, base.nodes.read(part) if base else None
    batches = listed.batches(shard := part % layout.shards)
    mentions = [batch for inbox in mentioned for batch in inbox.batches(shard)]
    if held is not None and plan.table and plan.mentioned:
        batches.insert(0, held.filter(held["listed"]))
        mentions.insert(0, held.filter(pc.invert(held["listed"])))
    elif held is not None:
        (batches if plan.table else mentions).insert(0, held)
    listed_rows, schema = sum(map(len, batches)), (batches or mentions)[0].schema
    nodes = pa.concat_batches([*batches, *(_padded(batch, schema) for batch in mentions)])
    order = np.argsort(as_numpy(nodes["key"]), kind="stable")
    keys = as_numpy(nodes["key"])[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    earlier, later = (nodes["id"].take(order[rows]) for rows in (repeats - 1, repeats))
    _check_repeats(plan, earlier, later, order[repeats] < listed_rows)
    nodes = nodes.take(np.delete(order, repeats))
    keys = as_numpy(nodes["key"])
    written = {
        layout.nodes: dict(zip(nodes.schema.names, nodes.columns, strict=True)),
        layout.index: {"start": pa.array(ids.build_index(keys, layout.shards))},
    }
    if held is not None:
        written[layout.moved] = {
            "number": pa.array(ids.numbers(part, np.searchsorted(keys, as_numpy(held["key"]))))
        }
    files = {table.url(part): table.write(part, columns) for table, columns in written.items()}
    return Outcome(files=files, count=listed_rows)


def _padded(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Nodes that only edges know have no label, split or time, and their features are missing."""
    columns = batch.columns
    for field in list(schema)[len(columns) :]:
        if pa.types.is_fixed_size_list(field.type):
            dtype = f"f{field.type.value_type.byte_width}"
            columns.append(vectors(np.full((len(batch), field.type.list_size), np.nan, dtype)))
        else:
            value = {"split": 0, "time": np.nan, "listed": False}.get(field.name)
            columns.append(pa.repeat(pa.scalar(value, field.type), len(batch)))
    return pa.record_batch(columns, schema=schema)


def _check_repeats(plan: NodePlan, earlier: pa.Array, later: pa.Array, listed: np.ndarray) -> None:
    if not earlier.equals(later):
        first, second = next(
            (a, b) for a, b in zip(earlier.to_pylist(), later.to_pylist(), strict=True) if a != b
        )
        raise JobError(
            f"The {plan.name} ids {first!r} and {second!r} happen to have the same 64-bit hash. "
            "Set graph.id_salt to another number."
        )
    if listed.any():
        assert plan.table
        examples = ", ".join(map(repr, later.filter(listed).unique()[:3].to_pylist()))
        raise JobError(
            f"nodes.{plan.name}: column '{plan.table.id}' of {plan.table.path} has duplicate ids, such as "
            f"{examples}. List each node once."
        )
