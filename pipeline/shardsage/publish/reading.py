"""Reading a published run back. Ids come in the store's type, unless they go straight to the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import DamagedError, JobError, suggest
from shardsage.publish.manifest import RunManifest, damage, file_path
from shardsage.storage.records import FileChecksum
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.files import as_numpy
from shardsage.store.hashing import salt
from shardsage.store.id_types import as_published, as_stored, converted, named, stored_type
from shardsage.store.native import Array


@dataclass(frozen=True)
class Part:
    """One file of a run."""

    run: str
    url: str
    checksum: FileChecksum

    def verified(self) -> str:
        """A local path with the bytes that were published."""
        if not self.checksum.is_whole(self.url):
            raise damage(self.run, f"{self.url} is missing or damaged")
        return storage.local_copy(self.url)


@dataclass(frozen=True)
class RunTable:
    """One node type's rows in a run. A row's *place* is `ids.numbers(shard, row)`. Every read is verified."""

    parts: dict[int, Part]  # by shard, if it has rows
    shards: int
    id_type: str
    salt: np.uint64

    @classmethod
    def of(cls, workdir: Workdir, run: RunManifest, node_type: str) -> Self:
        check_type(run, node_type)
        folder, paths = workdir.runs.entry(run.run), (file_path(node_type, s) for s in range(run.shards))
        parts = {
            shard: Part(run.run, f"{folder}/{path}", run.files[path])
            for shard, path in enumerate(paths)
            if path in run.files
        }
        return cls(parts, run.shards, run.id_types[node_type], salt(node_type, run.id_salt))

    def read(self) -> pa.Table:
        return pa.concat_tables(pq.ParquetFile(part.verified()).read() for part in self.parts.values())

    def shards_of(self, wanted: pa.Array) -> tuple[Array, pa.Array]:
        """Where each id would be, or MISSING, and the ids in this run's type. The text 7 is the integer 7."""
        typed = converted(wanted, named(self.id_type))
        shards = np.full(len(typed), ids.MISSING)
        shards[np.asarray(typed.is_valid())] = ids.shards_of(
            ids.keys_of(typed.drop_null(), self.salt), self.shards
        )
        return shards, typed

    def find(self, wanted: pa.Array) -> Array:
        """The place of each id, or MISSING."""
        (shards, typed), places = self.shards_of(wanted), np.full(len(wanted), ids.MISSING)
        for shard in self.parts.keys() & set(np.unique(shards).tolist()):
            here = np.flatnonzero(shards == shard)
            rows = self.rows_of(shard, typed.take(here))
            places[here] = np.where(rows == ids.MISSING, rows, ids.numbers(shard, rows))
        return places

    def ids_of(self, shard: int) -> pa.Array:
        return read_ids(self.parts[shard].verified()).combine_chunks()

    def rows_of(self, shard: int, wanted: pa.Array) -> Array:
        """MISSING for an id that the part lacks."""
        rows = np.flatnonzero(pc.is_in(held := self.ids_of(shard), wanted))  # a hash table of the few
        return np.append(rows, ids.MISSING)[
            pc.index_in(wanted, held.take(rows)).fill_null(len(rows)).to_numpy()
        ]

    def embeddings_of(self, shard: int, rows: Array) -> Array:
        return read_embeddings(self.parts[shard].verified(), rows)

    def ids_at(self, places: Array) -> pa.ChunkedArray:
        """In the user's type."""
        order = np.argsort(places, kind="stable")
        found = [self.ids_of(shard).take(rows) for shard, rows in ids.by_part(places[order]).items()]
        stored = pa.chunked_array(found, stored_type(named(self.id_type)))
        return as_published(stored.take(np.argsort(order)), self.id_type)

    def embeddings_at(self, places: Array) -> Array:
        """float32 [places, dim], for one place or more."""
        distinct, positions = np.unique(places, return_inverse=True)
        found = [self.embeddings_of(shard, rows) for shard, rows in ids.by_part(distinct).items()]
        return np.concatenate(found)[positions]


def latest_rows(workdir: Workdir, node_type: str | None) -> pa.Table:
    run = RunManifest.named(workdir)
    if not node_type and len(run.id_types) > 1:
        raise JobError(f"Name one of the run's node types: {', '.join(run.id_types)}.")
    return RunTable.of(workdir, run, node_type or next(iter(run.id_types))).read()


def check_type(run: RunManifest, node_type: str | None) -> None:
    if node_type and node_type not in run.id_types:
        raise JobError(f"There is no node type '{node_type}'. {suggest(node_type, run.id_types)}")


@contextmanager
def _opened(url: str) -> Iterator[pq.ParquetFile]:
    try:
        with storage.reading(url) as stream:
            yield pq.ParquetFile(stream)
    except (OSError, pa.ArrowInvalid) as error:
        raise DamagedError(f"{url} is missing or damaged: {error}") from None


def read_ids(url: str) -> pa.ChunkedArray:
    with _opened(url) as file:
        return as_stored(file.read(["id"])["id"])


def column_names(url: str) -> list[str]:
    with _opened(url) as file:
        return list(file.schema_arrow.names)


def read_outputs(url: str) -> pa.Table:
    """Every column but the ids."""
    with _opened(url) as file:
        return file.read(file.schema_arrow.names[1:], use_threads=False)


def first_rows(workdir: Workdir, run: RunManifest, node_type: str, limit: int) -> pa.RecordBatch:
    """Rows are in key order, so these are a random sample."""
    found: list[pa.RecordBatch] = []
    for part in RunTable.of(workdir, run, node_type).parts.values():
        if (left := limit - sum(map(len, found))) > 0:
            with _opened(part.verified()) as file:
                rows = next(file.iter_batches(left, use_threads=False))
            found.append(rows.set_column(0, "id", as_stored(rows["id"])))
    return pa.concat_batches(found)


def read_embeddings(url: str, rows: Array | None = None) -> Array:
    """float32 [rows, dim] for rising `rows`, or for all. Row groups without any are not read."""
    with _opened(url) as file:
        rows = np.arange(file.metadata.num_rows) if rows is None else rows
        out = np.empty((len(rows), file.schema_arrow.field("embedding").type.list_size), np.float32)
        start = 0
        for group in range(file.num_row_groups):
            stop = start + file.metadata.row_group(group).num_rows
            if len(rows[here := slice(*np.searchsorted(rows, [start, stop]))]):
                column = file.read_row_group(group, ["embedding"])["embedding"].combine_chunks()
                out[here] = as_numpy(column)[rows[here] - start]
            start = stop
    return out


def unit_length(vectors: Array) -> Array:
    """float32, by way of float64, in which no square overflows."""
    wide = vectors.astype(np.float64)
    return (wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30)).astype(np.float32)
