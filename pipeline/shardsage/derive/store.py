"""A snapshot opened on a cluster, and the cache of tables derived from it."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.cluster.hosts import Cluster
from shardsage.cluster.reader import Reader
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
            receipts, _ = self.resume(name, table.folder, partial(_write, table, build), table.parts)
            self._derived[table.folder] = Derived(table, tuple(receipt.rows for receipt in receipts))
        return self._derived[table.folder]

    def resume(
        self, label: str, folder: str, write: Callable[[Reader, int], Receipt], parts: range | list[int]
    ) -> tuple[list[Receipt], list[int]]:
        """Run `write` for the parts that have no receipt in `folder`. Return all receipts, and those parts."""
        present = set(storage.children(folder))
        receipts = {part: Receipt.read(f"{folder}/{part}.json") for part in parts if f"{part}.json" in present}
        missing = [part for part in parts if part not in receipts]
        written = self.cluster.map_parts(label, partial(_with_receipt, folder, write), self.layout, missing)
        receipts.update(zip(missing, written, strict=True))
        return [receipts[part] for part in parts], missing

    def is_whole(self, table: Table) -> bool:
        return {f"{part}.json" for part in table.parts} <= set(storage.children(table.folder))

    def discard(self, table: Table) -> None:
        self._derived.pop(table.folder, None)
        storage.remove(table.folder)

    def prune(self) -> None:
        """Delete what earlier graphs and settings left in the cache."""
        for name in storage.children(self.workdir.cache):
            if (folder := f"{self.workdir.cache}/{name}") not in self._derived:
                storage.remove(folder)


def _write(table: Table, build: Build, reader: Reader, part: int) -> Receipt:
    return table.write(part, build(reader, part))


def _with_receipt(folder: str, write: Callable[[Reader, int], Receipt], reader: Reader, part: int) -> Receipt:
    receipt = write(reader, part)
    receipt.write(f"{folder}/{part}.json")
    return receipt
