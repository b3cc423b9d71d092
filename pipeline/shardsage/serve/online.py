"""Embedding a node that is in no store yet, in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError, RunError, suggest
from shardsage.features.encoders import Scaling
from shardsage.infer import layers
from shardsage.infer.only import find_nodes
from shardsage.infer.passes import Inference
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.nn.hops import walks_of
from shardsage.publish.manifest import RunManifest
from shardsage.publish.models import check_reads, model_at, model_of
from shardsage.runtime.executor import Executor
from shardsage.sampling.neighborhoods import most_visited
from shardsage.sampling.thinning import thin
from shardsage.storage.workdir import Workdir
from shardsage.store import draws, ids
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, interleave, relative_weights, running_sums
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import FEATURE, Snapshot
from shardsage.tables.columns import Rows, feature_form
from shardsage.tables.reading import Piece

Id = int | str | bytes


class Embedder:
    """A model with the graph that the workdir holds. `shardsage.load` makes one."""

    def __init__(self, job: Job, store: Store, model: Model) -> None:
        self._snapshot, self._card = store.snapshot, model.card
        self._names = model.card.transforms.names_in(store.snapshot)
        self._inference, self._reader = Inference(job, store, model), store.reader()
        self._edges = self._inference.edges
        # Once mapped, the files stay readable when tonight's ingest deletes them.
        nobody = np.empty(0, np.int64)
        for edges in (self._edges, *(hop.edges for hop in self._inference.hops)):
            self._reader.sample(edges, nobody)
        self._reader.gather(self._inference.inputs, nobody)
        self._reader.look_up(store.layout.types[0], nobody.view(np.uint64))

    @staticmethod
    def open(job: Job, model_url: str | None) -> "Embedder":
        """Without `model_url`, as the run that LATEST names was embedded, so that its index can be searched."""
        workdir = Workdir(job.workdir)
        if run := None if model_url else RunManifest.latest(workdir):
            job = job.model_copy(update={"embed": job.embed.model_copy(update={"neighbors": run.neighbors})})
        model = model_of(workdir, run) if run else model_at(workdir, model_url)
        while snapshot := Snapshot.current(workdir):
            _check_reads(model, snapshot, is_outdated=bool(run and run.model != workdir.models.current()))
            try:
                store = Store(workdir, snapshot, Executor(workdir), trusting=True)
                store.verify()
                return Embedder(job, store, model)
            except (RunError, FileNotFoundError):
                if Snapshot.current(workdir) == snapshot:  # or else an ingest has just replaced it
                    raise
        raise JobError(f"{workdir.url} has no graph store. Run `shardsage ingest` first.")

    @property
    def model(self) -> str:
        """The model's id, as in a run's manifest."""
        return self._card.id

    def embed(
        self,
        features: Mapping[str, Any] | None = None,
        neighbors: Sequence[Id] | Mapping[str, Sequence[Id]] = (),
        *,
        weights: Sequence[float] | None = None,
        node_type: str | None = None,
        node_id: Id | None = None,
    ) -> Array:
        """The float32 vector that a full run would give a new node with edges *from* these neighbours.

        `features` maps the type's feature columns to values; None is a missing value. With several node types,
        `neighbors` maps types to ids. `weights` go with the neighbours in their order. `node_id` decides which
        neighbours are sampled.
        """
        node_type = self._type(node_type)
        lists = self._lists(
            neighbors if isinstance(neighbors, Mapping) else {self._other(node_type): neighbors}, weights
        )
        new = self._snapshot.layout.parts_of(node_type).start << ids.ROW_BITS | ids.ROW_MASK
        key = ids.keys_of(pa.array(["" if node_id is None else node_id]), self._snapshot.salt_of(node_type))
        row = self._card.transforms.encode(
            self._names[node_type], self._row(node_type, features or {}), lists.counts
        )
        transforms = self._card.transforms
        row = (
            row.unpacked(transforms.spans_of(self._names[node_type]), transforms.width)
            .astype(np.float16)
            .view(np.uint16)
        )
        stored = self._reader
        reader = _WithNewcomer(stored.layout, stored.owners, stored.remote, stored.wave, stored, new)
        reader.rows.update({reader.keys: key, self._inference.inputs: row})
        reader.lists[self._edges] = lists
        for hop in self._inference.hops:
            reader.lists[hop.edges] = self._seen(reader, hop.edges, key, new)
        work = self._inference.batches
        work = replace(work, sampler=replace(work.sampler, features=_Inputs(self._inference.inputs)))
        work = replace(work, engine=replace(work.engine, precision="fp32"))
        ((_, embeddings, _),) = layers.embedded(work, reader, np.array([new]), predict=False)
        return embeddings[0]

    def _type(self, name: str | None) -> str:
        types = self._snapshot.layout.types
        if name not in types and (name or len(types) > 1):
            raise JobError(f"Name one of the graph's node types, not {name!r}. {suggest(name or '', types)}")
        return name or types[0]

    def _other(self, node_type: str) -> str:
        ends = [(r.src_type, r.dst_type) for r in self._snapshot.manifest.relations if r.messages]
        others = {b for pair in ends for a, b in (pair, pair[::-1]) if a == node_type} or {node_type}
        if len(others) > 1:
            raise JobError(f"A {node_type} has neighbours of several types. Give them as {{type: ids}}.")
        return others.pop()

    def _lists(self, neighbors: Mapping[str, Sequence[Id]], weights: Sequence[float] | None) -> CSR:
        found = [np.empty(0, np.int64)]
        for name, listed in neighbors.items():
            if len(listed):
                found.append(find_nodes(self._snapshot, self._reader, self._type(name), pa.array(listed))[0])
                for missing in np.flatnonzero(found[-1] == ids.MISSING):
                    raise JobError(f"No {name} has the id {list(listed)[missing]!r}.")
        nodes = np.concatenate(found)
        given = np.ones(len(nodes)) if weights is None else np.array(weights, np.float64)
        if given.shape != nodes.shape or not (np.isfinite(given) & (given >= 0)).all():
            raise JobError("Give one weight for each neighbour, zero or more.")
        order = np.flatnonzero(given)[np.argsort(-given[given > 0])]  # of repeats, the heaviest counts
        nodes, firsts = np.unique(nodes[order], return_index=True)
        offsets = np.array([0, len(nodes)])
        return CSR(
            offsets, nodes, relative_weights(offsets, given[order][firsts]) if self._edges.weighted else None
        )

    def _row(self, node_type: str, features: Mapping[str, Any]) -> pa.RecordBatch:
        encoders = self._card.transforms.types[self._names[node_type]]
        if set(features) != set(encoders):
            raise JobError(f"The features of a {node_type} are {list(encoders)}, not {list(features)}.")
        batch = pa.record_batch({"": ["the new node"], **{name: [value] for name, value in features.items()}})
        rows, columns = Rows(batch, Piece("features", {}, {}), ("",)), {"": batch[""]}
        for name, encoder in encoders.items():
            kind = encoder.kind if not isinstance(encoder, Scaling) else "time" if encoder.is_time else "number"
            form = feature_form(batch[name].type, kind, f"The feature '{name}'")
            width = len(encoder.center) if isinstance(encoder, Scaling) else 1
            columns[FEATURE + name] = rows.features(name, replace(form, width=width))
        return pa.record_batch(columns)

    def _seen(self, reader: "_WithNewcomer", view: Adjacency, key: Array, new: int) -> CSR:
        """The new node's list in the view that a hop reads."""
        architecture, lists = self._card.architecture, reader.lists[self._edges]
        if architecture.kind == "pinsage":
            walks, counted = walks_of(self._card, reader.layout)
            lists = most_visited(
                reader, self._edges, np.array([new]), walks, counted, architecture.neighborhood
            )
            return lists if view.weighted else replace(lists, weights=None)
        return lists if view == self._edges else thin(reader, key, lists, view.limit, self._card.train.seed)


def _check_reads(model: Model, snapshot: Snapshot, *, is_outdated: bool) -> None:
    try:
        check_reads(model, snapshot)
    except JobError as error:
        advice = " This is the model of LATEST; `shardsage embed` publishes a run of the newer one."
        raise JobError(f"{error}{advice * is_outdated}") from None


@dataclass(frozen=True)
class _Inputs:
    column: Column

    def rows(self, reader: Reader, nodes: Array) -> Array:
        return reader.gather(self.column, nodes).view(np.float16).astype(np.float32)

    def means(self, reader: Reader, lists: CSR) -> Array:
        return reader.reduce(self.column, lists, "mean")


@dataclass(frozen=True)
class _WithNewcomer(Reader):
    """Answers for one more node, to which no list leads."""

    stored: Reader
    new: int
    rows: dict[Column, Array] = field(default_factory=dict)
    lists: dict[Adjacency, CSR] = field(default_factory=dict)

    def _others(self, nodes: Array) -> tuple[Array, Array]:
        return np.flatnonzero(nodes != self.new), np.flatnonzero(nodes == self.new)

    def reduce(self, *arguments: Any, **options: Any) -> Array:
        return self.stored.reduce(*arguments, **options)

    def gather(self, column: Column, nodes: Array, dtype: type | None = None) -> Array:
        others, own = self._others(nodes)
        return np.insert(
            self.stored.gather(column, nodes[others]), own - np.arange(len(own)), self.rows[column], axis=0
        )

    def degrees(self, adjacency: Adjacency, nodes: Array) -> Array:
        return self.sample(adjacency, nodes).counts

    def sample(self, adjacency: Adjacency, nodes: Array, *_: Any, **__: Any) -> CSR:
        others, own = self._others(nodes)
        pieces = [(others, self.stored.sample(adjacency, nodes[others]))]
        return interleave(pieces + [(own, self.lists[adjacency])] * len(own), len(nodes))

    def step(self, adjacency: Adjacency, nodes: Array, bits: Array) -> Array:
        if not (nodes == self.new).any():
            return self.stored.step(adjacency, nodes, bits)
        lists = self.lists[adjacency]  # all walkers leave it together, and none comes back
        arrays = (
            lists.offsets,
            lists.nodes,
            running_sums(lists.offsets, lists.kernel_weights) if adjacency.weighted else lists.offsets,
        )
        offsets, neighbors, sums = np.array([[array.ctypes.data] for array in arrays])
        return draws.step(offsets, neighbors, sums[: int(adjacency.weighted)], np.zeros_like(nodes), bits)
