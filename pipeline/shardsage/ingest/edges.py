"""Tasks that turn ids into node numbers, send edges to their targets, and build adjacency lists."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from shardsage.cluster.reader import Reader
from shardsage.errors import JobError
from shardsage.graph import exchange, ids
from shardsage.graph.native import Array
from shardsage.graph.pairs import Packing
from shardsage.ingest.columns import Rows
from shardsage.ingest.plan import EdgePlan, edge_columns
from shardsage.ingest.tables import Piece
from shardsage.job import EdgeTable
from shardsage.records import Receipt

_EXAMPLES = 5


@dataclass
class Scattered:
    urls: list[str] = field(default_factory=list)
    unknown: int = 0  # edges with an end that is no node
    examples: list[str] = field(default_factory=list)


def attribute_columns(table: EdgeTable) -> dict[str, str]:
    named = {"weight": table.weight, "split": table.split, "time": table.timestamp}
    return {name: column for name, column in named.items() if column}


def scatter(plan: EdgePlan, reader: Reader, packing: Packing, work: tuple[str, Piece]) -> Scattered:
    prefix, piece = work
    table, result = plan.table, Scattered()
    for i, batch in enumerate(piece.batches(edge_columns(table))):
        rows = Rows(batch, piece.url, (table.src, table.dst))
        src, dst = (_resolve(reader, rows, plan, end, result) for end in (0, 1))
        read = {"weight": rows.weights, "split": rows.splits, "time": rows.times}
        attributes = {name: read[name](column) for name, column in attribute_columns(table).items()}
        known = (src != ids.MISSING) & (dst != ids.MISSING)
        result.unknown += len(known) - int(np.count_nonzero(known))
        if not (keep := known & (src != dst)).all():  # every layer sees the node itself, so loops add nothing
            src, dst, attributes = src[keep], dst[keep], {name: a[keep] for name, a in attributes.items()}
        directions = [(dst, src)] if table.directed else [(dst, src), (src, dst)]
        for j, (targets, neighbors) in enumerate(directions):
            url, parts = f"{prefix}-{i}-{j}", len(reader.layout.parts)
            result.urls.append(exchange.scatter_edges(url, packing, targets, neighbors, attributes, parts))
    return result


def _resolve(reader: Reader, rows: Rows, plan: EdgePlan, end: int, result: Scattered) -> Array:
    column, nodes = plan.ends[end]
    values = rows.ids(column)
    numbers = reader.look_up(nodes.name, ids.keys_of(values, nodes.salt))
    if len(result.examples) < _EXAMPLES and (missing := numbers == ids.MISSING).any():
        result.examples += [
            f"{column} = {v!r}" for v in values.filter(missing).unique()[:_EXAMPLES].to_pylist()
        ]
    return numbers


def count_unknown(plan: EdgePlan, results: Sequence[Scattered]) -> int:
    """Edges to unknown nodes, which are an error unless the job says to drop them."""
    count = sum(result.unknown for result in results)
    if count and plan.table.unknown_nodes != "drop":
        examples = list(dict.fromkeys(e for result in results for e in result.examples))[:_EXAMPLES]
        raise JobError(
            f"edges.{plan.name}: {count:,} {'edge' if count == 1 else 'edges'} in {plan.table.path} "
            f"{'leads' if count == 1 else 'lead'} to unknown nodes, which are in no node table: "
            f"{', '.join(examples)}. Set edges.{plan.name}.unknown_nodes to drop or add, or mend the tables."
        )
    return count


def build_part(
    plan: EdgePlan, packing: Packing, urls: Sequence[str], reader: Reader, part: int
) -> tuple[Receipt, int]:
    """Write a part's lists, and return the number of entries in them too."""
    rows = len(reader.layout.nodes.read(part))
    columns = exchange.collect_edges(urls, packing, part, rows, list(attribute_columns(plan.table)))
    return reader.layout.edges(plan.name).write(part, columns), len(columns["neighbors"].values)
