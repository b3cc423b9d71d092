"""Two ways to the same vectors: passes over all parts, one per layer, or batches around a few nodes."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import RunError
from shardsage.features.transforms import model_inputs
from shardsage.job import Job
from shardsage.job.schema import Precision
from shardsage.nn.card import Model
from shardsage.nn.hops import inference_hops
from shardsage.sampling.batch import ROW_COST, Sampler, StoredFeatures
from shardsage.sampling.block import Hop, Schema
from shardsage.sampling.views import GraphView, Withheld, WithheldPairs
from shardsage.store.cache import Store
from shardsage.store.files import Table
from shardsage.store.most_read import copy_most_read
from shardsage.store.native import ARRAY_TYPES, CACHE_LINE, CACHED_VALUES, Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column, ScaledColumn

TRIAL_NODES = 256
_LARGE_BYTES = 10**10


class TooWideError(RunError):
    """One node's neighbourhood does not fit a batch, so it takes passes."""


@dataclass(frozen=True)
class Engine:
    model: Model
    precision: str
    gpu: bool
    sharing: int  # the most processes on one GPU
    coarse: bool  # whether rows that have passed a ReLU are stored in 8 bits

    @property
    def dtype(self) -> type:
        return ARRAY_TYPES[self.precision]


@dataclass(frozen=True)
class Pass:
    """Pass k computes layer k. Pass 0 has no hop, and only prepares what layer 1 reads."""

    engine: Engine
    depth: int
    hop: Hop | None
    states: Column  # the layer's input
    messages: Column  # what owners reduce for it
    encoded: Column  # the first layer's input
    scratch: tuple[Table, ...] = ()  # earlier passes' tables that are of no use after this one
    schema: Schema | None = None  # for pass 0 of a typed model

    @cached_property
    def loaded(self) -> dict[Column, Any]:
        """What the tasks in one process have put on their GPU. It goes with the pass."""
        return {}

    @property
    def columns(self) -> list[str]:
        """What the pass stores for the next."""
        architecture = self.engine.model.card.architecture
        wanted = {
            "state": self.depth or architecture.encodes,
            "message": architecture.reducer and architecture.traits.has_message,
        }
        return [name for name, stored in wanted.items() if stored]

    def is_coarse(self, name: str) -> bool:
        return self.engine.coarse and bool(self.depth or name == "message")

    def stored(self, table: Table, name: str, otherwise: Column) -> Column:
        if name not in self.columns:
            return otherwise
        return (ScaledColumn if self.is_coarse(name) else Column)(table, name)


@dataclass(frozen=True)
class Batches:
    engine: Engine
    sampler: Sampler


Work = Pass | Batches


class Inference:
    """A model on one view of the graph."""

    def __init__(
        self, job: Job, store: Store, model: Model, withheld: Withheld | WithheldPairs | None = None
    ) -> None:
        model = model.on(job)
        self.job, self.store, self.model = job, store, model
        self.view = GraphView(model.card.architecture.weighted, withheld=withheld)
        self.edges = self.view.neighbors(store)
        self.inputs = model_inputs(store, model.card.transforms, self.edges)
        self.hops = inference_hops(store, model.card, self.view, job.embed.neighbors)

    @cached_property
    def engine(self) -> Engine:
        """bf16 only if every host has it. A task for each CPU has them all load torch side by side."""
        executor = self.store.executor
        hosts = [host.id for host in executor.hosts for _ in range(host.cpus)]
        probe = partial(_precision, self.job.train.precision, executor.uses_gpus)
        found = executor.map("checking the hardware", probe, hosts, hosts, gpu=executor.uses_gpus)
        precision = "fp32" if "fp32" in found else "bf16"
        return Engine(self.model, precision, executor.uses_gpus, executor.processes_per_gpu, self._coarse_pays)

    @property
    def _coarse_pays(self) -> bool:
        """A mean of rows that no cache holds waits for memory, so its time follows their bytes."""
        architecture = self.model.card.architecture
        return (
            self.job.train.precision != "fp32"
            and architecture.reducer == "mean"
            and architecture.dim >= 2 * CACHE_LINE  # as a row's scale takes a line of its own
            and not self.store.executor.uses_gpus
            and self.store.snapshot.node_count * architecture.dim > CACHED_VALUES
        )

    @property
    def batches(self) -> Batches:
        features = StoredFeatures(self.inputs, self.engine.dtype)
        return Batches(self.engine, Sampler(self.hops, features, self.model.card.architecture.linear))

    def batches_pay(self, trial: Array, count: int) -> bool:
        """Whether batches for `count` nodes like those of `trial` cost less than the passes before the last."""
        work, snapshot = self.batches, self.store.snapshot
        cost = work.sampler.cost(self.store.reader(), trial, self.model.card.batch_limits)
        if cost is None:
            return count < snapshot.node_count // 1000
        entries = sum(relation.entries for relation in snapshot.manifest.relations if relation.messages)
        passes = [min(entries, min(hop.edges.limit, hop.widest) * snapshot.node_count) for hop in self.hops[1:]]
        passes += [0] * bool(self._first_pass.columns)
        return cost * count <= len(trial) * sum(edges + ROW_COST * snapshot.node_count for edges in passes)

    @property
    def _first_pass(self) -> Pass:
        return Pass(self.engine, 0, None, self.inputs, self.inputs, self.inputs, schema=self.hops[0].schema)

    def last_pass(self, published_bytes: int) -> Pass:
        """Run every pass but the last, and return that. A pass's table is deleted once the next has read it."""
        store, card, work = self.store, self.model.card, self._first_pass
        key = (work, self.hops, card.architecture.backend.identity)
        tables = [store.table(f"layer-{depth}", key) for depth in range(len(self.hops))]
        resume_at = max((depth for depth, table in enumerate(tables) if store.is_whole(table)), default=0)
        is_coarse = work.engine.coarse and not card.architecture.encodes
        value_bytes = 1 if is_coarse else np.dtype(work.engine.dtype).itemsize
        layer_bytes = store.snapshot.node_count * card.architecture.dim * value_bytes
        layer_bytes *= len(replace(work, depth=len(tables) - 1).columns)
        needed = layer_bytes + max(published_bytes, layer_bytes * (len(tables) > 2))
        needed += layer_bytes * bool(card.architecture.id_rows and len(tables) > 1)
        storage.check_room(tables[-1].folder, needed, "Embedding")
        kept = tuple(tables[:1] if card.architecture.id_rows else ())  # the last pass adds the encoded rows
        for depth, (hop, table) in enumerate(zip(reversed(self.hops), tables, strict=True)):
            if work.columns and (depth >= resume_at or table in kept):
                self._fill(table, work)
            messages = work.stored(table, "message", states := work.stored(table, "state", work.states))
            scratch = () if table in kept else (table,)
            work = Pass(
                work.engine, depth + 1, hop, states, messages, work.encoded if depth else states, scratch
            )
        work = replace(work, scratch=work.scratch + kept)
        if layer_bytes > _LARGE_BYTES and work.states != self.inputs:
            store.discard_if_alone(self.inputs.table)  # room for the output matters more than a cache
        self._copy_for(work)
        return work

    def _copy_for(self, work: Pass) -> None:
        if work.hop:
            reduced = work.hop.draw if self.model.card.architecture.reducer else None
            copy_most_read(self.store, [work.messages.table], reduced)

    def _fill(self, table: Table, work: Pass) -> None:
        self._copy_for(work)
        self.store.fill(f"layer {work.depth}", table, partial(_hidden_part, work), gpu=work.engine.gpu)
        self.finish(work)

    def finish(self, work: Work) -> None:
        for table in work.scratch if isinstance(work, Pass) else ():
            self.store.discard(table)


# The tasks import torch where they run, which spares the driver.


def _precision(wanted: Precision, gpu: bool, _: str) -> str:
    from shardsage.infer import layers

    return layers.precision_here(wanted, gpu)


def _hidden_part(work: Pass, reader: Reader, part: int) -> dict[str, pa.Array]:
    from shardsage.infer import layers

    return layers.hidden_part(work, reader, part)
