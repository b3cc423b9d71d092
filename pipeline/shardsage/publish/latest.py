"""Moving LATEST, forwards and back, and remembering where it has been."""

from contextlib import suppress
from typing import Any, Literal

from shardsage.errors import DamagedError, JobError
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest
from shardsage.publish.run_ids import REPLACEMENT, is_backfill
from shardsage.publish.verification import verify
from shardsage.storage.records import Record
from shardsage.storage.workdir import Workdir

_REMEMBERED = 10_000


class _History(Record):
    version: Literal[1] = 1
    runs: list[str] = []


def history(workdir: Workdir) -> list[str]:
    """The runs that readers have been sent to, the latest first."""
    current, recorded = workdir.runs.current(), _History.find_whole(workdir.history) or _History()
    run = RunManifest.whole(workdir, current)
    names = filter(None, (current, *recorded.runs, run.previous if run else None))
    return list(dict.fromkeys(name.removesuffix(REPLACEMENT) for name in names))


def move_latest(workdir: Workdir, name: str) -> None:
    if workdir.runs.current() != name:
        with suppress(OSError):  # a rollback has to work on a full disk
            workdir.lease.commit(workdir.history, _History(runs=history(workdir)[:_REMEMBERED]).to_bytes())
        workdir.runs.point_at(name)


def is_rolled_back(workdir: Workdir, latest: RunManifest) -> bool:
    """Whether a later run could have been LATEST."""
    later = (run for run in RunManifest.all(workdir) if run.created > latest.created and not run.partial)
    return any(not is_backfill(run.run, latest.run) for run in later)


def roll_back(workdir: Workdir, name: str | None, *, with_model: bool) -> dict[str, Any]:
    workdir.lease.take("publish")
    run = RunManifest.named(workdir, name or _before_latest(workdir))
    if run.partial:
        raise JobError(f"The run {run.run} holds listed nodes only, so it cannot be LATEST.")
    if with_model and not Model.find(workdir.models.entry(run.model)):
        raise JobError(f"The model {run.model}, which made the run {run.run}, is gone. Leave out --with-model.")
    entry, before = verify(workdir, run), workdir.runs.current()
    if with_model:
        workdir.models.point_at(run.model)
    move_latest(workdir, run.run)
    return entry | {"from": before, "model": run.model, "current_model": workdir.models.current()}


def _before_latest(workdir: Workdir) -> str:
    try:
        name = RunManifest.named(workdir).previous
    except DamagedError:
        name = next(iter(history(workdir)[1:]), None)
    if not name:
        raise JobError("The latest run has none before it. Name the run to go back to.")
    return name
