"""Tasks that send each question to the shard of its first node, and build each part's file of questions."""

import numpy as np
import pyarrow as pa

from shardsage.ingest.edges import batches_of, resolve
from shardsage.ingest.plan import LabelPlan
from shardsage.storage.records import Outcome
from shardsage.store import exchange, ids
from shardsage.store.files import as_numpy
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import ENDS, FEATURE, KEPT, Layout
from shardsage.tables.columns import Rows
from shardsage.tables.reading import Piece


def scatter(plan: LabelPlan, reader: Reader, prefix: str, piece: Piece) -> Outcome:
    """Its `count` is of the rows with an end that is no node."""
    table, schema, shards, files, unknown = plan.table, plan.schema, reader.layout.shards, {}, 0
    examples: list[str] = []
    for i, batch in enumerate(batches_of(plan, piece)):
        rows = Rows(batch, piece, tuple(column for column, _ in plan.ends))
        ends = np.stack([resolve(reader, rows, *end, examples) for end in plan.ends])
        columns = dict(zip(ENDS, map(pa.array, ends), strict=False))
        for name, (column, nodes) in zip(table.ends, plan.ends, strict=True):
            columns[KEPT + name] = rows.ids(column, nodes.id_type)
        columns |= {KEPT + name: batch[column] for name, column in table.kept.items()}
        columns |= {FEATURE + name: rows.features(name, form) for name, form in plan.features.items()}
        columns |= rows.answers(table, plan.label_type)
        known = (ends != ids.MISSING).all(axis=0)
        unknown += int((~known).sum())
        found = pa.record_batch(columns).filter(known)
        keys = sum(reader.gather(reader.keys, own[known]) for own in ends)
        found = found.append_column("key", pa.array(keys)).select(schema.names).cast(schema, safe=False)
        url = f"{prefix}-{i}"
        files[url] = exchange.scatter(url, found, ids.parts_of(ends[0, known]) % shards, shards)
    return Outcome(files=files, count=unknown, examples=examples)


def build_part(
    plan: LabelPlan, base: Layout | None, inbox: exchange.Inbox, reader: Reader, part: int
) -> Outcome:
    """Write a part's questions by node, time and other end. Its `count` is of them."""
    layout, table = reader.layout, reader.layout.labels(plan.name)
    batches = [*([_held(plan, base, reader, part)] if base else []), *inbox.batches(part % layout.shards)]
    rows = pa.Table.from_batches(batches, plan.schema)
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    order = np.lexsort([as_numpy(columns[name]) for name in ("other", "time", "node") if name in columns])
    checksum = table.write(part, {name: column.take(order) for name, column in columns.items()})
    return Outcome(files={table.url(part): checksum}, count=len(order))


def _held(plan: LabelPlan, base: Layout, reader: Reader, part: int) -> pa.RecordBatch:
    """Last night's questions under tonight's numbers."""
    held = base.labels(plan.name).read(part)
    for index, name in enumerate(ENDS[: len(plan.ends)]):
        numbers = reader.gather(Column(reader.layout.moved, "number"), as_numpy(held[name]))
        held = held.set_column(index, name, pa.array(numbers))
    return held
