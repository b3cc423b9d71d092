"""What `embed` is asked for, and the two sides of writing a run: where its rows go, and what came of it."""

from dataclasses import dataclass
from typing import Protocol

from shardsage import progress
from shardsage.errors import JobError
from shardsage.publish.manifest import RunManifest
from shardsage.publish.run_ids import check_run_id
from shardsage.storage.records import FileChecksum


@dataclass(frozen=True)
class Request:
    run_id: str | None = None
    model: str | None = None  # a URL
    only: str | None = None  # a URL
    since: str | None = None
    replace: bool = False
    latest: bool = False  # move LATEST even to a backfill

    def __post_init__(self) -> None:
        check_run_id(self.run_id)
        if self.run_id and ":" in self.run_id:  # Hadoop's paths take what stands before one for a scheme
            without = self.run_id.replace(":", "")
            progress.say(f"Spark's globs fail on a run id with a colon. If Spark reads the runs, use {without}")
        check_run_id(self.since, or_latest=True)
        if self.only and (self.since or self.latest):
            raise JobError(
                "--only makes a run of its own that never becomes LATEST. Leave out --since and --latest."
            )


@dataclass(frozen=True)
class Draft:
    folder: str
    predictions: str  # their folder
    changes: str  # the folder for what differs from `earlier`
    outcomes: str  # the folder in which finished tasks are noted
    inputs: str
    settings: str
    earlier: RunManifest | None  # has each node in the same part as this run


@dataclass(frozen=True)
class Written:
    files: dict[str, FileChecksum]  # by path below the draft's folder
    predictions: dict[str, FileChecksum]  # by path below theirs
    changes: dict[str, FileChecksum] | None
    computed: int  # rows, as against those taken over from earlier work


class Rows(Protocol):
    """What inference is to a publication."""

    @property
    def paths(self) -> list[str]: ...

    @property
    def prediction_paths(self) -> list[str]: ...

    def write(self, draft: Draft) -> Written: ...
