"""Embed: write the parts, then the manifest, then LATEST. That order needs no rename."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from shardsage import storage
from shardsage.derive.store import Store
from shardsage.embed import passes
from shardsage.embed.manifest import RUN_MANIFEST, PartWriter, RunManifest, part_path
from shardsage.errors import JobError
from shardsage.graph.snapshot import Snapshot
from shardsage.job import Job
from shardsage.model.card import CARD, WEIGHTS, ModelCard
from shardsage.records import digest
from shardsage.workdir import Workdir


@dataclass(frozen=True)
class Model:
    folder: str
    card: ModelCard

    @staticmethod
    def find(url: str) -> "Model | None":
        """`url` is a model's folder, or a workdir for its current model."""
        shelf = Workdir(url).models
        folder = shelf.entry(current) if (current := shelf.current()) else url
        card = ModelCard.find(f"{folder}/{CARD}")
        return Model(folder, card) if card else None

    def copied_to(self, workdir: Workdir) -> "Model":
        """So that every host can read it, and a run's model stays beside the run."""
        folder = workdir.models.entry(self.card.id)
        if not storage.exists(f"{folder}/{CARD}"):
            for name in (WEIGHTS, CARD):
                storage.write_bytes(f"{folder}/{name}", storage.read_bytes(f"{self.folder}/{name}"))
        return Model(folder, ModelCard.read(f"{folder}/{CARD}"))


def check_run_id(run_id: str | None) -> None:
    if run_id is not None and (not re.fullmatch(r"[^\W_][\w.:+=-]{0,127}", run_id) or run_id == "LATEST"):
        raise JobError(
            f"'{run_id}' cannot be a run id. Start with a letter or digit, and go on with those and _ . : + = -"
        )


def inputs_of(job: Job, snapshot: Snapshot, card: ModelCard) -> str:
    return digest(snapshot.manifest.id, card.id, card.weights_checksum, job.embed, job.train.precision)


def published(job: Job, snapshot: Snapshot, card: ModelCard, run_id: str | None) -> RunManifest | None:
    """The complete run that already holds these embeddings. Refuses a run id that holds others."""
    workdir, inputs = Workdir(job.workdir), inputs_of(job, snapshot, card)
    if run_id is None:
        runs = (RunManifest.of(workdir, name) for name in (workdir.runs.current(), inputs))
        return next((run for run in runs if run and run.inputs == inputs), None)
    run = RunManifest.of(workdir, run_id)
    if run and run.inputs != inputs:
        raise JobError(
            f"The run '{run_id}' was already published from other tables, settings or another model. "
            "Choose another run id."
        )
    return run


def embed(job: Job, store: Store, model: Model, run_id: str | None) -> dict[str, Any]:
    workdir, layout, node_types = store.workdir, store.layout, store.snapshot.manifest.node_types
    names = model.card.transforms.names_in(store.snapshot)
    model = model.copied_to(workdir)
    card, inputs = model.card, inputs_of(job, store.snapshot, model.card)
    run_id = run_id or inputs
    folder, receipts_folder = workdir.runs.entry(run_id), store.folder("published", (run_id, inputs))
    _claim(folder, receipts_folder, inputs)

    labelled = [name for name, known_as in names.items() if card.labels and known_as == card.labels.node_type]
    labelled_parts = layout.parts_of(labelled[0]) if labelled else range(0)
    writer = PartWriter(
        folder, layout, {t.name: t.id_type for t in node_types}, job.embed.dtype, labelled_parts
    )
    rows = [count for node_type in node_types for count in node_type.rows]
    parts = [part for part in layout.parts if rows[part]]
    work = passes.last_pass(store, model.folder, card, job.embed.neighbors, job.train.precision, inputs)
    receipts, fresh = store.resume(
        "embedding", receipts_folder, partial(passes.published_part, work, writer), parts
    )

    run = RunManifest(
        run=run_id,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=card.id,
        graph=store.snapshot.manifest.id,
        inputs=inputs,
        dim=card.architecture.dim,
        dtype=job.embed.dtype,
        neighbors=job.embed.neighbors,
        rows=sum(receipt.rows for receipt in receipts),
        files={part_path(layout, part): receipt for part, receipt in zip(parts, receipts, strict=True)},
    )
    run.write(f"{folder}/{RUN_MANIFEST}")
    finish(workdir, run, move_latest=True)
    if work.scratch:
        store.discard(work.scratch)
    store.prune()
    return summary(workdir, run) | {"computed": sum(rows[part] for part in fresh)}


def _claim(folder: str, receipts_folder: str, inputs: str) -> None:
    """Mark the run as unfinished. Parts that an attempt with other inputs left there are deleted."""
    marker = f"{folder}/_unfinished"
    if not storage.exists(marker) and any(name[0] != "." for name in storage.children(folder)):
        raise JobError(f"{folder} holds files but no manifest. Move it away, or choose another run id.")
    if not (storage.exists(marker) and storage.read_bytes(marker) == inputs.encode()):
        storage.remove(receipts_folder)
        for name in set(storage.children(folder)) - {"_unfinished"}:
            storage.remove(f"{folder}/{name}")
        storage.write_bytes(marker, inputs.encode())


def finish(workdir: Workdir, run: RunManifest, *, move_latest: bool) -> None:
    """Point LATEST at a complete run, if asked or if a crash came between its manifest and LATEST."""
    marker = f"{workdir.runs.entry(run.run)}/_unfinished"
    if (move_latest or storage.exists(marker)) and workdir.runs.current() != run.run:
        workdir.runs.point_at(run.run)
    storage.remove(marker)


def summary(workdir: Workdir, run: RunManifest) -> dict[str, Any]:
    path = workdir.runs.entry(run.run)
    return {"run": run.run, "path": path, "model": run.model, "rows": run.rows, "dim": run.dim, "computed": 0}
