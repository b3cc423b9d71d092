"""A snapshot opened on an executor, and the cache of tables derived from it."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.runtime.executor import Executor
from shardsage.storage.records import FileChecksum, Outcome
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.csr import offsets_of
from shardsage.store.files import Table
from shardsage.store.hashing import shuffled
from shardsage.store.keys import key_of
from shardsage.store.native import Array
from shardsage.store.placement import map_with, owning_hosts
from shardsage.store.reader import Reader
from shardsage.store.replicas import Replicas
from shardsage.store.shard import Column
from shardsage.store.snapshot import MANIFEST, Snapshot

Build = Callable[[Reader, int], dict[str, pa.Array]]
Write = Callable[[Reader, int], Outcome | dict[str, FileChecksum]]  # by URL


@dataclass(frozen=True)
class Artifact:
    """A cached table. Its rows in part order form one sequence, which no process needs to hold."""

    table: Table
    rows: tuple[int, ...]  # in each part

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> Array:
        return offsets_of(np.array(self.rows))

    def column(self, name: str) -> Column:
        return Column(self.table, name)

    def pick(self, turns: Array, rng_key: np.uint64) -> Array:
        """The numbers of the rows that come at these turns of a random order."""
        positions = shuffled(turns, len(self), rng_key)
        index = np.searchsorted(self._starts, positions, side="right") - 1
        return ids.numbers(index + self.table.parts.start, positions - self._starts[index])

    def sample(self, limit: int, rng_key: np.uint64) -> Array:
        return self.pick(np.arange(min(limit, len(self))), rng_key)


class Store:
    def __init__(
        self, workdir: Workdir, snapshot: Snapshot, executor: Executor, *, trusting: bool = False
    ) -> None:
        """`trusting` does not read local files that look untouched, for work that needs little of them."""
        self.workdir = workdir
        self.snapshot = snapshot
        self.executor = executor
        self.layout = snapshot.layout
        self.replicas = Replicas(snapshot, executor)
        self._trusting = trusting and storage.is_local(workdir.url)
        self._artifacts: dict[str, Artifact] = {}

    @staticmethod
    def in_this_process(workdir: Workdir, snapshot: Snapshot) -> "Store":
        """For readers that outlive a command, and so need no Ray."""
        store = Store(workdir, snapshot, Executor(workdir), trusting=True)
        store.verify()
        return store

    def reader(self) -> Reader:
        return self.replicas.reader()

    def map_parts[R](
        self, label: str, function: Callable[[Reader, int], R], parts: Sequence[int], *, gpu: bool = False
    ) -> list[R]:
        return map_with(self.reader(), self.executor, label, function, parts, gpu=gpu)

    def folder(self, name: str, inputs: Any) -> str:
        """A place in the cache for work that follows from the graph and these inputs."""
        roots = self.snapshot.folder, self.workdir.cache
        return f"{self.workdir.cache}/{name}-{self.snapshot.manifest.id}-{key_of(inputs, roots)}"

    def table(self, name: str, inputs: Any, parts: range | None = None) -> Table:
        parts = self.layout.parts if parts is None else parts
        return Table(self.folder(name, (inputs, parts)), parts)

    def cached(self, name: str, build: Build, parts: range | None = None) -> Artifact:
        """The table of `build(reader, part)`: a function of its module, or a `partial` of one."""
        return self.fill(name, self.table(name, build, parts), build)

    def fill(self, label: str, table: Table, build: Build, *, gpu: bool = False) -> Artifact:
        if table.folder not in self._artifacts:
            self._note(
                table, self.resume(label, table.folder, partial(_write, table, build), table.parts, gpu=gpu)
            )
        return self._artifacts[table.folder]

    def holds(self, table: Table) -> bool:
        """Whether an earlier command left all of the table undamaged, so that nothing has to lead up to it."""
        if table.folder not in self._artifacts and self.is_whole(table):
            task = partial(_intact, table.folder, self.workdir.url)
            if all(found := self.map_parts("checking the cache", task, table.parts)):
                self._note(table, list(filter(None, found)))
        return table.folder in self._artifacts

    def _note(self, table: Table, done: list[Outcome]) -> None:
        rows = (outcome.files[table.url(part)].rows for part, outcome in zip(table.parts, done, strict=True))
        self._artifacts[table.folder] = Artifact(table, tuple(rows))
        self.replicas.add(table, {url: file for outcome in done for url, file in outcome.files.items()})

    def resume(
        self, label: str, folder: str, write: Write, parts: Sequence[int], *, gpu: bool = False
    ) -> list[Outcome]:
        """Have `write` make each part's files, unless they match an earlier run's checksums in `folder`."""
        root = self.workdir.url
        if self._trusting:
            found = [Outcome.intact(f"{folder}/{part}.json", root, trusting=True) for part in parts]
            if all(found):
                return list(filter(None, found))
        return self.map_parts(label, partial(_once, folder, root, write), parts, gpu=gpu)

    def verify(self) -> None:
        """Kernels trust the offsets and numbers in the store, so its files are checked before they are read."""
        files: dict[int, dict[str, FileChecksum]] = {part: {} for part in self.layout.parts}
        for path, checksum in self.snapshot.manifest.files.items():
            files[int(PurePosixPath(path).stem)][f"{self.snapshot.folder}/{path}"] = checksum
        if self._trusting:
            for own in files.values():
                _verify(own, f"{self.snapshot.folder}/{MANIFEST}")
        else:
            owning = owning_hosts(self.executor, self.layout)
            hosts = [owning[part % self.layout.shards % len(owning)] for part in files]
            self.executor.map("checking the store", _verify, list(files.values()), hosts)

    def is_whole(self, table: Table) -> bool:
        return {f"{part}.json" for part in table.parts} <= set(storage.children(table.folder))

    def discard(self, table: Table) -> None:
        if (copies := self.replicas.copies) and (copy := copies.of(table)):
            self.replicas.copies = None
            self.discard(copy)
        self._artifacts.pop(table.folder, None)
        self.replicas.remove(table)
        self.workdir.clear(table.folder)

    def discard_if_alone(self, table: Table) -> None:
        """For a table that a training on this graph may read too."""
        with self.workdir.lease.holding("store"):
            if self.snapshot.manifest.id not in self.workdir.lease.others():
                self.discard(table)

    def prune(self) -> None:
        """Delete what earlier graphs and settings left in the cache, unless a command reads that graph."""
        with self.workdir.lease.holding("store"):
            self.workdir.keep_only(self.workdir.cache, set(map(posixpath.basename, self._artifacts)))


def _write(table: Table, build: Build, reader: Reader, part: int) -> dict[str, FileChecksum]:
    return {table.url(part): table.write(part, build(reader, part))}


def _once(folder: str, root: str, write: Write, reader: Reader, part: int) -> Outcome:
    return Outcome.once(f"{folder}/{part}.json", root, partial(write, reader, part))


def _intact(folder: str, root: str, _: Reader, part: int) -> Outcome | None:
    return Outcome.intact(f"{folder}/{part}.json", root)


def _verify(files: dict[str, FileChecksum], untouched_since: str | None = None) -> None:
    for url, checksum in files.items():
        if not checksum.is_whole(url, untouched_since):
            raise DamagedError(
                f"{url} is missing or damaged. Delete the workdir's _graph folder and run again."
            )
