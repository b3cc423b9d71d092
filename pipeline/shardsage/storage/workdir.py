"""Where things lie in a workdir, and the one-line files that say which of them is current."""

import errno
import posixpath
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from shardsage import storage
from shardsage.storage.lease import NoLease

# Below the folders that start with an underscore, shardsage deletes only names that it could have made:
# an entry is named after a digest, and so are its files, or after numbers.
_OWN_ENTRY = re.compile(r"(.+-)?[0-9a-f]{16}|probe-[0-9a-f]{32}|[0-9a-f]{32}\.parquet")
_OWN_FILE = re.compile(
    r"(part-)?\d+(-\d+)*(\.(arrow|faiss|json|parquet|safetensors))*|(manifest|dropped|relayed)\.json"
    r"|[0-9a-f]{16}|model\.json|(weights|splits)\.safetensors"
)
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.draft")


@dataclass(frozen=True)
class VersionedDir:
    """A folder of immutable entries and a pointer to one of them."""

    url: str
    pointer: str
    lease: NoLease

    def entry(self, name: str) -> str:
        return f"{self.url}/{name}"

    def current(self) -> str | None:
        """None if the pointer is damaged too, so that the next command can mend it."""
        if not storage.exists(url := self.entry(self.pointer)):
            return None
        name = storage.read_bytes(url).decode(errors="replace").strip()
        return name if re.fullmatch(r"[\w.:+=~-]{1,255}", name) else None

    def point_at(self, name: str) -> None:
        url, line = self.entry(self.pointer), f"{name}\n".encode()
        try:
            self.lease.commit(url, line)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not (
                storage.is_local(url) and self.current()
            ):
                raise
            self.lease.check()
            storage.overwrite_line(url, line)

    def names(self) -> list[str]:
        return [name for name in storage.children(self.url) if name != self.pointer and name[0] != "."]


@dataclass(frozen=True)
class Workdir:
    """Users may keep files of their own anywhere in it, so everything is deleted through its methods."""

    url: str
    lease: NoLease = field(default_factory=NoLease)

    def delete(self, urls: Iterable[str], root: str) -> None:
        """These files, the drafts beside them, and the folders below `root` that this leaves empty."""
        folders: dict[str, list[str]] = {}
        for folder, name in map(posixpath.split, urls):
            folders.setdefault(folder, []).append(name)
        for folder, names in folders.items():
            names += filter(_DRAFT.fullmatch, storage.children(folder) if folder != root else ())
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._remove, (f"{folder}/{name}" for name in names)))
            while folder != root and storage.remove_if_empty(folder):
                folder = posixpath.dirname(folder)

    def clear(self, folder: str) -> None:
        """Delete an entry of a folder whose name starts with an underscore, but for any foreign files."""
        paths = storage.files_below(folder)
        own = [p for p in paths if _OWN_FILE.fullmatch(name := posixpath.basename(p)) or _DRAFT.fullmatch(name)]
        if own == paths:
            self._remove(folder)  # in bulk
        else:
            self.delete((f"{folder}/{path}" for path in own), folder)

    def _remove(self, url: str) -> None:
        self.lease.check()
        storage.remove(url)

    def keep_only(self, parent: str, names: Collection[str | None]) -> None:
        """Clear the other entries of `parent`, unless they belong to a graph that another command has pinned.

        For graphs and their caches, the caller holds the role `store`, so that no pin comes too late.
        """
        pinned = self.lease.others()
        for name in filter(_OWN_ENTRY.fullmatch, storage.children(parent)):
            if name not in names and pinned.isdisjoint(re.findall("[0-9a-f]{16}", name)):
                self.clear(f"{parent}/{name}")

    @property
    def graphs(self) -> VersionedDir:
        return VersionedDir(f"{self.url}/_graph", "CURRENT", self.lease)

    @property
    def models(self) -> VersionedDir:
        return VersionedDir(f"{self.url}/models", "CURRENT", self.lease)

    @property
    def runs(self) -> VersionedDir:
        return VersionedDir(f"{self.url}/embeddings", "LATEST", self.lease)

    @property
    def cache(self) -> str:
        """Tables derived from the graph store; all can be rebuilt."""
        return f"{self.url}/_cache"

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
    def text(self) -> str:
        """For each sentence encoder, its files and the vectors of the texts that it has read."""
        return f"{self.url}/_text"

    @property
    def tuning(self) -> str:
        """A workdir for each set of columns, other than the job's, that `tune` has tried."""
        return f"{self.url}/_tuning"

    @property
    def timings(self) -> str:
        return f"{self.url}/_timings.json"

    @property
    def history(self) -> str:
        """The runs that LATEST has named."""
        return f"{self.url}/_history.json"

    def changes(self, run: str) -> str:
        return f"{self.url}/changes/{run}"

    def predictions(self, run: str) -> str:
        return f"{self.url}/predictions/{run}"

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
