"""Publish: decide whether a run is needed, have its rows written, check them, and move LATEST."""

import posixpath
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from shardsage import progress, storage
from shardsage.errors import DamagedError, JobError
from shardsage.job import Job
from shardsage.nn.backend import Backend
from shardsage.nn.card import Model, ModelCard
from shardsage.publish import checks, latest, retention
from shardsage.publish.folders import Folder
from shardsage.publish.manifest import Changes, RunManifest, part_path
from shardsage.publish.replacement import retire_changes_since, swap_in
from shardsage.publish.request import Draft, Request, Rows, Written
from shardsage.publish.run_ids import REPLACED, REPLACEMENT, is_backfill
from shardsage.publish.verification import is_sound, verify
from shardsage.storage.records import digest
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store
from shardsage.store.snapshot import Snapshot


def settings_of(job: Job, card: ModelCard) -> str:
    return digest(card.id, *card.checksums.values(), job.embed, job.train.precision, *Backend.of(job).identity)


def inputs_of(job: Job, snapshot: Snapshot, card: ModelCard) -> str:
    return digest(snapshot.manifest.id, settings_of(job, card))


class Publication:
    """One request, from the workdir as it is. The caller holds the role `publish`."""

    def __init__(self, job: Job, workdir: Workdir, request: Request, model: Model, listing: str | None) -> None:
        """`listing` is a digest of the ids of `--only`."""
        self._job, self._workdir, self._request, self._listing = job, workdir, request, listing
        self._card, self._settings = model.card, settings_of(job, model.card)
        self._latest_id = workdir.runs.current()
        self._latest = RunManifest.whole(workdir, self._latest_id)
        self._named = (RunManifest.whole if request.replace else RunManifest.of)(workdir, request.run_id)
        self._earlier = self._find_earlier(request.since) if request.since else None
        if listing and request.run_id and request.run_id == self._latest_id:
            raise JobError(f"The run '{request.run_id}' is LATEST, so --only cannot take its id.")

    def _find_earlier(self, since: str) -> RunManifest | None:
        if since == "LATEST":  # which is fine on the first night too
            return self._latest
        try:
            earlier = RunManifest.named(self._workdir, since)
        except DamagedError:
            progress.say(f"The manifest of the run {since} is damaged, so every node is embedded")
            return None
        if earlier.partial:
            raise JobError(f"--since: the run {earlier.run} holds listed nodes only.")
        return earlier

    def _inputs(self, snapshot: Snapshot) -> str:
        inputs = inputs_of(self._job, snapshot, self._card)
        return digest(inputs, self._listing) if self._listing else inputs

    def _run_id(self, inputs: str) -> str:
        return self._request.run_id or (f"only-{inputs}" if self._listing else inputs)

    @property
    def _moves_latest(self) -> bool:
        is_late = is_backfill(self._request.run_id, self._latest_id)
        return not self._listing and (self._request.latest or not is_late)

    def check_counts(self, counts: dict[str, int]) -> list[str]:
        return checks.check_counts(self._job.publish, self._workdir, counts) if self._moves_latest else []

    def from_tables(self, tables: str) -> RunManifest | None:
        """The named run, if it came from these very files. They then need no ingest."""
        if not (run := self._named) or self._listing or run.partial or self._request.replace:
            return None
        return run if (run.tables, run.settings) == (tables, self._settings) else None

    def from_graph(self, snapshot: Snapshot) -> RunManifest | None:
        """The complete run that already holds these embeddings. Refuses a run id that holds others."""
        inputs, run = self._inputs(snapshot), self._named
        if self._request.run_id is None:
            if self._latest and self._latest.inputs == inputs:
                return self._latest
            run = RunManifest.of(self._workdir, self._run_id(inputs))
        elif self._request.replace:
            return run if run and run.inputs == inputs and is_sound(self._workdir, run) else None
        if run and run.inputs != inputs:
            raise JobError(
                f"The run '{run.run}' was already published from other tables, settings or another model. "
                f"Choose another run id, or run `shardsage embed --run-id {run.run} --replace`."
            )
        return run

    def repeat(self, run: RunManifest) -> dict[str, Any]:
        """For a run that is complete. Its id, given again, does not undo a rollback."""
        crashed = storage.exists(Folder.of_run(self._workdir, run.run).marker)  # before LATEST had moved
        moves = (self._request.latest or not self._request.run_id or crashed) and self._moves_latest
        if moves and run.run != self._latest_id:
            self.check_counts(run.counts)
            verify(self._workdir, run)
        self._announce(run, moves)
        return summary(self._workdir, run)

    def publish(self, store: Store, rows: Rows) -> dict[str, Any]:
        workdir, inputs = self._workdir, self._inputs(store.snapshot)
        run_id = self._run_id(inputs)
        replacement = RunManifest.whole(workdir, run_id + REPLACEMENT)
        if replacement and replacement.inputs == inputs:  # a crash came during the swap
            run, computed = replacement, 0
        else:
            run, computed = self._make(store, rows, self._free_name(run_id), inputs)
        if run.republished:
            retire_changes_since(workdir, run_id)
        if run.run != run_id:
            run = swap_in(workdir, store.executor, run)
        self._announce(run, self._moves_latest)
        if not run.partial:
            store.prune()
            if not self._moves_latest:
                progress.say(f"{run_id} is a backfill, so LATEST stays. --latest would move it")
            elif self._job.publish.keep:
                retention.prune_runs(workdir, self._job.publish.keep)
        return summary(workdir, run) | {"computed": computed}

    def _free_name(self, run_id: str) -> str:
        """The run's own, unless a complete run has that. LATEST never names the result."""
        if not storage.exists((folder := Folder.of_run(self._workdir, run_id)).manifest):
            return run_id
        if not self._request.replace:
            raise JobError(f"{folder.url} is a copy of another run. Choose another run id.")
        if self._latest_id == run_id + REPLACEMENT:  # an earlier swap was cut short
            self._workdir.runs.point_at(run_id)
            self._latest_id, self._latest = run_id, self._named
        if self._earlier and self._earlier.run == run_id + REPLACEMENT:
            self._earlier = self._named
        return run_id + REPLACEMENT

    def _make(self, store: Store, rows: Rows, name: str, inputs: str) -> tuple[RunManifest, int]:
        """Write a run up to its manifest. Also returns the number of rows computed now."""
        workdir, earlier = self._workdir, self._earlier
        if earlier and not earlier.is_cut_like(store.snapshot):
            progress.say(f"The run {earlier.run} has other shards or ids, so every node is embedded")
            earlier = None
        changes = [part_path(store.layout, part) for part in store.layout.parts] if earlier else []
        folder, outcomes = Folder.of_run(workdir, name), store.folder("published", (name, inputs))
        if name.endswith(REPLACEMENT):
            Folder.of_run(workdir, self._run_id(inputs)).check_free(rows.paths, changes, rows.prediction_paths)
        attempt = digest(inputs, earlier and (earlier.run, earlier.inputs))
        if not folder.claim(attempt, rows.paths, changes, rows.prediction_paths):
            workdir.clear(outcomes)
        draft = Draft(
            folder.url,
            workdir.predictions(name),
            workdir.changes(name),
            outcomes,
            inputs,
            self._settings,
            earlier,
        )
        written = rows.write(draft)
        if written.changes is None:
            workdir.delete((f"{draft.changes}/{path}" for path in changes), workdir.url)
        run = self._checked(self._manifest(store.snapshot, name, inputs, written))
        folder.complete(run, run.urls(workdir))
        return run, written.computed

    def _checked(self, run: RunManifest) -> RunManifest:
        if run.partial:
            return run
        before = self._latest if self._moves_latest else None
        unchecked = self.check_counts(run.counts)
        of_vectors, moved = checks.check_vectors(self._job.publish, self._workdir, run, before)
        unchecked += of_vectors
        for sentence in unchecked:
            progress.say(sentence)
        return run.model_copy(update={"unchecked": unchecked, "moved": moved})

    def _manifest(self, snapshot: Snapshot, name: str, inputs: str, written: Written) -> RunManifest:
        run_id, before, changes = self._run_id(inputs), self._latest, None
        previous = self._latest_id and self._latest_id.removesuffix(REPLACEMENT)
        if (earlier := self._earlier) and written.changes is not None:
            is_ambiguous = earlier.republished or earlier.run.removesuffix(REPLACEMENT) == run_id
            since, rows = earlier.run + REPLACED * is_ambiguous, sum(f.rows for f in written.changes.values())
            changes = Changes(since=since, rows=rows, files=written.changes)
        return RunManifest(
            run=name,
            created=datetime.now(UTC).isoformat(timespec="milliseconds"),
            model=self._card.id,
            previous=(before and before.previous) if previous == run_id else previous,
            space_changed=bool(previous and (not before or before.model != self._card.id)),
            partial=bool(self._listing),
            republished=self._is_republished(name, inputs),
            changes=changes,
            graph=snapshot.manifest.id,
            inputs=inputs,
            settings=self._settings,
            tables=snapshot.manifest.inputs,
            dim=self._card.architecture.dim,
            dtype=self._job.embed.dtype,
            neighbors=self._job.embed.neighbors,
            shards=snapshot.manifest.shards,
            id_salt=snapshot.manifest.id_salt,
            id_types=snapshot.id_types,
            counts=snapshot.counts,
            rows=sum(file.rows for file in written.files.values()),
            files=written.files,
            predictions=written.predictions,
        )

    def _is_republished(self, name: str, inputs: str) -> bool:
        if self._named:
            return self._named.republished or self._named.inputs != inputs
        return name.endswith(REPLACEMENT) or (name != inputs and name in latest.history(self._workdir))

    def _announce(self, run: RunManifest, moves_latest: bool) -> None:
        workdir, replacement = self._workdir, run.run + REPLACEMENT
        if moves_latest or workdir.runs.current() == replacement:
            latest.move_latest(workdir, run.run)
        Folder.of_run(workdir, run.run).settle()
        Folder.of_run(workdir, replacement).delete()


def summary(workdir: Workdir, run: RunManifest) -> dict[str, Any]:
    entry = {"run": run.run, "path": workdir.runs.entry(run.run), "model": run.model, "rows": run.rows}
    entry |= {"dim": run.dim, "computed": 0, "latest": workdir.runs.current() == run.run}
    entry |= {"space_changed": run.space_changed, "moved": run.moved, "unchecked": run.unchecked}
    if run.predictions:
        predicted = Counter[str]()
        for path, file in run.predictions.items():
            predicted[posixpath.dirname(path)] += file.rows
        entry |= {"predictions": workdir.predictions(run.run), "predicted": dict(predicted)}
    return entry | ({"changes": workdir.changes(run.run), "changed": run.changes.rows} if run.changes else {})
