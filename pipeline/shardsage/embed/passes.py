"""Inference as a sequence of passes over all parts, so that each node is computed once per layer."""

from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from shardsage.cluster.reader import Reader
from shardsage.derive.features import model_inputs
from shardsage.derive.store import Store, name_of
from shardsage.embed.manifest import PartWriter, part_path
from shardsage.graph.files import Table
from shardsage.graph.shard import Adjacency, Column
from shardsage.job import Job
from shardsage.job.schema import Precision
from shardsage.model.card import Model, ModelCard
from shardsage.records import Receipt
from shardsage.sampling.hops import inference_hops


@dataclass(frozen=True)
class Pass:
    """Pass k computes layer k. Pass 0 has no edges, and only prepares what layer 1 reads."""

    model: str  # its folder
    card: ModelCard
    precision: str
    depth: int
    edges: Adjacency | None
    inputs: Column
    own: Column
    messages: Column
    scratch: Table | None = None  # the earlier pass's table, of no use after this one

    @property
    def columns(self) -> list[str]:
        """What the pass stores for the next."""
        architecture = self.card.architecture
        wanted = {
            "state": self.depth or architecture.id_rows,
            "message": architecture.pooled,
            "shortcut": self.depth and architecture.smoothed_ids,
        }
        return [name for name, stored in wanted.items() if stored]


def write_parts(
    job: Job, store: Store, model: Model, edges: Adjacency, folder: str, receipts: str
) -> tuple[dict[str, Receipt], int]:
    """Embed every node into Parquet files below `folder`, but for parts that have a receipt in `receipts`.

    Returns each file's receipt, and the number of rows computed now.
    """
    layout, labels, node_types = store.layout, model.card.labels, store.snapshot.manifest.node_types
    names = model.card.transforms.names_in(store.snapshot)
    labelled = [layout.parts_of(name) for name in names if labels and names[name] == labels.node_type]
    id_types = {node_type.name: node_type.id_type for node_type in node_types}
    writer = PartWriter(folder, layout, id_types, job.embed.dtype, labelled[0] if labelled else range(0))
    rows = [count for node_type in node_types for count in node_type.rows]
    paths = {part: part_path(layout, part) for part in layout.parts if rows[part]}
    urls = {part: f"{folder}/{path}" for part, path in paths.items()}
    work = _last_pass(job, store, model, edges)
    written, fresh = store.resume("embedding", receipts, partial(_published_part, work, writer), urls)
    if work.scratch:
        store.discard(work.scratch)
    files = dict(zip(paths.values(), written, strict=True))
    return files, sum(rows[part] for part in fresh)


def _last_pass(job: Job, store: Store, model: Model, edges: Adjacency) -> Pass:
    """Run every pass but the last, and return that. A pass's table is deleted once the next has read it."""
    card, neighbors = model.card, job.embed.neighbors
    key = (card.id, card.weights_checksum, neighbors, name_of(edges.table))
    inputs = model_inputs(store, card.transforms, edges)
    hops = inference_hops(store, card, edges, neighbors)
    # A task for each CPU, so that they load torch side by side, and bf16 is used only if all have it.
    found = store.cluster.map("checking the hardware", _precision, [job.train.precision] * store.cluster.cpus)
    precision = "fp32" if "fp32" in found else "bf16"
    work = Pass(model.folder, card, precision, 0, None, inputs, inputs, inputs)
    tables = [
        Table(store.folder(f"layer-{depth}", (key, precision)), store.layout.parts)
        for depth in range(len(hops))
    ]
    resume_at = max((depth for depth, table in enumerate(tables) if store.is_whole(table)), default=0)
    for depth, (hop, table) in enumerate(zip(reversed(hops), tables, strict=True)):
        if work.columns and depth >= resume_at:
            store.derive(f"layer-{depth}", (key, precision), partial(_hidden_part, work))
            if work.scratch:
                store.discard(work.scratch)
        own = Column(table, "state") if "state" in work.columns else work.own
        messages = Column(table, "message") if "message" in work.columns else own
        work = replace(work, depth=depth + 1, edges=hop.edges, own=own, messages=messages, scratch=table)
    return work


# The tasks import torch where they run, which spares the driver.


def _precision(wanted: Precision) -> str:
    from shardsage.model.tensors import choose_device, choose_precision

    return choose_precision(wanted, choose_device(False))


def _hidden_part(work: Pass, reader: Reader, part: int) -> dict[str, pa.Array]:
    from shardsage.embed.layers import hidden_part

    return hidden_part(work, reader, part)


def _published_part(work: Pass, writer: PartWriter, reader: Reader, part: int) -> Receipt:
    from shardsage.embed.layers import published_part

    return published_part(work, writer, reader, part)
