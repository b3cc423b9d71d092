"""One command's pass through the stages: what is stale, what is skipped, and how long each takes."""

import posixpath
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from shardsage import progress, storage
from shardsage.errors import DamagedError, JobError
from shardsage.infer.only import Listing
from shardsage.infer.stage import Embedding
from shardsage.ingest import stage as ingestion
from shardsage.ingest.inputs import Inputs
from shardsage.ingest.plan import Plan, make_plan
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish import stage as publishing
from shardsage.publish.checks import check_counts
from shardsage.publish.folders import is_report
from shardsage.publish.latest import is_rolled_back
from shardsage.publish.manifest import RunManifest
from shardsage.publish.models import check_reads, model_at
from shardsage.publish.request import Request
from shardsage.publish.run_ids import check_run_id, is_backfill
from shardsage.report import evaluation
from shardsage.runtime.executor import Executor
from shardsage.storage.lease import Lease, NoLease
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
        check_run_id(run_id)
        self._lease = self.enter_context(Lease(job.workdir)) if writes else NoLease()
        self.workdir = Workdir(job.workdir, self._lease)
        self.entries: dict[str, Entry] = {}
        self._given_job, self._given_run_id, self._trusting = job, run_id, trusting

    @cached_property
    def snapshot(self) -> Snapshot | None:
        return Snapshot.current(self.workdir)

    @cached_property
    def _run_id(self) -> str | None:
        """What `{run_id}` in a path stands for: by default the last ingest's id, unless that was a backfill."""
        if self._given_run_id or not self._given_job.is_dated:
            return self._given_run_id
        if not (ingested := self.snapshot.manifest.run_id if self.snapshot else None):
            raise JobError("A table's path holds {run_id}, so the first command needs --run-id.")
        latest = self.workdir.runs.current()
        return latest if is_backfill(ingested, latest) else ingested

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
        if not self._ran("ingest"):
            store.verify()
        return store

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs.find(self.job)

    def run(self) -> None:
        self._lease.take("train")
        # Before training, so that a half-delivered table makes no model either.
        check_counts(self.job.publish, self.workdir, self.ingest(then_train=True).counts, self._run_id)
        self.train()
        self._lease.take("publish", wait=self._ran("train"))
        if Snapshot.current(self.workdir) != self.snapshot and self._inputs.have_changed(self.job):
            self._forget_graph()  # the nightly job has moved on meanwhile, and must not be undone
        model = training.model_to_publish(self.workdir, self.entries["train"], self._run_id)
        self.embed(Request(self._given_run_id, model))
        self.evaluate(self.entries["embed"]["run"])

    def ingest(self, *, then_train: bool = False) -> Snapshot:
        """Bring the store up to the tables, or wait for a command that does, and pin it."""
        if "ingest" not in self.entries:
            with self._lease.holding("store"):
                self.snapshot = Snapshot.current(self.workdir)
                if self.snapshot and self._store_is_fresh():
                    self._skip("ingest", ingestion.summary(self.snapshot))
                else:
                    plan = self._plan_ingest(then_train)
                    self._timed("ingest", lambda: self._ingest(plan))
                assert self.snapshot
                self._lease.pin(posixpath.basename(self.snapshot.folder), self.snapshot.manifest.id)
        assert self.snapshot
        return self.snapshot

    def _plan_ingest(self, then_train: bool) -> Plan:
        plan = make_plan(self.job, self._inputs, self.snapshot)
        ingestion.announce(self.workdir, self._inputs, plan)
        if sum(file.size for files in self._inputs.files.values() for file in files) > _SMALL_TABLES_BYTES:
            self.cluster.scale_out()
        if then_train:
            launch.check_fit(self.cluster, self.job.train.workers)
        return plan

    def _ingest(self, plan: Plan) -> Entry:
        try:
            if plan.base:
                Store(self.workdir, plan.base, self.cluster).verify()
        except DamagedError:
            progress.say("The graph store is damaged, so all tables are read again")
            plan = make_plan(self.job, self._inputs, self.snapshot, extend=False)
        self.snapshot = ingestion.ingest(self.job, self.workdir, self._inputs, plan, self.cluster, self._run_id)
        read = {piece.url for found in plan.surveys.values() for piece in found.pieces}
        return ingestion.summary(self.snapshot) | {"files_read": len(read)}

    def _forget_graph(self) -> None:
        del self.entries["ingest"]
        for name in ("_inputs", "store"):
            self.__dict__.pop(name, None)

    def train(self) -> None:
        self._lease.take("train")
        if model := training.trained(self.job, self.ingest(then_train=True)):
            self._skip(
                "train", training.promote(self.job, self.workdir, model, self._run_id, lambda: self.store)
            )
        else:
            self._timed("train", lambda: training.train(self.job, self.store, self._run_id))

    def embed(self, request: Request) -> None:
        self._lease.take("publish")
        if self._given_job.is_dated and not (request.run_id or request.only):
            request = replace(request, run_id=self._run_id)
        model = model_at(self.workdir, request.model)
        listing = Listing.read(self.job, request.only) if request.only else None
        publication = publishing.Publication(self.job, self.workdir, request, model, listing and listing.digest)
        if run := publication.from_tables(self._inputs.digest) or publication.from_graph(self.ingest()):
            self._skip("embed", publication.repeat(run))
            return
        check_reads(model, snapshot := self.ingest())
        publication.check_counts(snapshot.counts)
        self._timed(
            "embed", lambda: publication.publish(self.store, Embedding(self.job, self.store, model, listing))
        )

    def evaluate(self, run_id: str = "LATEST") -> None:
        run = self._run_with_graph(run_id)
        if scores := evaluation.evaluated(self.job, run):
            self._skip("evaluate", scores)
            return
        if self.ingest().manifest.id != run.graph:
            raise JobError(
                f"LATEST was rolled back to the run {run.run}, which was never evaluated, and the tables have "
                "changed since. Put back the tables that it was made from, and evaluate again."
            )
        self._timed("evaluate", lambda: evaluation.evaluate(self.job, self.store, run))

    def report(self) -> None:
        """After the stages, if they made or scored a complete run."""
        if not (ran := {stage: self.entries[stage] for stage in _STAGES if self._ran(stage)}):
            return
        seconds = (_Timings.find_whole(self.workdir.timings) or _Timings()).seconds
        seconds |= {stage: entry["seconds"] for stage, entry in ran.items()}
        _Timings(seconds=seconds).write(self.workdir.timings)
        entry = ran.get("evaluate") or ran.get("embed")
        if not entry or not (run := RunManifest.of(self.workdir, entry["run"])) or run.partial:
            return
        if storage.exists(url := self.workdir.report(run.run)) and not is_report(url):
            progress.say(f"{url} is not a report of shardsage's, so none is written there")
            return
        from shardsage.report.page import write_report

        entry |= write_report(self.job, self.store, run, evaluation.evaluated(self.job, run), seconds)

    def timed_stage(self, name: str, work: Callable[[Workdir], Entry]) -> None:
        """Time the work and record its entry under `name`."""
        started = time.perf_counter()
        entry = work(self.workdir)
        self.entries[name] = {"seconds": round(time.perf_counter() - started, 3), **entry}

    def similar(self, node: str | int, node_type: str | None, among: str | None, k: int) -> None:
        from shardsage.serve.similar import similar  # only these two verbs load FAISS

        run = RunManifest.named(self.workdir)
        self.timed_stage(
            "similar", lambda _: similar(self.job, run, node, node_type, among, k, lambda: self.cluster)
        )

    def recommend(self, query_type: str | None, k: int, exact: bool) -> None:
        from shardsage.serve import recommend

        run = self._run_with_graph("LATEST")
        request = recommend.Request.of(self.job, run, query_type, k, exact)
        if done := recommend.recommended(self.workdir, run, request):
            self._skip("recommend", done)
        else:
            self._timed("recommend", lambda: recommend.recommend(self.store, run, request))

    def status(self) -> dict[str, Entry]:
        """What the workdir holds, and whether `run` would leave it as it is."""
        job, workdir, snapshot = self.job, self.workdir, self.snapshot
        model, run = Model.find(workdir.url), RunManifest.latest(workdir)
        scores = evaluation.evaluated(job, run) if run else None
        held = {
            "ingest": snapshot and ingestion.summary(snapshot),
            "train": model and training.summary(workdir, model.card),
            "embed": run and publishing.summary(workdir, run),
            "evaluate": scores,
        }
        fresh = {"ingest": snapshot and self._store_is_fresh()}
        if snapshot and model and fresh["ingest"]:
            fresh["train"] = training.is_settled(job, snapshot)
            fresh["embed"] = fresh["evaluate"] = bool(
                run and run.inputs == publishing.inputs_of(job, snapshot, model.card)
            )
        return {
            stage: {"state": "current" if fresh.get(stage) else "stale", **entry}
            if entry
            else {"state": "missing"}
            for stage, entry in held.items()
        }

    def _run_with_graph(self, run_id: str) -> RunManifest:
        """A run, and a store of its tables. After a rollback those may be gone, and `embed` would undo it."""
        self._lease.take("publish")
        run = RunManifest.named(self.workdir, run_id)
        has_moved_on = not self.snapshot or self.snapshot.manifest.id != run.graph
        if self._given_job.is_dated and has_moved_on and is_rolled_back(self.workdir, run):
            self._given_run_id = run.run
        if self.ingest().manifest.id != run.graph and not is_rolled_back(self.workdir, run):
            raise JobError("The tables have changed since the latest embeddings. Run `shardsage embed` first.")
        return run

    def _ran(self, stage: str) -> bool:
        return stage in self.entries and "skipped" not in self.entries[stage]

    def _store_is_fresh(self) -> bool:
        return bool(self.snapshot and self._inputs.match(self.job, self.snapshot.manifest))

    def _skip(self, stage: str, entry: Entry) -> None:
        self.entries[stage] = {"seconds": 0.0, "skipped": True, **entry}

    def _timed(self, stage: str, work: Callable[[], Entry]) -> None:
        self.cluster.regroup()  # Ray's own start is not the stage's
        self.timed_stage(stage, lambda _: work())
        if stage in ("train", "embed"):
            self.cluster.metrics.save()
        progress.say(f"Finished {stage} in {self.entries[stage]['seconds']:.1f} s")
