"""One command's pass through the stages: what is stale, what is skipped, and how long each takes."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from shardsage import progress
from shardsage.cluster.hosts import open_cluster
from shardsage.cluster.tasks import Cluster
from shardsage.derive.store import Store
from shardsage.embed import stage as embedding
from shardsage.embed.manifest import RUN_MANIFEST, RunManifest
from shardsage.errors import JobError
from shardsage.evaluate import stage as evaluation
from shardsage.graph.snapshot import Snapshot
from shardsage.ingest import stage as ingestion
from shardsage.ingest.plan import Inputs, make_plan
from shardsage.job import Job
from shardsage.lease import Lease
from shardsage.model.card import Model
from shardsage.train import launch
from shardsage.train import stage as training
from shardsage.workdir import Workdir

Entry = dict[str, Any]


class Session(ExitStack):
    """Ray starts when a stage first needs it, so a job that is wrong or up to date never waits for it."""

    def __init__(self, job: Job, *, writes: bool = False) -> None:
        super().__init__()
        self.job = job
        self.workdir = Workdir(job.workdir)
        self.entries: dict[str, Entry] = {}
        self._just_ingested = False
        with ExitStack() as opening:
            if writes:
                self.workdir = Workdir(job.workdir, opening.enter_context(Lease(self.workdir)).check)
            self.snapshot = Snapshot.current(self.workdir)
            self.push(opening.pop_all())

    @cached_property
    def cluster(self) -> Cluster:
        return self.enter_context(open_cluster(self.job))

    @cached_property
    def store(self) -> Store:
        assert self.snapshot
        store = Store(self.workdir, self.snapshot, self.cluster)
        if not self._just_ingested:
            store.verify()
        return store

    def ingest(self, *, then_train: bool = False) -> Snapshot:
        inputs = Inputs.find(self.job)
        if self.snapshot and inputs.match(self.job, self.snapshot.manifest):
            self._skip("ingest", ingestion.summary(self.snapshot))
            return self.snapshot
        plan = make_plan(self.job, inputs, self.snapshot.manifest if self.snapshot else None)
        if then_train:
            launch.check_fit(self.cluster, self.job.train.workers)

        def work() -> Entry:
            self.snapshot = ingestion.ingest(self.job, self.workdir, inputs, plan, self.cluster)
            self._just_ingested = True
            return ingestion.summary(self.snapshot)

        self._timed("ingest", work)
        assert self.snapshot
        return self.snapshot

    def train(self) -> None:
        if card := training.trained(self.job, self.ingest(then_train=True)):
            if self.workdir.models.current() != card.id:
                self.workdir.models.point_at(card.id)
            self._skip("train", training.summary(self.workdir, card))
        else:
            self._timed("train", lambda: training.train(self.job, self.store))

    def embed(self, run_id: str | None = None, model_url: str | None = None) -> None:
        embedding.check_run_id(run_id)
        model = Model.find(model_url or self.workdir.url)
        if not model:
            advice = (
                "--model names a model's folder or a workdir" if model_url else "Run `shardsage train` first"
            )
            raise JobError(f"There is no trained model in {model_url or self.workdir.url}. {advice}.")
        snapshot = self.snapshot if self.snapshot and "ingest" in self.entries else self.ingest()
        if run := embedding.published(self.job, snapshot, model.card, run_id):
            embedding.finish(self.workdir, run, move_latest=run_id is None)
            self._skip("embed", embedding.summary(self.workdir, run))
        else:
            model.card.transforms.names_in(snapshot)
            self._timed("embed", lambda: embedding.embed(self.job, self.store, model, run_id))

    def evaluate(self) -> None:
        run = self._latest_run(of_this_graph=True)
        if scores := evaluation.evaluated(self.job, run):
            self._skip("evaluate", scores)
        else:
            self._timed("evaluate", lambda: evaluation.evaluate(self.job, self.store, run))

    def similar(self, node: str | int, node_type: str | None, among: str | None, k: int) -> None:
        from shardsage.retrieve.similar import similar  # only these two verbs load FAISS

        run, started = self._latest_run(of_this_graph=False), time.perf_counter()
        entry = similar(self.job, run, node, node_type, among, k, lambda: self.cluster)
        self.entries["similar"] = {"seconds": round(time.perf_counter() - started, 3), **entry}

    def recommend(self, query_type: str | None, k: int, exact: bool) -> None:
        from shardsage.retrieve import recommend

        run = self._latest_run(of_this_graph=True)
        request = recommend.Request.of(self.job, run, query_type, k, exact)
        folder = request.folder(self.job, run)
        if done := recommend.Recommendations.find(f"{folder}/{RUN_MANIFEST}"):
            self._skip("recommend", recommend.summary(folder, done))
        else:
            self._timed("recommend", lambda: recommend.recommend(self.job, self.store, run, request))

    def status(self) -> dict[str, Entry]:
        """What the workdir holds, and whether `run` would leave it as it is."""
        job, workdir, snapshot = self.job, self.workdir, self.snapshot
        model, run = Model.find(workdir.url), RunManifest.of(workdir, workdir.runs.current())
        scores = evaluation.evaluated(job, run) if run else None
        held = {
            "ingest": snapshot and ingestion.summary(snapshot),
            "train": model and training.summary(workdir, model.card),
            "embed": run and embedding.summary(workdir, run),
            "evaluate": scores,
        }
        fresh = {"ingest": snapshot and self._store_is_fresh()}
        if snapshot and model and fresh["ingest"]:
            fresh["train"] = training.model_id(job, snapshot) == model.card.id
            fresh["embed"] = fresh["evaluate"] = bool(
                run and run.inputs == embedding.inputs_of(job, snapshot, model.card)
            )
        return {
            stage: {"state": "current" if fresh.get(stage) else "stale", **entry}
            if entry
            else {"state": "missing"}
            for stage, entry in held.items()
        }

    def _latest_run(self, *, of_this_graph: bool) -> RunManifest:
        run = RunManifest.of(self.workdir, self.workdir.runs.current())
        if not run:
            raise JobError(f"There are no embeddings in {self.workdir.url} yet. Run `shardsage run` first.")
        if of_this_graph and not (
            self.snapshot and self.snapshot.manifest.id == run.graph and self._store_is_fresh()
        ):
            raise JobError("The tables have changed since the latest embeddings. Run `shardsage embed` first.")
        return run

    def _store_is_fresh(self) -> bool:
        if "ingest" in self.entries:
            return True
        return bool(self.snapshot and Inputs.find(self.job).match(self.job, self.snapshot.manifest))

    def _skip(self, stage: str, entry: Entry) -> None:
        self.entries[stage] = {"seconds": 0.0, "skipped": True, **entry}

    def _timed(self, stage: str, work: Callable[[], Entry]) -> None:
        _ = self.cluster  # Ray's own start is not the stage's
        started = time.perf_counter()
        entry = work()
        self.entries[stage] = {"seconds": round(time.perf_counter() - started, 3), **entry}
        if stage in ("train", "embed"):
            self.cluster.metrics.save()
        progress.say(f"Finished {stage} in {self.entries[stage]['seconds']:.1f} s")
