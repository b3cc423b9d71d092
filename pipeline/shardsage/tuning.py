"""`tune` in outline: which workdir each candidate trains in."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from shardsage.command import Command
from shardsage.ingest.inputs import settings_of_tables
from shardsage.job import Job
from shardsage.job.grid import Candidate
from shardsage.storage.lease import Lease
from shardsage.storage.workdir import Workdir
from shardsage.train.tuning import Tuning


def tune(job: Job, candidates: list[Candidate], run_id: str | None) -> dict[str, Any]:
    tuning = Tuning()
    for own, group in _by_tables(job, candidates):
        with ExitStack() as stack:
            if own.workdir != job.workdir:  # so that no prune deletes it meanwhile
                stack.enter_context(Lease(job.workdir)).take("train")
            command = stack.enter_context(Command(own, writes=True, run_id=run_id))
            command.lease.take("train")
            if left := tuning.take_finished(group, command.workdir, command.ingest(then_train=True)):
                tuning.train(left, command.store, run_id)
    return tuning.ranking()


def _by_tables(job: Job, candidates: list[Candidate]) -> Iterator[tuple[Job, list[Candidate]]]:
    """Those that read other columns get a workdir of their own, as serving reads the job's graph store."""
    groups: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(settings_of_tables(candidate.job), []).append(candidate)
    for tables, group in groups.items():
        workdir = (
            job.workdir if tables == settings_of_tables(job) else f"{Workdir(job.workdir).tuning}/{tables}"
        )
        yield group[0].job.model_copy(update={"workdir": workdir}), group
