"""Reading a published part back. Ids come in the store's type, unless they go straight to the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.publish.manifest import RunManifest
from shardsage.storage.workdir import Workdir
from shardsage.store.files import as_numpy
from shardsage.store.id_types import as_published, as_stored, named, stored_type
from shardsage.store.ids import by_part
from shardsage.store.native import Array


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


def read_rows(url: str) -> pa.Table:
    with _opened(url) as file:
        return _with_stored_ids(file.read(use_threads=False))


def _with_stored_ids(rows: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    ids = as_stored(rows["id"])
    return rows.set_column(0, rows.schema.field(0).with_type(ids.type), ids)


def first_rows(workdir: Workdir, run: RunManifest, node_type: str, limit: int) -> pa.RecordBatch:
    """Rows are in key order, so these are a random sample."""
    found: list[pa.RecordBatch] = []
    for path, _ in run.parts_of(node_type).values():
        if (left := limit - sum(map(len, found))) > 0:
            with _opened(f"{workdir.runs.entry(run.run)}/{path}") as file:
                found.append(_with_stored_ids(next(file.iter_batches(left, use_threads=False))))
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


def ids_of(urls: dict[int, str], names: Array, kind: str) -> pa.ChunkedArray:
    """The user's ids for `shard << 40 | row` names. `urls` has each shard's part."""
    order = np.argsort(names, kind="stable")
    found = [read_ids(urls[shard]).take(rows) for shard, rows in by_part(names[order]).items()]
    chunks = [chunk for column in found for chunk in column.chunks]
    return as_published(pa.chunked_array(chunks, stored_type(named(kind))).take(np.argsort(order)), kind)


def unit_length(vectors: Array) -> Array:
    """float32, by way of float64, in which no square overflows."""
    wide = vectors.astype(np.float64)
    return (wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30)).astype(np.float32)
