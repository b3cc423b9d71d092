"""Tasks that turn ids into node numbers, send edges to their targets, and build adjacency lists."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.ingest.plan import EdgePlan, LabelPlan, NodePlan
from shardsage.storage.records import Outcome
from shardsage.store import exchange, ids
from shardsage.store.files import as_numpy
from shardsage.store.native import Array
from shardsage.store.pairs import Packing
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.shuffle import EdgeShuffle
from shardsage.store.snapshot import EDGE_COLUMNS, FEATURE, Layout
from shardsage.tables.columns import Rows
from shardsage.tables.reading import Piece

_EXAMPLES = 5


def shuffle_for(plan: EdgePlan, layout: Layout, packing: Packing) -> EdgeShuffle:
    parts = [part for name in plan.relation.stored_at for part in layout.parts_of(name)]
    columns: list[tuple[str, pa.DataType]] = [
        (name, pa.from_numpy_dtype(EDGE_COLUMNS[name])) for name in plan.relation.attributes
    ]
    columns += [(FEATURE + name, form.stored_type) for name, form in plan.features.items()]
    return EdgeShuffle(packing, parts, pa.schema(columns), plan.relation.events, plan.relation.recurring)


def scatter(plan: EdgePlan, reader: Reader, shuffle: EdgeShuffle, prefix: str, piece: Piece) -> Outcome:
    """Its `count` is of the edges with an end that is no node."""
    table, files, unknown = plan.table, {}, 0
    examples: list[str] = []
    for i, batch in enumerate(batches_of(plan, piece)):
        rows = Rows(batch, piece, (table.src, table.dst))
        src, dst = (resolve(reader, rows, *end, examples) for end in plan.ends)
        read = {"weight": rows.weights, "split": rows.splits, "time": rows.times}
        columns = {
            name: pa.array(read[name](column), shuffle.columns.field(name).type)
            for name, column in plan.attributes.items()
        }
        columns |= {FEATURE + name: rows.features(name, form) for name, form in plan.features.items()}
        known = (src != ids.MISSING) & (dst != ids.MISSING)
        unknown += len(known) - int(np.count_nonzero(known))
        if not (keep := known & (src != dst)).all():  # every layer sees the node itself, so loops add nothing
            src, dst, columns = src[keep], dst[keep], {name: c.filter(keep) for name, c in columns.items()}
        directions = [(dst, src)] if table.directed else [(dst, src), (src, dst)]
        for outgoing, (targets, neighbors) in enumerate(directions):
            if "outgoing" in shuffle.columns.names:
                columns["outgoing"] = pa.array(np.full(len(targets), outgoing, np.uint8))
            url, ordered = f"{prefix}-{i}-{outgoing}", {name: columns[name] for name in shuffle.columns.names}
            files[url] = shuffle.scatter(url, targets, neighbors, ordered)
    return Outcome(files=files, count=unknown, examples=examples)


def batches_of(
    plan: EdgePlan | LabelPlan, piece: Piece, columns: Sequence[str] = ()
) -> Iterator[pa.RecordBatch]:
    """Where rows with unknown nodes are dropped, so are those with an empty foreign key."""
    for batch in piece.batches(columns):
        for name, _ in plan.ends if plan.table.unknown_nodes == "drop" else ():
            if count := batch[name].null_count:
                piece.notes[f"skipped {{count}} rows without an id in '{name}'"] += count
                batch = batch.filter(batch[name].is_valid())
        if len(batch):
            yield batch


def resolve(reader: Reader, rows: Rows, column: str, nodes: NodePlan, examples: list[str]) -> Array:
    """The numbers of a column's ids, or MISSING. Some of those are added to `examples`."""
    values = rows.ids(column, nodes.id_type)
    numbers = reader.look_up(nodes.name, ids.keys_of(values, nodes.salt))
    if len(examples) < _EXAMPLES and (missing := numbers == ids.MISSING).any():
        examples += [f"{column} = {v!r}" for v in values.filter(missing).unique()[:_EXAMPLES].to_pylist()]
    return numbers


def check_unknown(plan: EdgePlan | LabelPlan, tally: Outcome) -> None:
    """Rows with unknown nodes are an error unless the job says to drop them."""
    count, examples = tally.count, tally.examples[:_EXAMPLES]
    if count and plan.table.unknown_nodes != "drop":
        rows = f"{count:,} {plan.noun}{'s' * (count > 1)} in {plan.table.path} lead{'s' * (count == 1)}"
        raise JobError(
            f"{plan.key}: {rows} to unknown nodes, which are in no node table: "
            f"{', '.join(examples)}. Set {plan.key}.unknown_nodes to drop or add, or mend the tables."
        )


def build_part(
    relation: str, base: Layout | None, shuffle: EdgeShuffle, inbox: exchange.Inbox, reader: Reader, part: int
) -> Outcome:
    """Write a part's lists. Its `count` is of their entries."""
    layout, table = reader.layout, reader.layout.edges(relation)
    held = _held_edges(base, relation, shuffle.packing, reader, part) if base else None
    columns = shuffle.collect(inbox, part, len(layout.nodes.read(part)), held)
    return Outcome(files={table.url(part): table.write(part, columns)}, count=len(columns["neighbors"].values))


def _held_edges(base: Layout, relation: str, packing: Packing, reader: Reader, part: int) -> pa.RecordBatch:
    """Last night's edges under tonight's numbers. Both follow key order, so sorted pairs stay sorted."""
    stored, moved = base.edges(relation).read(part), reader.layout.moved
    targets = np.repeat(as_numpy(moved.read(part)["number"]), np.diff(as_numpy(stored["neighbors"].offsets)))
    neighbors = reader.gather(Column(moved, "number"), as_numpy(stored["neighbors"]))
    others = {name: stored[name].values for name in stored.schema.names[1:]}
    return pa.record_batch({"pair": packing.pack(targets, neighbors), **others})
