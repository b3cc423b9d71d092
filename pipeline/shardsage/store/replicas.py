"""What the hosts copy of each other's shards: everything if it fits, and otherwise the most-read rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from shardsage import storage
from shardsage.runtime.executor import Executor
from shardsage.storage.records import FileChecksum
from shardsage.store.files import Table
from shardsage.store.placement import open_reader
from shardsage.store.reader import Reader
from shardsage.store.shard import Copies
from shardsage.store.snapshot import Snapshot

_MEMORY_SHARE = 0.5  # of what Ray has for a host's tasks, which follows a container's limit


class Replicas:
    """The driver's account of the files that tasks may read, and of the hosts that have a checked copy.

    The choice follows from sizes and limits, never from what was read when, so a rerun rounds its sums alike.
    """

    def __init__(self, snapshot: Snapshot, executor: Executor) -> None:
        self.copies: Copies | None = None  # for when not everything fits
        self._snapshot, self._executor = snapshot, executor
        stored = {f"{snapshot.folder}/{path}": file for path, file in snapshot.manifest.files.items()}
        self._files = {snapshot.folder: stored}  # by folder and URL
        self._checked: dict[tuple[str, str, str], bool] = {}  # by host, URL and checksum
        self._disks: dict[str, int] = {}  # the room for copies, by host

    def add(self, table: Table, files: dict[str, FileChecksum]) -> None:
        self._files[table.folder] = files

    def remove(self, table: Table) -> None:
        self._files.pop(table.folder, None)

    def reader(self) -> Reader:
        """First the hosts fetch what they are to copy. If a file is damaged in storage, they ask its owner."""
        executor, layout = self._executor, self._snapshot.layout
        if self._mirrors() and self._fetch(self._files):
            return open_reader(executor, layout, mirrored=True)
        reader = open_reader(executor, layout)
        if self.copies and self._fetch(table.folder for table in self.copies.fetched):
            return replace(reader, copies=self.copies)
        return reader

    def share_of(self, tables: Sequence[Table]) -> float:
        """Of these tables' rows, the share that a host may copy; zero if it has them all, or they are gone."""
        if not self._allowed or self._mirrors() or any(table.folder not in self._files for table in tables):
            return 0
        spare = self._room() - self._bytes(self._files) / len(self._executor.hosts)
        return min(self._allowed, max(0, spare) / max(1, self._bytes(table.folder for table in tables)))

    @property
    def _allowed(self) -> float:
        executor = self._executor
        return executor.replicate if len(executor.hosts) > 1 and not executor.remote else 0

    def _mirrors(self) -> bool:
        return self._allowed == 1 and self._bytes(self._files) <= self._room()

    def _bytes(self, folders: Iterable[str]) -> int:
        return sum(file.bytes for folder in set(folders) for file in self._files[folder].values())

    def _room(self) -> float:
        """On the smallest host. A mounted workdir is mapped in place, and takes none of its disk."""
        hosts = self._executor.hosts
        if not self._is_mounted and (new := [host.id for host in hosts if host.id not in self._disks]):
            self._disks |= zip(
                new, self._executor.map("measuring the disks", _disk_room, new, new), strict=True
            )
        return min(min(_MEMORY_SHARE * host.memory, self._disks.get(host.id, math.inf)) for host in hosts)

    @property
    def _is_mounted(self) -> bool:
        return storage.is_local(self._snapshot.folder)

    def _fetch(self, folders: Iterable[str]) -> bool:
        """Whether every host now has these files whole. Each is fetched once, by one of the host's tasks."""
        if self._is_mounted:  # the owners have checked those very files
            return True
        files = [item for folder in folders for item in self._files[folder].items()]
        work, hosts = [], []
        for host in self._executor.hosts:
            new = [(url, file) for url, file in files if (host.id, url, file.checksum) not in self._checked]
            for first in range(min(host.cpus, len(new))):
                work.append(new[first :: host.cpus])
                hosts.append(host.id)
        found = self._executor.map("copying shards", _are_whole, work, hosts) if work else []
        for host_id, own, whole in zip(hosts, work, found, strict=True):
            self._checked |= {(host_id, url, file.checksum): whole for url, file in own}
        return all(
            self._checked[host.id, url, file.checksum] for host in self._executor.hosts for url, file in files
        )


def _disk_room(_: str) -> int:
    return storage.cache_room()


def _are_whole(files: list[tuple[str, FileChecksum]]) -> bool:
    return all(file.is_whole(url) for url, file in files)
