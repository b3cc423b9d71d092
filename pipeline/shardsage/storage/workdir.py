"""Where things lie in a workdir, and the one-line files that say which of them is current."""

from collections.abc import Callable
from dataclasses import dataclass

from shardsage import storage


@dataclass(frozen=True)
class VersionedDir:
    """A folder of immutable entries and a pointer to one of them."""

    url: str
    pointer: str
    guard: Callable[[], None]

    def entry(self, name: str) -> str:
        return f"{self.url}/{name}"

    def current(self) -> str | None:
        url = self.entry(self.pointer)
        return storage.read_bytes(url).decode().strip() if storage.exists(url) else None

    def point_at(self, name: str) -> None:
        self.guard()
        storage.write_bytes(self.entry(self.pointer), f"{name}\n".encode())

    def names(self) -> list[str]:
        return [name for name in storage.children(self.url) if name != self.pointer and name[0] != "."]


@dataclass(frozen=True)
class Workdir:
    """Names that start with an underscore are shardsage's own, and the only ones it cleans up."""

    url: str
    guard: Callable[[], None] = lambda: None  # raises if this process may no longer write

    @property
    def graphs(self) -> VersionedDir:
        return VersionedDir(f"{self.url}/_graph", "CURRENT", self.guard)

    @property
    def models(self) -> VersionedDir:
        return VersionedDir(f"{self.url}/models", "CURRENT", self.guard)

    @property
    def runs(self) -> VersionedDir:
        return VersionedDir(f"{self.url}/embeddings", "LATEST", self.guard)

    @property
    def cache(self) -> str:
        """Tables derived from the graph store; all can be rebuilt."""
        return f"{self.url}/_cache"

    @property
    def lease(self) -> str:
        return f"{self.url}/_lease"

    @property
    def scratch(self) -> str:
        """Files that live no longer than a stage."""
        return f"{self.url}/_scratch"

    @property
    def checkpoints(self) -> str:
        """A folder for each unfinished model."""
        return f"{self.url}/_checkpoints"

    @property
    def tables(self) -> str:
        """Copies of the tables that the Python API was given in memory."""
        return f"{self.url}/_tables"

    @property
    def fingerprints(self) -> str:
        """For each run's inputs, a hash of what each of its rows was computed from."""
        return f"{self.url}/_fingerprints"

    @property
    def timings(self) -> str:
        return f"{self.url}/_timings.json"

    def changes(self, run: str) -> str:
        return f"{self.url}/changes/{run}"

    def recommendations(self, run: str) -> str:
        return f"{self.url}/recommendations/{run}"

    def report(self, run: str) -> str:
        return f"{self.url}/reports/{run}.html"

    def verdict(self, model: str) -> str:
        return f"{self.url}/evaluations/_models/{model}.json"

    @property
    def tensorboard(self) -> str:
        return f"{self.url}/tensorboard"

    def evaluation(self, run: str) -> str:
        return f"{self.url}/evaluations/{run}.json"
