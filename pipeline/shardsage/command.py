"""What the stages of one command share: its lease, its executor, the graph that it reads, and their results."""

import posixpath
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from shardsage import progress
from shardsage.errors import DamagedError, JobError
from shardsage.ingest import stage as ingestion
from shardsage.ingest.inputs import Inputs
from shardsage.ingest.plan import Plan, make_plan
from shardsage.job import Job
from shardsage.publish.run_ids import check_run_id, is_backfill
from shardsage.runtime.executor import Executor
from shardsage.storage.lease import Lease, NoLease
from shardsage.storage.workdir import Workdir
from shardsage.store import placement
from shardsage.store.cache import Store
from shardsage.store.snapshot import Snapshot
from shardsage.train import launch

Entry = dict[str, Any]

_SMALL_TABLES_BYTES = 16 << 20  # one process ingests them before Ray has started


class Command(ExitStack):
    """Ray starts when a stage first needs it, so a small, wrong or finished job never waits for it."""

    def __init__(
        self, job: Job, *, writes: bool = False, run_id: str | None = None, trusting: bool = False
    ) -> None:
        super().__init__()
        check_run_id(run_id)
        self.lease = self.enter_context(Lease(job.workdir)) if writes else NoLease()
        self.workdir = Workdir(job.workdir, self.lease)
        self.entries: dict[str, Entry] = {}
        self.is_dated = job.is_dated
        self._given_job, self._given_run_id, self._trusting = job, run_id, trusting

    @cached_property
    def run_id(self) -> str | None:
        """The given one. Where paths hold `{run_id}`, else the last ingest's, unless that was a backfill."""
        if self._given_run_id or not self.is_dated:
            return self._given_run_id
        if not (ingested := self.snapshot.manifest.run_id if self.snapshot else None):
            raise JobError("A table's path holds {run_id}, so the first command needs --run-id.")
        latest = self.workdir.runs.current()
        return latest if is_backfill(ingested, latest) else ingested

    @cached_property
    def job(self) -> Job:
        return self._given_job.with_paths(lambda path: path.replace("{run_id}", self.run_id or ""))

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs.find(self.job)

    @cached_property
    def snapshot(self) -> Snapshot | None:
        return Snapshot.current(self.workdir)

    @cached_property
    def has_model(self) -> bool:
        return bool(self.workdir.models.current())

    @property
    def is_store_fresh(self) -> bool:
        return bool(self.snapshot and self.inputs.match(self.job, self.snapshot.manifest))

    @cached_property
    def _executor(self) -> Executor:
        return self.enter_context(Executor.for_job(self._given_job))

    @property
    def executor(self) -> Executor:
        if self.snapshot and not placement.fits_one_process(self.snapshot):
            self._executor.scale_out()
        return self._executor

    @cached_property
    def store(self) -> Store:
        store = Store(self.workdir, self.ingest(), self.executor, trusting=self._trusting)
        if not self.has_run("ingest"):
            store.verify()
        return store

    def ingest(self, *, then_train: bool = False) -> Snapshot:
        """Bring the store up to the tables, or wait for a command that does, and pin it."""
        if "ingest" not in self.entries:
            with self.lease.holding("store"):
                self.snapshot = Snapshot.current(self.workdir)
                if self.snapshot and self.is_store_fresh:
                    self.skip("ingest", ingestion.summary(self.snapshot))
                else:
                    plan = self._plan_ingest(then_train)
                    self.perform("ingest", lambda: self._ingest(plan))
                assert self.snapshot
                self.lease.pin(posixpath.basename(self.snapshot.folder), self.snapshot.manifest.id)
        assert self.snapshot
        return self.snapshot

    def _plan_ingest(self, then_train: bool) -> Plan:
        plan = make_plan(self.job, self.inputs, self.snapshot, to_learn=then_train or not self.has_model)
        ingestion.announce(self.workdir, self.inputs, plan)
        if sum(file.size for files in self.inputs.files.values() for file in files) > _SMALL_TABLES_BYTES:
            self.executor.scale_out()
        if then_train:
            launch.check_fit(self.executor, self.job.train.workers)
        return plan

    def _ingest(self, plan: Plan) -> Entry:
        try:
            if plan.base:
                Store(self.workdir, plan.base, self.executor).verify()
        except DamagedError:
            progress.say("The graph store is damaged, so all tables are read again")
            plan = make_plan(self.job, self.inputs, self.snapshot, extend=False, to_learn=False)
        self.snapshot = ingestion.ingest(self.job, self.workdir, self.inputs, plan, self.executor, self.run_id)
        read = {piece.url for found in plan.surveys.values() for piece in found.pieces}
        return ingestion.summary(self.snapshot) | {"files_read": len(read)}

    def catch_up(self) -> None:
        """Let go of the graph, if another command has ingested later tables meanwhile."""
        if Snapshot.current(self.workdir) != self.snapshot and self.inputs.have_changed(self.job):
            del self.entries["ingest"]
            for name in ("inputs", "store"):
                self.__dict__.pop(name, None)

    def has_run(self, stage: str) -> bool:
        return stage in self.entries and "skipped" not in self.entries[stage]

    def skip(self, stage: str, entry: Entry) -> None:
        self.entries[stage] = {"seconds": 0.0, "skipped": True, **entry}

    def timed(self, stage: str, work: Callable[[], Entry]) -> None:
        started = time.perf_counter()
        entry = work()
        self.entries[stage] = {"seconds": round(time.perf_counter() - started, 3), **entry}

    def perform(self, stage: str, work: Callable[[], Entry]) -> None:
        """`timed`, for a stage that runs tasks."""
        self.executor.regroup()  # Ray's own start is not the stage's
        self.timed(stage, work)
        if stage in ("train", "embed"):
            self.executor.metrics.save()
        progress.say(f"Finished {stage} in {self.entries[stage]['seconds']:.1f} s")
