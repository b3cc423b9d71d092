"""Embedding a node that is in no store yet, in this process."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError, RunError, suggest
from shardsage.features.transforms import ages_at
from shardsage.infer.only import find_nodes
from shardsage.infer.passes import Inference
from shardsage.job import Job
from shardsage.job.tables import TableFile
from shardsage.nn.card import Model
from shardsage.nn.files import load_ids, load_network
from shardsage.nn.tensors import to_array
from shardsage.publish.manifest import RunManifest
from shardsage.publish.models import check_reads, model_at, model_of
from shardsage.sampling.block import Block, Hop
from shardsage.serve.arguments import id_array
from shardsage.serve.given import as_rows, given_rows, stored_features
from shardsage.serve.new_node import batch_around
from shardsage.serve.predictor import Predictor
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.csr import relative_weights
from shardsage.store.native import Array
from shardsage.store.snapshot import Snapshot

if TYPE_CHECKING:
    from shardsage.serve.ranker import Ranker

Id = int | str | bytes


class Embedder:
    """A model with the graph that the workdir holds. `shardsage.load` makes one."""

    def __init__(self, job: Job, store: Store, model: Model, run: RunManifest | None) -> None:
        self._job, self._store, self._run = job, store, run
        model = model.on(job)
        self._snapshot, self._card, self._network = (
            store.snapshot,
            model.card,
            load_network(model.folder, model.card),
        )
        self._names = model.card.transforms.names_in(store.snapshot)
        self._inference, self._reader = Inference(job, store, model), store.reader()
        self._edges, self._now = self._inference.edges, ages_at(store, model.card.transforms)
        # Once mapped, the files stay readable when tonight's ingest deletes them.
        nobody = np.empty(0, np.int64)
        for hop in (Hop(self._edges), *self._inference.hops):
            hop.draw(self._reader, nobody)
        self._reader.gather(self._inference.inputs, nobody)
        self._reader.look_up(store.layout.types[0], nobody.view(np.uint64))
        if id_vectors := load_ids(model.folder, model.card):
            id_vectors.map_parts()
        self._predictor = Predictor(self._inference, self._network, self._reader, self._blank_node)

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
                return Embedder(job, Store.in_this_process(workdir, snapshot), model, run)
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
        `neighbors` maps types, or relations, to ids. `weights` go with the neighbours in their order. `node_id`
        decides which neighbours are sampled. For a layer that reads events, each neighbour is one that happens
        now and has typical features.
        """
        node_type = self._type(node_type)
        edges = self._block(
            node_type,
            neighbors if isinstance(neighbors, Mapping) else {self._other(node_type): neighbors},
            weights,
        )
        own_id = id_array(["" if node_id is None else node_id], "node_id")
        key = ids.keys_of(own_id, self._snapshot.salt_of(node_type))
        transforms, name = self._card.transforms, self._names[node_type]
        row = transforms.encode(
            name,
            self._row(node_type, features or {}).append_column("id", own_id),
            np.array([len(np.unique(edges.nodes))]),
            self._now,
        )
        inputs = transforms.for_model(name, row)
        part = self._snapshot.layout.parts_of(node_type).start
        return to_array(self._network(batch_around(self._inference, self._reader, part, key, inputs, edges)))[0]

    def predict(self, rows: Any, name: str | None = None) -> Any:
        """The `prediction`, `score` and `probability` that a run would publish for a row of a label table.

        `rows` is a dict by the table's columns, which gives a dict; or a list of them, an Arrow table or a data
        frame, which give a list. A row without its time is asked now. `name` is needed with several labels.
        """
        answers = self._predictor.predict(as_rows(rows), name)
        return answers[0] if isinstance(rows, Mapping) else answers

    def _blank_node(self, node_type: str) -> Array:
        features = dict.fromkeys(self._card.transforms.types[self._names[node_type]])
        return self.embed(features, {}, node_type=node_type)

    def recommend(
        self,
        node_id: Id | None = None,
        *,
        k: int = 10,
        neighbors: Sequence[Id] | Mapping[str, Sequence[Id]] | None = None,
        features: Mapping[str, Any] | None = None,
        among: Iterable[Id] | None = None,
        include_seen: bool = False,
    ) -> list[dict[str, Any]]:
        """The `id` and `score` of the best `k` items in the run that LATEST named, best first.

        Without `neighbors` and `features`, the query is the run's node with this id. With either, it is a new
        one, as for `embed`, that has seen its neighbours. `among` lists the only items.
        """
        if not isinstance(k, int | np.integer) or k < 1:
            raise JobError(f"k is {k!r}, but it must be a whole number, at least 1.")
        ranker = self._ranker
        if neighbors is None and features is None:
            vector, *seen = ranker.published(node_id)
        else:
            given = neighbors if isinstance(neighbors, Mapping) else {ranker.item_type: neighbors}
            listed = {key: id_array(() if own is None else own, "neighbors") for key, own in given.items()}
            vector = self.embed(features, listed, node_type=ranker.query_type, node_id=node_id)
            keys = {ranker.item_type, self._job.target_relation}
            seen = [ranker.places(own) for key, own in listed.items() if key in keys]
        return ranker.top(
            vector, k, np.concatenate([ranker.itself(node_id), *(() if include_seen else seen)]), among
        )

    @cached_property
    def _ranker(self) -> "Ranker":
        from shardsage.serve.ranker import Ranker  # loads FAISS

        if not self._run:
            raise JobError("Recommending needs LATEST's rows. Run `shardsage embed`, and load without `model`.")
        store = self._store
        if (
            snapshot := Snapshot.current(store.workdir)
        ) and snapshot != self._snapshot:  # an ingest came between
            store = Store.in_this_process(store.workdir, snapshot)
        return Ranker(self._job, store, self._run)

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

    def _block(
        self, node_type: str, neighbors: Mapping[str, Sequence[Id]], weights: Sequence[float] | None
    ) -> Block:
        found, relations, repeats = ([np.empty(0, np.int64)] for _ in range(3))
        for name, own in neighbors.items():
            if len(listed := id_array(own, "neighbors")):
                other, relation, recurs = self._way(node_type, name)
                repeats.append(np.full(len(listed), recurs))
                found.append(find_nodes(self._snapshot, self._reader, other, listed)[0])
                relations.append(np.full(len(listed), relation))
                for missing in np.flatnonzero(found[-1] == ids.MISSING):
                    raise JobError(f"No {other} has the id {listed[missing].as_py()!r}.")
        nodes, events = np.concatenate(found), self._card.transforms.edges
        given = np.ones(len(nodes)) if weights is None else np.array(weights, np.float64)
        if given.shape != nodes.shape or not (np.isfinite(given) & (given >= 0)).all():
            raise JobError("Give one weight for each neighbour, zero or more.")
        kept = np.flatnonzero(given)[np.argsort(-given[given > 0])]
        numbers, turns = np.concatenate(relations), np.arange(len(nodes)) * np.concatenate(repeats)
        distinct = np.column_stack([numbers, nodes, turns])[kept]  # of repeats, the heaviest counts
        kept = kept[np.unique(distinct, axis=0, return_index=True)[1]]
        offsets = np.array([0, len(kept)])
        block = Block(
            offsets, nodes[kept], relative_weights(offsets, given[kept]) if self._edges.weighted else None
        )
        if not events:
            return block
        ages, rows = np.zeros(len(kept), np.float32), np.zeros((len(kept), events.width), np.float32)
        return replace(block, relations=numbers[kept], ages=ages, edge_rows=rows)

    def _way(self, node_type: str, name: str) -> tuple[str, int, bool]:
        """For a key of `neighbors`: their type, their relation's number, and whether repeats count."""
        leading = [
            (relation, relation.src_type if relation.dst_type == node_type else relation.dst_type)
            for relation in self._snapshot.manifest.relations
            if relation.messages and node_type in relation.stored_at
        ]
        ways = [(relation, other) for relation, other in leading if name == other]
        ways = ways or [(relation, other) for relation, other in leading if name == relation.name]
        if not (events := self._card.transforms.edges):
            return ways[0][1] if ways else self._type(name), 0, False
        if len(ways) != 1:
            names = ", ".join(relation.name for relation, _ in leading)
            raise JobError(
                f"The model tells relations apart, so give a {node_type}'s neighbours by those: {names}."
            )
        return ways[0][1], events.number_of(ways[0][0], node_type), ways[0][0].events

    def _row(self, node_type: str, features: Mapping[str, Any]) -> pa.RecordBatch:
        encoders = self._card.transforms.types[self._names[node_type]]
        if set(features) != set(encoders):
            raise JobError(f"The features of a {node_type} are {list(encoders)}, not {list(features)}.")
        rows = given_rows([{"": "the new node", **features}], ["", *encoders], TableFile(path=""), "features")
        return stored_features(rows, encoders)


def _check_reads(model: Model, snapshot: Snapshot, *, is_outdated: bool) -> None:
    try:
        check_reads(model, snapshot)
    except JobError as error:
        advice = " This is the model of LATEST; `shardsage embed` publishes a run of the newer one."
        raise JobError(f"{error}{advice * is_outdated}") from None
