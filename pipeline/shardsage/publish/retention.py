"""Looking after published runs: going back to one, checking one, and deleting old ones."""

import posixpath
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardsage import storage
from shardsage.errors import DamagedError, JobError
from shardsage.nn.card import CARD, ROSTER, WEIGHTS, Model
from shardsage.publish.manifest import RUN_MANIFEST, RunManifest, date_in
from shardsage.storage.records import FileChecksum
from shardsage.storage.workdir import Workdir

UNFINISHED = "_unfinished"


def marker_of(workdir: Workdir, name: str) -> str:
    return f"{workdir.runs.entry(name)}/{UNFINISHED}"


def verify(workdir: Workdir, run: RunManifest) -> dict[str, Any]:
    """Read every byte from the storage itself. A stray part would give a reader of the folder extra rows."""
    files, folder = run.urls(workdir), workdir.runs.entry(run.run)
    if model := Model.find(workdir.models.entry(run.model)):
        files[f"{model.folder}/{WEIGHTS}"] = FileChecksum(rows=0, bytes=0, checksum=model.card.weights_checksum)
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda url: storage.is_intact(url, files[url].checksum, afresh=True), files)
        problems = [
            f"{url} is missing or damaged" for url, whole in zip(files, found, strict=True) if not whole
        ]
    held = (file.url for name in run.id_types for file in storage.table_files(f"{folder}/{name}"))
    paths = ("/".join(url.split("/")[-2:]) for url in held)
    problems += [f"{folder}/{path} is not in the manifest" for path in paths if path not in run.files]
    if problems:
        more = f"; and {len(problems) - 3:,} more" if len(problems) > 3 else ""
        raise DamagedError(f"The run {run.run} is not as it was published: {'; '.join(problems[:3])}{more}.")
    return {"run": run.run, "path": folder, "files": len(files), "rows": run.rows}


def is_sound(workdir: Workdir, run: RunManifest) -> bool:
    return all(receipt.is_whole(url) for url, receipt in run.urls(workdir).items())


def roll_back(workdir: Workdir, name: str | None, *, with_model: bool) -> dict[str, Any]:
    if not (name := name or RunManifest.named(workdir, workdir.runs.pointer).previous):
        raise JobError("The latest run has none before it. Name the run to go back to.")
    run = RunManifest.named(workdir, name)
    if run.partial:
        raise JobError(f"The run {run.run} holds listed nodes only, so it cannot be LATEST.")
    if with_model and not Model.find(workdir.models.entry(run.model)):
        raise JobError(f"The model {run.model}, which made the run {run.run}, is gone from the workdir.")
    entry, before = verify(workdir, run), workdir.runs.current()
    if with_model:
        workdir.models.point_at(run.model)
    workdir.runs.point_at(run.run)
    return entry | {"from": before, "model": run.model, "current_model": workdir.models.current()}


def prune(workdir: Workdir, keep: int | None, *, models: bool = False) -> dict[str, Any]:
    """Delete what killed jobs left and, if asked, old runs and unused models. The caller holds the lease."""
    workdir.guard()
    found = {name: RunManifest.of(workdir, name) for name in workdir.runs.names()}
    abandoned = [n for n, run in found.items() if not run and storage.exists(marker_of(workdir, n))]
    runs = sorted(filter(None, found.values()), key=_age, reverse=True)
    old = [
        run
        for partial in (False, True)
        for run in [r for r in runs if r.partial == partial][keep or len(runs) :]
    ]
    old = [run for run in old if run.run != workdir.runs.current()]
    kept = [run for run in runs if run not in old]
    used = {workdir.models.current(), *(run.model for run in kept)}
    unused = [
        m for m in workdir.models.names() if models and m not in used and Model.find(workdir.models.entry(m))
    ]
    for name in abandoned:
        delete_unfinished(workdir, name)
    for run in old:
        delete_run(workdir, run)
    for name in unused:
        _delete(
            [f"{workdir.models.entry(name)}/{file}" for file in (CARD, WEIGHTS, ROSTER)],
            workdir.models.url,
        )
        storage.remove(workdir.verdict(name))
    for name in set(storage.children(workdir.fingerprints)) - {run.inputs for run in kept}:
        storage.remove(f"{workdir.fingerprints}/{name}")
    storage.remove(workdir.scratch)
    return {
        "runs": [run.run for run in old],
        "unfinished": abandoned,
        "models": unused,
        "kept": [r.run for r in kept],
    }


def _age(run: RunManifest) -> tuple[str, str]:
    """A backfill is as old as its date, so it pushes out no later run."""
    return date_in(run.run) or date_in(run.created), run.created


def delete_run(workdir: Workdir, run: RunManifest) -> None:
    """It first becomes an unfinished run, so that a crash leaves none that looks complete."""
    workdir.guard()
    storage.write_bytes(marker_of(workdir, run.run), b"")
    storage.remove(f"{workdir.runs.entry(run.run)}/{RUN_MANIFEST}")
    delete_unfinished(workdir, run.run)


def delete_unfinished(workdir: Workdir, name: str) -> None:
    """Only files with shardsage's own names go. Any other keeps its folder."""
    for directory in (workdir.changes(name), workdir.recommendations(name), workdir.runs.entry(name)):
        folders = [f"{directory}/{child}" for child in storage.children(directory) if child != UNFINISHED]
        own = [f"{folder}/{file}" for folder in folders for file in storage.children(folder) if _is_own(file)]
        _delete(own, posixpath.dirname(directory))
        for folder in folders:
            storage.remove_if_empty(folder)
    _delete([workdir.evaluation(name), workdir.report(name)], workdir.url)
    _delete([marker_of(workdir, name)], workdir.runs.url)


def _is_own(name: str) -> bool:
    is_part = name.startswith("part-") and name[5:10].isdigit() and name[10:] == ".parquet"
    return is_part or name == RUN_MANIFEST or (name.startswith(".") and name.endswith(".draft"))


def _delete(urls: Iterable[str], root: str) -> None:
    """With the folders below `root` that this leaves empty."""
    for url in urls:
        storage.remove(url)
        while (url := posixpath.dirname(url)) != root and storage.remove_if_empty(url):
            pass
