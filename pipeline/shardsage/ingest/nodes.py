"""Tasks that send nodes to their shards and build each part's node file."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardsage.cluster.reader import Reader
from shardsage.errors import JobError
from shardsage.graph import exchange, ids
from shardsage.graph.files import as_numpy, vectors
from shardsage.graph.snapshot import FEATURE
from shardsage.ingest.columns import Rows, unbounded
from shardsage.ingest.plan import EdgePlan, NodePlan, node_columns
from shardsage.ingest.tables import Piece
from shardsage.records import Receipt


def scatter_listed(plan: NodePlan, shards: int, work: tuple[str, Piece]) -> list[str]:
    """Send a piece of a node table to its shards."""
    prefix, piece = work
    table = plan.table
    assert table
    urls = []
    for i, batch in enumerate(piece.batches(node_columns(table))):
        rows = Rows(batch, piece.url, (table.id,))
        columns = _identity(plan, rows.ids(table.id))
        columns |= {FEATURE + name: rows.features(name, *form) for name, form in plan.features.items()}
        if table.label:
            columns["label"] = rows.labels(table.label, plan.label_type)
        if table.split:
            columns["split"] = pa.array(rows.splits(table.split))
        if table.timestamp:
            columns["time"] = pa.array(rows.times(table.timestamp))
        urls.append(_scatter(f"{prefix}-{i}", columns, shards))
    return urls


def scatter_mentioned(plan: NodePlan, shards: int, work: tuple[str, EdgePlan, Piece]) -> list[str]:
    """Send the ids that a piece of an edge table mentions to their shards."""
    prefix, edges, piece = work
    names = [column for column, end in edges.ends if end.name == plan.name]
    urls = []
    for i, batch in enumerate(piece.batches([edges.table.src, edges.table.dst])):
        rows = Rows(batch, piece.url, (edges.table.src, edges.table.dst))
        mentioned = pa.chunked_array([rows.ids(name).cast(unbounded(plan.id_type)) for name in names])
        urls.append(_scatter(f"{prefix}-{i}", _identity(plan, mentioned.unique()), shards))
    return urls


def _identity(plan: NodePlan, values: pa.Array) -> dict[str, pa.Array]:
    return {"key": pa.array(ids.keys_of(values, plan.salt)), "id": values.cast(unbounded(plan.id_type))}


def _scatter(url: str, columns: dict[str, pa.Array], shards: int) -> str:
    groups = ids.shards_of(as_numpy(columns["key"]), shards)
    return exchange.scatter(url, pa.record_batch(columns), groups, shards)


def build_part(
    plan: NodePlan, listed: Sequence[str], mentioned: Sequence[str], reader: Reader, part: int
) -> tuple[Receipt, Receipt]:
    """Write a part's nodes in key order, and its index. A node in the table wins over a mention."""
    layout = reader.layout
    batches = list(exchange.collect(listed, part % layout.shards))
    listed_rows = sum(map(len, batches))
    for batch in exchange.collect(mentioned, part % layout.shards):
        batches.append(_padded(batch, batches[0].schema) if listed else batch)
    nodes = pa.concat_batches(batches)
    order = np.argsort(as_numpy(nodes["key"]), kind="stable")
    keys = as_numpy(nodes["key"])[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    _check_repeats(
        plan,
        nodes["id"].take(order[repeats - 1]),
        nodes["id"].take(order[repeats]),
        order[repeats] < listed_rows,
    )
    nodes = nodes.take(np.delete(order, repeats))
    index = ids.build_index(as_numpy(nodes["key"]))
    return (
        layout.nodes.write(part, dict(zip(nodes.schema.names, nodes.columns, strict=True))),
        layout.index.write(part, {"slot": pa.array(index)}),
    )


def _padded(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Nodes that only edges know have no label, split or time, and NaN for features."""
    columns = batch.columns
    for field in list(schema)[len(columns) :]:
        if field.name.startswith(FEATURE):
            dtype = np.float32 if field.type.value_type == pa.float32() else np.float64
            columns.append(vectors(np.full((len(batch), field.type.list_size), np.nan, dtype)))
        else:
            columns.append(
                pa.repeat(pa.scalar({"split": 0, "time": np.nan}.get(field.name), field.type), len(batch))
            )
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
