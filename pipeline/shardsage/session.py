"""One command's pass through the stages: what is stale, what is skipped, and how long each takes."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from shardsage import progress
from shardsage.errors import DamagedError, JobError
from shardsage.infer import stage as embedding
from shardsage.ingest import stage as ingestion
from shardsage.ingest.inputs import Inputs
from shardsage.ingest.plan import Plan, make_plan
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish import publishing
from shardsage.publish.checks import check_counts
from shardsage.publish.manifest import RUN_MANIFEST, RunManifest
from shardsage.report import evaluation
from shardsage.runtime.executor import Executor
from shardsage.storage.lease import Lease
from shardsage.storage.records import Record
from shardsage.storage.workdir import Workdir
from shardsage.store import placement
from shardsage.store.cache import Store
from shardsage.store.snapshot import Snapshot
from shardsage.train import launch
from shardsage.train import stage as training

Entry = dict[str, Any]

_STAGES = ("ingest", "train", "embed", "evaluate")
_SMALL_TABLES_BYTES = 16 << 20  # one process ingests them before Ray has started


class _Timings(Record):
    version: Literal[1] = 1
    seconds: dict[str, float] = {}


class Session(ExitStack):
    """Ray starts when a stage first needs it, so a small, wrong or finished job never waits for it."""

    def __init__(
        self, job: Job, *, writes: bool = False, run_id: str | None = None, trusting: bool = False
    ) -> None:
        super().__init__()
        publishing.check_run_id(run_id)
        self.workdir = Workdir(job.workdir)
        self.entries: dict[str, Entry] = {}
        self._given_job, self._given_run_id, self._trusting, self._just_ingested = job, run_id, trusting, False
        with ExitStack() as opening:
            if writes:
                self.workdir = Workdir(job.workdir, opening.enter_context(Lease(job.workdir)))
                self.workdir.lease.take("publish")
            self.snapshot = Snapshot.current(self.workdir)
            self.push(opening.pop_all())

    @cached_property
    def _run_id(self) -> str | None:
        """What `{run_id}` in a path stands for: by default the last ingest's id, unless that was a backfill."""
        if self._given_run_id or not self._given_job.is_dated:
            return self._given_run_id
        if not (ingested := self.snapshot.manifest.run_id if self.snapshot else None):
            raise JobError("A table's path holds {run_id}, so the first command needs --run-id.")
        latest = self.workdir.runs.current()
        return latest if publishing.is_backfill(ingested, latest) else ingested

    @cached_property
    def job(self) -> Job:
        return self._given_job.with_paths(lambda path: path.replace("{run_id}", self._run_id or ""))

    @cached_property
    def _executor(self) -> Executor:
        return self.enter_context(Executor.for_job(self._given_job))

    @property
    def cluster(self) -> Executor:
        if self.snapshot and not placement.fits_one_process(self.snapshot):
            self._executor.scale_out()
        return self._executor

    @cached_property
    def store(self) -> Store:
        assert self.snapshot
        store = Store(self.workdir, self.snapshot, self.cluster, trusting=self._trusting)
        if not self._just_ingested:
            store.verify()
        return store

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs.find(self.job)

    def ingest(self, *, then_train: bool = False) -> Snapshot:
        if self.snapshot and self._store_is_fresh():
            self.entries.setdefault("ingest", _skipped(ingestion.summary(self.snapshot)))
            return self.snapshot
        plan = make_plan(self.job, self._inputs, self.snapshot)
        ingestion.announce(self.workdir, self._inputs, plan)
        if sum(file.size for files in self._inputs.files.values() for file in files) > _SMALL_TABLES_BYTES:
            self.cluster.scale_out()
        if then_train:
            launch.check_fit(self.cluster, self.job.train.workers)
        self._timed("ingest", lambda: self._ingest(plan))
        assert self.snapshot
        return self.snapshot

    def _ingest(self, plan: Plan) -> Entry:
        try:
            if plan.base:
                Store(self.workdir, plan.base, self.cluster).verify()
        except DamagedError:
            progress.say("The graph store is damaged, so all tables are read again")
            plan = make_plan(self.job, self._inputs, self.snapshot, extend=False)
        self.snapshot = ingestion.ingest(self.job, self.workdir, self._inputs, plan, self.cluster, self._run_id)
        self._just_ingested = True
        read = {piece.url for found in plan.surveys.values() for piece in found.pieces}
        return ingestion.summary(self.snapshot) | {"files_read": len(read)}

    def check_size(self) -> None:
        """Before training for a run, so that a half-delivered table makes no model either."""
        snapshot, latest = (
            self.ingest(then_train=True),
            RunManifest.of(self.workdir, self.workdir.runs.current()),
        )
        if latest and not publishing.is_backfill(self._run_id, latest.run):
            check_counts(self.job.publish, snapshot.counts, latest)

    def train(self) -> None:
        if model := training.trained(self.job, self.ingest(then_train=True)):
            self._skip(
                "train", training.promote(self.job, self.workdir, model, self._run_id, lambda: self.store)
            )
        else:
            self._timed("train", lambda: training.train(self.job, self.store, self._run_id))

    def model_to_publish(self) -> str | None:
        return training.model_to_publish(self.workdir, self.entries["train"], self._run_id)

    def embed(self, request: embedding.Request) -> None:
        if self._given_job.is_dated and not (request.run_id or request.only):
            request = replace(request, run_id=self._run_id)
        work = embedding.Embedding(self.job, self.workdir, request)
        if run := work.from_tables(self._inputs.digest) or work.from_graph(self.ingest()):
            self._skip("embed", work.repeat(run))
        else:
            work.check(self.ingest())
            self._timed("embed", lambda: work.run(self.store))

    def evaluate(self, run_id: str | None = None) -> None:
        run = self._latest_run(of_this_graph=True, run_id=run_id)
        if scores := evaluation.evaluated(self.job, run):
            self._skip("evaluate", scores)
        else:
            self._timed("evaluate", lambda: evaluation.evaluate(self.job, self.store, run))

    def report(self) -> None:
        """After the stages, if they made or scored a complete run."""
        ran = {stage: entry for stage, entry in self.entries.items() if "skipped" not in entry}
        if not (timed := {stage: ran[stage]["seconds"] for stage in _STAGES if stage in ran}):
            return
        seconds = (_Timings.find(self.workdir.timings) or _Timings()).seconds | timed
        _Timings(seconds=seconds).write(self.workdir.timings)
        entry = ran.get("evaluate") or ran.get("embed")
        if entry and (run := RunManifest.of(self.workdir, entry["run"])) and not run.partial:
            from shardsage.report.page import write_report

            entry |= write_report(self.job, self.store, run, evaluation.evaluated(self.job, run), seconds)

    def timed_stage(self, name: str, work: Callable[[Workdir], Entry]) -> None:
        """Time the work and record its entry under `name`."""
        started = time.perf_counter()
        entry = work(self.workdir)
        self.entries[name] = {"seconds": round(time.perf_counter() - started, 3), **entry}

    def similar(self, node: str | int, node_type: str | None, among: str | None, k: int) -> None:
        from shardsage.serve.similar import similar  # only these two verbs load FAISS

        run = self._latest_run(of_this_graph=False)
        self.timed_stage(
            "similar", lambda _: similar(self.job, run, node, node_type, among, k, lambda: self.cluster)
        )

    def recommend(self, query_type: str | None, k: int, exact: bool) -> None:
        from shardsage.serve import recommend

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
            fresh["train"] = training.is_settled(job, snapshot)
            fresh["embed"] = fresh["evaluate"] = bool(
                run and run.inputs == embedding.inputs_of(job, snapshot, model.card)
            )
        return {
            stage: {"state": "current" if fresh.get(stage) else "stale", **entry}
            if entry
            else {"state": "missing"}
            for stage, entry in held.items()
        }

    def _latest_run(self, *, of_this_graph: bool, run_id: str | None = None) -> RunManifest:
        run = RunManifest.of(self.workdir, run_id or self.workdir.runs.current())
        if not run:
            raise JobError(f"There are no embeddings in {self.workdir.url} yet. Run `shardsage run` first.")
        if of_this_graph and not (
            self.snapshot and self.snapshot.manifest.id == run.graph and self._store_is_fresh()
        ):
            raise JobError("The tables have changed since the latest embeddings. Run `shardsage embed` first.")
        return run

    def _store_is_fresh(self) -> bool:
        return bool(self.snapshot and self._inputs.match(self.job, self.snapshot.manifest))

    def _skip(self, stage: str, entry: Entry) -> None:
        self.entries[stage] = _skipped(entry)

    def _timed(self, stage: str, work: Callable[[], Entry]) -> None:
        self.cluster.regroup()  # Ray's own start is not the stage's
        self.timed_stage(stage, lambda _: work())
        if stage in ("train", "embed"):
            self.cluster.metrics.save()
        progress.say(f"Finished {stage} in {self.entries[stage]['seconds']:.1f} s")


def _skipped(entry: Entry) -> Entry:
    return {"seconds": 0.0, "skipped": True, **entry}
