"""Evaluate: score the run that LATEST names, and keep the result beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from shardsage.infer.passes import Inference
from shardsage.infer.writing import Writer, whole_part, write_parts
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest, part_path
from shardsage.publish.models import model_of
from shardsage.publish.reading import Part
from shardsage.sampling.views import GraphView, Withheld
from shardsage.storage.records import FileChecksum, Record, digest
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store
from shardsage.store.snapshot import Split
from shardsage.tasks.registry import task_of
from shardsage.tasks.scoring import Embeddings
from shardsage.tasks.walks import WalkTask


class Evaluation(Record):
    """The scores of one run."""

    version: Literal[1] = 1
    inputs: str
    """A digest of the run and of the settings that it was evaluated under."""
    scores: dict[str, Any]


def _inputs(job: Job, run: RunManifest) -> str:
    return digest(
        run.inputs,
        job.seed,
        job.objective == "link",
        job.target_relation,
        {name: table.task for name, table in job.nodes.items()},
    )


def evaluated(job: Job, run: RunManifest) -> dict[str, Any] | None:
    stored = Evaluation.find(Workdir(job.workdir).evaluation(run.run))
    return stored.scores if stored and stored.inputs == _inputs(job, run) else None


class _Published:
    def __init__(self, job: Job, store: Store, run: RunManifest, model: Model) -> None:
        self._job, self._store, self._run, self._model = job, store, run, model
        folder = store.workdir.runs.entry(run.run)
        self.embeddings = self._embeddings(folder, {f"{folder}/{path}": own for path, own in run.files.items()})

    def _embeddings(self, folder: str, files: dict[str, FileChecksum]) -> Embeddings:
        urls = {part: f"{folder}/{part_path(self._store.layout, part)}" for part in self._store.layout.parts}
        parts = {part: Part(self._run.run, url, files[url]) for part, url in urls.items() if url in files}
        return Embeddings(parts, self._run.dim)

    def _may_have_learned(self, view: GraphView) -> bool:
        """Whether a refit can have learned what the view withholds: anything but the user's own test edges."""
        own = self._model.card.splits and self._model.card.splits.edges
        if not (own and isinstance(view.withheld, Withheld)):
            return False
        return bool(own.test_from) or view.withheld.lowest < Split.TEST

    @contextmanager
    def seeing(self, view: GraphView) -> Iterator[Embeddings]:
        store = self._store
        model = self._model.validated if self._may_have_learned(view) else self._model
        if model is self._model and view.neighbors(store) == GraphView(view.weighted).neighbors(store):
            yield self.embeddings
            return
        folder = store.folder("unpublished", (self._run.inputs, view))
        inference = Inference(self._job, store, model, view.withheld)
        written = write_parts(
            inference, partial(whole_part, Writer.of(inference, folder)), f"{folder}/outcomes"
        )
        yield self._embeddings(folder, {url: own for outcome in written for url, own in outcome.files.items()})
        store.workdir.clear(folder)


def evaluate(job: Job, store: Store, run: RunManifest) -> dict[str, Any]:
    model = model_of(store.workdir, run)
    published = _Published(job, store, run, model)
    own = task_of(model, job, store).evaluate(published) or WalkTask(job, store, model=model).evaluate(
        published
    )
    scores = {"run": run.run, **own}
    stored = Evaluation(inputs=_inputs(job, run), scores=scores)
    store.workdir.lease.commit(store.workdir.evaluation(run.run), stored.to_bytes())
    return scores
