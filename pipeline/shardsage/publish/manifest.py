"""The manifest that completes a published run."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

from shardsage.errors import DamagedError, JobError, suggest
from shardsage.storage.records import FileChecksum, Record
from shardsage.storage.workdir import Workdir
from shardsage.store.snapshot import Layout, Snapshot

RUN_MANIFEST = "_manifest.json"


class Changes(Record):
    """A table of the ids that were added, changed or deleted since an earlier run."""

    since: str
    """That run's id. `~replaced` follows it if the id has stood for other rows too."""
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
    """Another model's vectors are at best close to this one's. See `moved`."""
    previous: str | None = None
    """What LATEST named when this run was made."""
    space_changed: bool = False
    """Whether that run has another model, so that an index of its vectors must be rebuilt."""
    moved: dict[str, float] = {}
    """By node type, the mean cosine distance between a node's vectors in that run and in this one."""
    partial: bool = False
    """Whether it holds listed nodes only. Such a run never becomes LATEST."""
    republished: bool = False
    """Whether its id has stood for other rows before."""
    unchecked: list[str] = []
    """A sentence for each check that could not be made before it was published."""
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
    """The graph's size, by `nodes.<type>` and `edges.<relation>`. `listed.<type>` is a table's own nodes."""
    rows: int
    files: dict[str, FileChecksum]
    """By path below the manifest."""
    predictions: dict[str, FileChecksum] = {}
    """By path below `predictions/<run id>/`."""

    def urls(self, workdir: Workdir) -> dict[str, FileChecksum]:
        """Its parts, its predictions and its table of changes."""
        files = {f"{workdir.runs.entry(self.run)}/{path}": file for path, file in self.files.items()}
        files |= {f"{workdir.predictions(self.run)}/{path}": file for path, file in self.predictions.items()}
        changes = self.changes.files if self.changes else {}
        return files | {f"{workdir.changes(self.run)}/{path}": file for path, file in changes.items()}

    def is_cut_like(self, snapshot: Snapshot) -> bool:
        """Whether a node is in the same part of both."""
        theirs = (snapshot.manifest.shards, snapshot.manifest.id_salt, snapshot.id_types)
        return (self.shards, self.id_salt, self.id_types) == theirs

    @staticmethod
    def of(workdir: Workdir, name: str | None) -> "RunManifest | None":
        """A copy of a run's folder under another name is no run."""
        if not name:
            return None
        try:
            found = RunManifest.find(url := f"{workdir.runs.entry(name)}/{RUN_MANIFEST}")
        except DamagedError:
            raise damage(name, f"{url} is damaged") from None
        return found if found and found.run == name else None

    @staticmethod
    def whole(workdir: Workdir, name: str | None) -> "RunManifest | None":
        """None for a damaged one too."""
        try:
            return RunManifest.of(workdir, name)
        except (DamagedError, FileNotFoundError):
            return None

    @staticmethod
    def all(workdir: Workdir) -> "list[RunManifest]":
        with ThreadPoolExecutor(8) as pool:
            return list(filter(None, pool.map(partial(RunManifest.whole, workdir), workdir.runs.names())))

    @staticmethod
    def latest(workdir: Workdir) -> "RunManifest | None":
        return RunManifest.of(workdir, workdir.runs.current())

    @staticmethod
    def named(workdir: Workdir, name: str = "LATEST") -> "RunManifest":
        """The run that a user names."""
        if found := RunManifest.latest(workdir) if name == "LATEST" else RunManifest.of(workdir, name):
            return found
        if not (known := [run.run for run in RunManifest.all(workdir) if name != "LATEST" or not run.partial]):
            raise JobError(f"There are no embeddings in {workdir.url} yet. Run `shardsage run` first.")
        advice = "`shardsage rollback JOB RUN` points it at one. " * (name == "LATEST") + suggest(name, known)
        raise JobError(f"There is no complete run '{name}' in {workdir.url}. {advice}")


def damage(run: str, problem: str) -> DamagedError:
    return DamagedError(
        f"The run {run} is not as it was published: {problem}. `shardsage embed --run-id {run} --replace` "
        "makes it anew from the tables, and `shardsage rollback JOB RUN` goes to another run."
    )


def part_path(layout: Layout, part: int) -> str:
    """A part's rows stand in its file in the store's order."""
    return file_path(layout.type_of(part), part % layout.shards)


def file_path(node_type: str, index: int) -> str:
    return f"{node_type}/part-{index:05d}.parquet"
