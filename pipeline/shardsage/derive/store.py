"""A snapshot opened on a cluster, and the cache of tables derived from it."""

import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.cluster.reader import Reader
from shardsage.cluster.tasks import Cluster
from shardsage.errors import RunError
from shardsage.graph.files import Table
from shardsage.graph.hashing import shuffled
from shardsage.graph.ids import ROW_BITS
from shardsage.graph.lists import offsets_of
from shardsage.graph.native import Array
from shardsage.graph.shard import Column
from shardsage.graph.snapshot import Snapshot
from shardsage.records import Receipt, digest
from shardsage.workdir import Workdir

Build = Callable[[Reader, int], dict[str, pa.Array]]


@dataclass(frozen=True)
class Derived:
    """A derived table. Its rows in part order form one sequence, which no process needs to hold."""

    table: Table
    rows: tuple[int, ...]  # in each part

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> Array:
        return offsets_of(np.array(self.rows))

    def column(self, name: str) -> Column:
        return Column(self.table, name)

    def pick(self, turns: Array, purpose: np.uint64) -> Array:
        """The numbers of the rows that come at these turns of a random order."""
        positions = shuffled(turns, len(self), purpose)
        index = np.searchsorted(self._starts, positions, side="right") - 1
        return (index + self.table.parts.start) << ROW_BITS | positions - self._starts[index]

    def sample(self, limit: int, purpose: np.uint64) -> Array:
        return self.pick(np.arange(min(limit, len(self))), purpose)


def name_of(table: Table) -> str:
    """What identifies a table in the cache key of another."""
    return posixpath.basename(table.folder)


class Store:
    def __init__(self, workdir: Workdir, snapshot: Snapshot, cluster: Cluster) -> None:
        self.workdir = workdir
        self.snapshot = snapshot
        self.cluster = cluster
        self.layout = snapshot.layout
        self._derived: dict[str, Derived] = {}

    def reader(self) -> Reader:
        return self.cluster.reader(self.layout)

    def folder(self, name: str, key: Any) -> str:
        return f"{self.workdir.cache}/{name}-{digest(self.snapshot.manifest.id, key)}"

    def derive(self, name: str, key: Any, build: Build, parts: range | None = None) -> Derived:
        """The table of `build(reader, part)`. `key` holds all that it depends on, besides the graph.

        Parts that an earlier run finished are not built again.
        """
        table = Table(self.folder(name, key), self.layout.parts if parts is None else parts)
        if table.folder not in self._derived:
            receipts, _ = self.resume(
                name,
                table.folder,
                partial(_write, table, build),
                {part: table.url(part) for part in table.parts},
            )
            self._derived[table.folder] = Derived(table, tuple(receipt.rows for receipt in receipts))
        return self._derived[table.folder]

    def resume(
        self, label: str, folder: str, write: Callable[[Reader, int], Receipt], urls: dict[int, str]
    ) -> tuple[list[Receipt], list[int]]:
        """Have `write` make each part's file, unless it matches a receipt that an earlier run left in `folder`.

        Returns all receipts, and the parts that were written now.
        """
        done = self.cluster.map_parts(
            label, partial(_unless_done, folder, write, urls), self.layout, list(urls)
        )
        return [receipt for receipt, _ in done], [
            part for part, (_, fresh) in zip(urls, done, strict=True) if fresh
        ]

    def verify(self) -> None:
        """Kernels trust the offsets and numbers in the store, so its files are checked before they are read."""
        files: dict[int, dict[str, str]] = {part: {} for part in self.layout.parts}
        for path, receipt in self.snapshot.manifest.files.items():
            files[int(PurePosixPath(path).stem)][f"{self.snapshot.folder}/{path}"] = receipt.checksum
        self.cluster.map_parts("checking the store", partial(_verify, files), self.layout, self.layout.parts)

    def is_whole(self, table: Table) -> bool:
        return {f"{part}.json" for part in table.parts} <= set(storage.children(table.folder))

    def discard(self, table: Table) -> None:
        self._derived.pop(table.folder, None)
        storage.remove(table.folder)

    def prune(self) -> None:
        """Delete what earlier graphs and settings left in the cache."""
        self.workdir.guard()
        for name in storage.children(self.workdir.cache):
            if (folder := f"{self.workdir.cache}/{name}") not in self._derived:
                storage.remove(folder)


def _write(table: Table, build: Build, reader: Reader, part: int) -> Receipt:
    return table.write(part, build(reader, part))


def _unless_done(
    folder: str, write: Callable[[Reader, int], Receipt], urls: dict[int, str], reader: Reader, part: int
) -> tuple[Receipt, bool]:
    with suppress(RunError):  # a damaged receipt is no receipt
        if (receipt := Receipt.find(f"{folder}/{part}.json")) and storage.is_intact(
            urls[part], receipt.checksum
        ):
            return receipt, False
    receipt = write(reader, part)
    receipt.write(f"{folder}/{part}.json")
    return receipt, True


def _verify(files: dict[int, dict[str, str]], _: Reader, part: int) -> None:
    for url, checksum in files[part].items():
        if not storage.is_intact(url, checksum):
            raise RunError(f"{url} is missing or damaged. Delete the workdir's _graph folder and run again.")
