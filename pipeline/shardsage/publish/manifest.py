"""The manifest that completes a published run."""

import re
from typing import Literal

from shardsage import storage
from shardsage.errors import JobError, suggest
from shardsage.storage.records import FileChecksum, Record
from shardsage.storage.workdir import Workdir
from shardsage.store.snapshot import Layout

RUN_MANIFEST = "_manifest.json"
_DATE, _TIME = r"((?:19|20)\d\d)-?([01]\d)-?([0-3]\d)", r"[T_-]?(\d\d)[:-]?(\d\d)?[:-]?(\d\d)?"


class Changes(Record):
    """A table of the ids that were added, changed or deleted since an earlier run."""

    since: str
    rows: int
    files: dict[str, FileChecksum]
    """By path below `changes/<run id>/`."""


class RunManifest(Record):
    """A complete run of embeddings. It is written after all of its files."""

    version: Literal[1] = 1
    run: str
    created: str
    """UTC, ISO 8601."""
    model: str
    """Vectors are comparable only between runs of the same model."""
    previous: str | None = None
    """What LATEST named when this run was made."""
    space_changed: bool = False
    """Whether that run has another model, so that an index of its vectors must be rebuilt."""
    partial: bool = False
    """Whether it holds listed nodes only. Such a run never becomes LATEST."""
    changes: Changes | None = None
    graph: str
    inputs: str
    """A digest of the graph, the model and the settings."""
    settings: str = ""
    """A digest of the model and the settings."""
    tables: str = ""
    """A digest of the input files' names, sizes and times."""
    dim: int
    dtype: str
    neighbors: str
    shards: int
    id_salt: int
    id_types: dict[str, str]
    """The Arrow type of each node type's ids."""
    counts: dict[str, int] = {}
    """The graph's size, by `nodes.<type>` and `edges.<relation>`."""
    rows: int
    files: dict[str, FileChecksum]
    """By path below the manifest."""

    def urls(self, workdir: Workdir) -> dict[str, FileChecksum]:
        """Its parts and its table of changes."""
        files = {f"{workdir.runs.entry(self.run)}/{path}": receipt for path, receipt in self.files.items()}
        changes = self.changes.files if self.changes else {}
        return files | {f"{workdir.changes(self.run)}/{path}": receipt for path, receipt in changes.items()}

    @staticmethod
    def of(workdir: Workdir, run: str | None) -> "RunManifest | None":
        return RunManifest.find(f"{workdir.runs.entry(run)}/{RUN_MANIFEST}") if run else None

    @staticmethod
    def named(workdir: Workdir, run: str) -> "RunManifest":
        """The run that a user names, which may be LATEST."""
        found = RunManifest.of(workdir, workdir.runs.current() if run == workdir.runs.pointer else run)
        if not found:
            known = [
                name
                for name in workdir.runs.names()
                if storage.exists(f"{workdir.runs.entry(name)}/{RUN_MANIFEST}")
            ]
            advice = suggest(run, known) if known else "Run `shardsage embed` first."
            raise JobError(f"There is no complete run '{run}' in {workdir.url}. {advice}")
        return found


def date_in(name: str) -> str:
    """The digits of the date, and perhaps the time, in a run id; empty if it has none."""
    found = re.search(rf"(?<!\d){_DATE}(?:{_TIME})?(?!\d)", name)
    return "".join(found.groups("")) if found and not re.fullmatch("[0-9a-f]{16}", name) else ""  # a digest


def part_path(layout: Layout, part: int) -> str:
    """A part's rows stand in its file in the store's order."""
    return file_path(layout.type_of(part), part % layout.shards)


def file_path(node_type: str, index: int) -> str:
    return f"{node_type}/part-{index:05d}.parquet"
