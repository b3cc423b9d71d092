"""Embed: write the parts, then the manifest, then LATEST. That order needs no rename."""

import re
from datetime import UTC, datetime
from typing import Any

from shardsage import storage
from shardsage.derive.store import Store
from shardsage.derive.views import message_edges
from shardsage.embed.manifest import RUN_MANIFEST, RunManifest
from shardsage.embed.passes import write_parts
from shardsage.errors import JobError
from shardsage.graph.snapshot import Snapshot
from shardsage.job import Job
from shardsage.model.card import Model, ModelCard
from shardsage.records import digest
from shardsage.workdir import Workdir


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
    workdir = store.workdir
    model = model.copied_to(workdir)
    card, inputs = model.card, inputs_of(job, store.snapshot, model.card)
    run_id = run_id or inputs
    folder, receipts_folder = workdir.runs.entry(run_id), store.folder("published", (run_id, inputs))
    _claim(folder, receipts_folder, inputs)

    edges = message_edges(store, weighted=card.architecture.weighted)
    files, computed = write_parts(job, store, model, edges, folder, receipts_folder)
    run = RunManifest(
        run=run_id,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=card.id,
        graph=store.snapshot.manifest.id,
        inputs=inputs,
        dim=card.architecture.dim,
        dtype=job.embed.dtype,
        neighbors=job.embed.neighbors,
        shards=store.layout.shards,
        id_salt=store.snapshot.manifest.id_salt,
        id_types={node_type.name: node_type.id_type for node_type in store.snapshot.manifest.node_types},
        rows=sum(receipt.rows for receipt in files.values()),
        files=files,
    )
    workdir.guard()
    run.write(f"{folder}/{RUN_MANIFEST}")
    finish(workdir, run, move_latest=True)
    store.prune()
    return summary(workdir, run) | {"computed": computed}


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
