"""Inference as a sequence of passes over all parts, so that each node is computed once per layer."""

from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from shardsage.cluster.reader import Reader
from shardsage.derive.features import model_inputs
from shardsage.derive.store import Store
from shardsage.derive.views import message_edges
from shardsage.embed.manifest import PartWriter
from shardsage.graph.files import Table
from shardsage.graph.shard import Adjacency, Column
from shardsage.job.schema import Precision
from shardsage.model.card import ModelCard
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
    own: Column
    messages: Column
    scratch: Table | None = None  # the earlier pass's table, of no use after this one

    @property
    def columns(self) -> list[str]:
        """What the pass stores for the next."""
        return ["state"] * (self.depth > 0) + ["message"] * self.card.architecture.pooled


def last_pass(store: Store, model: str, card: ModelCard, neighbors: str, wanted: Precision, key: str) -> Pass:
    """Run every pass but the last, and return that. A pass's table is deleted once the next has read it."""
    edges = message_edges(store, weighted=card.architecture.weighted)
    inputs = model_inputs(store, card.transforms, edges)
    hops = inference_hops(store, card, edges, neighbors)
    (precision,) = store.cluster.map("checking the hardware", _precision, [wanted])
    work = Pass(model, card, precision, 0, None, inputs, inputs)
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
    from shardsage.model.network import choose_precision

    return choose_precision(wanted)


def _hidden_part(work: Pass, reader: Reader, part: int) -> dict[str, pa.Array]:
    from shardsage.embed.layers import hidden_part

    return hidden_part(work, reader, part)


def published_part(work: Pass, writer: PartWriter, reader: Reader, part: int) -> Receipt:
    from shardsage.embed.layers import published_part

    return published_part(work, writer, reader, part)
