"""Embed: decide whether the run is needed, compute it, check it, and publish it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.infer.fingerprints import take_fingerprints
from shardsage.infer.only import Listing, write_listed
from shardsage.infer.passes import Inference
from shardsage.infer.since import Since
from shardsage.infer.writing import Writer, whole_part, write_parts
from shardsage.job import Job
from shardsage.nn.card import Model, ModelCard
from shardsage.publish import checks, publishing, retention
from shardsage.publish.manifest import Changes, RunManifest
from shardsage.storage.records import Outcome, digest
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store
from shardsage.store.snapshot import Snapshot


def settings_of(job: Job, card: ModelCard) -> str:
    return digest(card.id, card.weights_checksum, job.embed, job.train.precision)


def inputs_of(job: Job, snapshot: Snapshot, card: ModelCard) -> str:
    return digest(snapshot.manifest.id, settings_of(job, card))


@dataclass(frozen=True)
class Request:
    run_id: str | None = None
    model: str | None = None  # a URL
    only: str | None = None  # a URL
    since: str | None = None
    replace: bool = False
    latest: bool = False  # move LATEST even to a backfill

    def __post_init__(self) -> None:
        publishing.check_run_id(self.run_id)
        publishing.check_run_id(None if self.since == "LATEST" else self.since)
        if self.only and (self.since or self.latest):
            raise JobError(
                "--only makes a run of its own that never becomes LATEST. Leave out --since and --latest."
            )


class Embedding:
    """One request, from the workdir as it is."""

    def __init__(self, job: Job, workdir: Workdir, request: Request) -> None:
        self._job, self._workdir, self._request = job, workdir, request
        if not (model := Model.find(request.model or workdir.url)):
            advice = (
                "--model names a model's folder or a workdir"
                if request.model
                else "Run `shardsage train` first"
            )
            raise JobError(f"There is no trained model in {request.model or workdir.url}. {advice}.")
        self.model, self._settings = model, settings_of(job, model.card)
        self._listing = Listing.read(job, request.only) if request.only else None
        self._latest = RunManifest.of(workdir, workdir.runs.current())
        self._named = RunManifest.of(workdir, request.run_id)
        self._earlier = self._find_earlier(request.since)
        if self._listing and request.run_id and request.run_id == workdir.runs.current():
            raise JobError(f"The run '{request.run_id}' is LATEST, so --only cannot take its id.")

    def _find_earlier(self, since: str | None) -> RunManifest | None:
        """`--since LATEST` is fine on the first night too."""
        earlier = (
            self._latest if since == "LATEST" else RunManifest.named(self._workdir, since) if since else None
        )
        if earlier and earlier.partial:
            raise JobError(f"--since: the run {earlier.run} holds listed nodes only.")
        return earlier

    def _inputs(self, snapshot: Snapshot) -> str:
        inputs = inputs_of(self._job, snapshot, self.model.card)
        return digest(inputs, self._listing.digest) if self._listing else inputs

    def from_tables(self, tables: str) -> RunManifest | None:
        """The named run, if it came from these very files. They then need no ingest."""
        run = self._named
        same = (
            run
            and not (self._listing or run.partial)
            and (run.tables, run.settings) == (tables, self._settings)
        )
        return run if same and not self._request.replace else None

    def from_graph(self, snapshot: Snapshot) -> RunManifest | None:
        """The complete run that already holds these embeddings. Refuses a run id that holds others."""
        inputs, run = self._inputs(snapshot), self._named
        if self._request.run_id is None:
            runs = (self._latest, RunManifest.of(self._workdir, self._default_id(inputs)))
            return next((run for run in runs if run and run.inputs == inputs), None)
        if (
            run
            and self._request.replace
            and not (run.inputs == inputs and retention.is_sound(self._workdir, run))
        ):
            return None
        if run and run.inputs != inputs:
            raise JobError(
                f"The run '{run.run}' was already published from other tables, settings or another model. "
                "Choose another run id, or pass --replace."
            )
        return run

    def _default_id(self, inputs: str) -> str:
        return f"only-{inputs}" if self._listing else inputs

    def _moves_latest(self, run_id: str) -> bool:
        latest = self._latest.run if self._latest else None
        return not self._listing and (self._request.latest or not publishing.is_backfill(run_id, latest))

    def repeat(self, run: RunManifest) -> dict[str, Any]:
        """For a run that is complete. Its id, given again, does not undo a rollback."""
        asked = (
            self._request.latest or not self._request.run_id or publishing.is_unannounced(self._workdir, run)
        )
        if moves := asked and self._moves_latest(run.run):
            self._check_counts(run.counts, run.run)
        publishing.announce(self._workdir, run, move_latest=moves)
        return summary(self._workdir, run)

    def check(self, snapshot: Snapshot) -> None:
        """What can be refused before any work."""
        self.model.card.transforms.names_in(snapshot)
        self._check_counts(snapshot.counts, self._request.run_id or "")

    def _check_counts(self, counts: dict[str, int], run_id: str) -> None:
        if self._latest and self._moves_latest(run_id):
            checks.check_counts(self._job.publish, counts, self._latest)

    def run(self, store: Store) -> dict[str, Any]:
        workdir, inputs = self._workdir, self._inputs(store.snapshot)
        run_id = self._request.run_id or self._default_id(inputs)
        spare = RunManifest.of(workdir, publishing.stand_in(run_id))  # a crash may have left one
        if spare and spare.inputs == inputs:
            run, computed = spare, 0
        else:
            if spare and self._named:
                self._drop(spare)
            run, computed = self._make(store, publishing.stand_in(run_id) if self._named else run_id, inputs)
        moves = self._moves_latest(run_id)
        if run.run != run_id:
            run = publishing.swap_in(workdir, store.cluster, run)
        publishing.announce(workdir, run, move_latest=moves)
        if not run.partial:
            store.prune()
            if not moves:
                progress.say(f"{run_id} is a backfill, so LATEST stays. --latest would move it")
            elif self._job.publish.keep:
                retention.prune(workdir, self._job.publish.keep)
        return summary(workdir, run) | {"computed": computed}

    def _drop(self, spare: RunManifest) -> None:
        if self._named and self._workdir.runs.current() == spare.run:
            self._workdir.runs.point_at(self._named.run)
            self._latest = self._named
        retention.delete_run(self._workdir, spare)

    def _make(self, store: Store, name: str, inputs: str) -> tuple[RunManifest, int]:
        """Write a run up to its manifest. Also returns the number of rows computed now."""
        workdir, model = self._workdir, self.model.copied_to(self._workdir)
        listed = self._listing.find(store) if self._listing else None
        folder, receipts = workdir.runs.entry(name), store.folder("published", (name, inputs))
        if not publishing.claim(workdir, name, digest(inputs, self._earlier and self._earlier.run)):
            storage.remove(receipts)
        inference = Inference(self._job, store, model)
        writer = Writer.of(inference, folder)
        if listed:
            written, changes = write_listed(inference, writer, listed), None
        else:
            written, changes = self._write_all(inference, writer, name, inputs, receipts)
        files = {url.removeprefix(f"{folder}/"): r for outcome in written for url, r in outcome.files.items()}
        run = self._manifest(store.snapshot, name=name, inputs=inputs, files=files, changes=changes)
        if not run.partial:
            checks.check_vectors(
                self._job.publish, workdir, run, self._latest if self._moves_latest(name) else None
            )
        publishing.complete(workdir, run)
        return run, sum(outcome.count for outcome in written if not outcome.reused)

    def _write_all(
        self, inference: Inference, writer: Writer, name: str, inputs: str, receipts: str
    ) -> tuple[list[Outcome], Changes | None]:
        prints = take_fingerprints(inference, inputs)
        if not (self._earlier and Since.fits(inference.store, self._earlier)):
            return write_parts(inference, partial(whole_part, writer), receipts), None
        since = Since(inference.store, self._earlier, self._settings, prints, name)
        return since.write(inference, writer, receipts), since.changes()

    def _manifest(self, snapshot: Snapshot, *, name: str, **own: Any) -> RunManifest:
        card, latest = self.model.card, self._latest
        replaces_latest = latest and publishing.stand_in(latest.run) == name
        return RunManifest(
            run=name,
            created=datetime.now(UTC).isoformat(timespec="milliseconds"),
            model=card.id,
            previous=latest and (latest.previous if replaces_latest else latest.run),
            space_changed=bool(latest and latest.model != card.id),
            partial=bool(self._listing),
            graph=snapshot.manifest.id,
            settings=self._settings,
            tables=snapshot.manifest.inputs,
            dim=card.architecture.dim,
            dtype=self._job.embed.dtype,
            neighbors=self._job.embed.neighbors,
            shards=snapshot.manifest.shards,
            id_salt=snapshot.manifest.id_salt,
            id_types=snapshot.id_types,
            counts=snapshot.counts,
            rows=sum(receipt.rows for receipt in own["files"].values()),
            **own,
        )


def summary(workdir: Workdir, run: RunManifest) -> dict[str, Any]:
    entry = {"run": run.run, "path": workdir.runs.entry(run.run), "model": run.model, "rows": run.rows}
    entry |= {"dim": run.dim, "computed": 0, "latest": workdir.runs.current() == run.run}
    entry |= {"space_changed": run.space_changed}
    return entry | ({"changes": workdir.changes(run.run), "changed": run.changes.rows} if run.changes else {})
