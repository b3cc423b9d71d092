"""Reading a published part back."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import RunError
from shardsage.graph.files import as_numpy
from shardsage.graph.ids import ROW_BITS, ROW_MASK
from shardsage.graph.native import Array


@contextmanager
def _opened(url: str) -> Iterator[pq.ParquetFile]:
    try:
        with storage.reading(url) as stream:
            yield pq.ParquetFile(stream)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise RunError(f"{url} is missing or damaged: {error}") from None


def read_ids(url: str) -> pa.ChunkedArray:
    with _opened(url) as file:
        return file.read(["id"])["id"]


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
    shards, firsts = np.unique(names[order] >> ROW_BITS, return_index=True)
    rows = np.split(names[order] & ROW_MASK, firsts)[1:]
    found = [read_ids(urls[shard]).take(own) for shard, own in zip(shards.tolist(), rows, strict=True)]
    chunks = [chunk for column in found for chunk in column.chunks]
    return pa.chunked_array(chunks, pa.type_for_alias(kind)).take(np.argsort(order))
