"""The stages in outline: which role each holds, when it is skipped, and what it hands to the next."""

from dataclasses import replace
from typing import Any, Literal

from shardsage import progress, storage
from shardsage.command import Command, Entry
from shardsage.errors import JobError
from shardsage.infer.only import Listing
from shardsage.infer.rotation import keep_space
from shardsage.infer.stage import Embedding
from shardsage.ingest import stage as ingestion
from shardsage.nn.card import Model, ModelCard
from shardsage.publish import stage as publishing
from shardsage.publish.checks import check_counts
from shardsage.publish.folders import is_report
from shardsage.publish.latest import is_rolled_back
from shardsage.publish.manifest import RunManifest
from shardsage.publish.models import check_reads, model_at
from shardsage.publish.request import Request
from shardsage.report import evaluation
from shardsage.storage.records import Record
from shardsage.train import stage as training

_STAGES = ("ingest", "train", "embed", "evaluate")


class _Timings(Record):
    version: Literal[1] = 1
    seconds: dict[str, float] = {}


class Session(Command):
    def run(self) -> None:
        self.train(to_publish=True)
        self.lease.take("publish", wait=self.has_run("train"))
        self.catch_up()  # or this would undo a nightly job that ran during training
        model = training.model_to_publish(self.workdir, self.entries["train"], self.run_id)
        self.embed(Request(self.run_id, model))
        self.evaluate(self.entries["embed"]["run"])

    def train(self, *, to_publish: bool = False) -> None:
        self.lease.take("train")
        night = training.Night(self.run_id, self.workdir.runs.current())
        snapshot = self.ingest(then_train=True)
        if to_publish:  # so that a half-delivered table makes no model either
            check_counts(self.job.publish, self.workdir, snapshot.counts, self.run_id)
        if model := training.trained(self.job, snapshot):
            self.skip("train", training.promote(self.job, self.workdir, model, night, lambda: self.store))
        else:
            self.perform("train", lambda: training.train(self.job, self.store, night, self._keep_space))

    def _keep_space(self, model: Model) -> ModelCard:
        return keep_space(self.job, self.store, model)

    def embed(self, request: Request) -> None:
        self.lease.take("publish")
        request = request if request.run_id or request.only else replace(request, run_id=self.run_id)
        model, self.has_model = model_at(self.workdir, request.model), True
        listing = Listing.read(self.job, request.only) if request.only else None
        listed = listing.digest if listing else None
        publication = publishing.Publication(self.job, self.workdir, request, model, listed)
        if run := publication.from_tables(self.inputs.digest) or publication.from_graph(self.ingest()):
            self.skip("embed", publication.repeat(run))
            return
        check_reads(model, self.ingest())
        publication.check_counts(self.ingest().counts)
        self.perform(
            "embed", lambda: publication.publish(self.store, Embedding(self.job, self.store, model, listing))
        )

    def evaluate(self, run_id: str = "LATEST") -> None:
        run = self._run_and_store(run_id)
        if scores := evaluation.evaluated(self.job, run):
            self.skip("evaluate", scores)
        elif self.ingest().manifest.id == run.graph:
            self.perform("evaluate", lambda: evaluation.evaluate(self.job, self.store, run))
        else:
            raise JobError(
                f"LATEST was rolled back to the run {run.run}, which has no evaluation, and the tables have "
                "changed since. Put back the tables that it was made from, and evaluate again."
            )

    def recommend(self, **options: Any) -> None:
        from shardsage.serve import recommend  # only this verb and the next load FAISS

        run = self._run_and_store("LATEST")
        request = recommend.Request.of(self.job, run, **options)
        if done := recommend.recommended(self.workdir, run, request):
            self.skip("recommend", done)
        else:
            self.perform("recommend", lambda: recommend.recommend(self.store, run, request))

    def similar(self, node: str | int, node_type: str | None, among: str | None, k: int) -> None:
        from shardsage.serve.similar import similar

        run = RunManifest.named(self.workdir)
        self.timed("similar", lambda: similar(self.job, run, node, node_type, among, k, lambda: self.executor))

    def _run_and_store(self, run_id: str) -> RunManifest:
        """A run, with its tables in the store. After a rollback they may be gone, and `embed` would undo it."""
        self.lease.take("publish")
        run = RunManifest.named(self.workdir, run_id)
        has_moved_on = not self.snapshot or self.snapshot.manifest.id != run.graph
        if self.is_dated and has_moved_on and is_rolled_back(self.workdir, run):
            self.run_id = run.run
        if self.ingest().manifest.id != run.graph and not is_rolled_back(self.workdir, run):
            raise JobError("The tables have changed since the latest embeddings. Run `shardsage embed` first.")
        return run

    def report(self) -> None:
        """After the stages, if they made or scored a complete run."""
        if not (ran := {stage: self.entries[stage] for stage in _STAGES if self.has_run(stage)}):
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

    def status(self) -> dict[str, Entry]:
        """What the workdir holds, and whether `run` would leave it as it is."""
        job, workdir, snapshot = self.job, self.workdir, self.snapshot
        model, run = Model.find(workdir.url), RunManifest.latest(workdir)
        held = {
            "ingest": snapshot and ingestion.summary(snapshot),
            "train": model and training.summary(workdir, model.card),
            "embed": run and publishing.summary(workdir, run),
            "evaluate": run and evaluation.evaluated(job, run),
        }
        fresh = {"ingest": self.is_store_fresh}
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
