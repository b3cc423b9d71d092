"""Giving a run id other rows, while LATEST names a whole run and no consumer is misled."""

from collections.abc import Callable
from functools import partial

from shardsage import progress, storage
from shardsage.publish.folders import Folder
from shardsage.publish.manifest import RunManifest
from shardsage.publish.run_ids import REPLACED, REPLACEMENT
from shardsage.runtime.executor import Executor
from shardsage.storage.workdir import Workdir


def retire_changes_since(workdir: Workdir, run_id: str) -> None:
    """A consumer that holds `run_id` may have either set of rows, so no table of changes may claim to fit."""
    for run in RunManifest.all(workdir):
        if run.changes and run.changes.since == run_id:
            changes = run.changes.model_copy(update={"since": run_id + REPLACED})
            retired = run.model_copy(update={"changes": changes})
            workdir.lease.commit(Folder.of_run(workdir, run.run).manifest, retired.to_bytes())


def swap_in(workdir: Workdir, executor: Executor, replacement: RunManifest) -> RunManifest:
    """Copy a complete replacement over the run that it is for."""
    run = replacement.model_copy(update={"run": replacement.run.removesuffix(REPLACEMENT)})
    progress.say(f"Replacing the run {run.run}")
    if workdir.runs.current() == run.run:
        workdir.runs.point_at(replacement.run)
    folder = Folder.of_run(workdir, run.run)
    folder.claim(run.inputs, run.files, run.changes.files if run.changes else (), run.predictions)
    pairs = list(zip(replacement.urls(workdir), run.urls(workdir), strict=True))
    executor.map("copying", partial(_copy, workdir.lease.check), pairs)
    folder.complete(run, run.urls(workdir))
    return run


def _copy(guard: Callable[[], None], pair: tuple[str, str]) -> None:
    with storage.writing(pair[1]) as draft, open(draft, "wb") as file:
        file.write(storage.read_bytes(pair[0]))
        guard()
