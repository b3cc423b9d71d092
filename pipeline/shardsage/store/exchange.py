"""How tasks send rows to the tasks that build each part.

A reading task writes one file per batch, with a record batch for each part. A building task fetches its
own record batch from each file, so files grow in number with the input, not with input × shards.

Fetches do grow that way. So with many parts a file has a record batch for each bucket of √parts of them, and
relays split the buckets in a second step.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.storage.records import FileChecksum
from shardsage.store.csr import group_order
from shardsage.store.files import as_numpy
from shardsage.store.native import Array

MAX_DIRECT = 512  # groups; below that, writing all twice costs more than the fetches
_REQUESTS_AT_ONCE = 8
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


@dataclass(frozen=True)
class Inbox:
    """The files that hold each group's rows."""

    urls: list[list[str]]  # for each bucket
    span: int  # groups in a bucket

    def batches(self, group: int) -> list[pa.RecordBatch]:
        return _collect(self.urls[group // self.span], group % self.span)


def span_of(count: int) -> int:
    """How many of `count` groups share a record batch in a scattered file."""
    return 1 if count <= MAX_DIRECT else math.ceil(math.sqrt(count))


def scatter(url: str, rows: pa.RecordBatch, groups: Array, count: int) -> FileChecksum:
    if (span := span_of(count)) == 1:
        return _write(url, rows, groups, count)
    buckets = groups // span
    places = pa.array((groups - buckets * span).astype(np.uint16))
    return _write(url, rows.append_column("place", places), buckets, -(-count // span))


def relay(url: str, sources: Sequence[str], bucket: int, span: int) -> FileChecksum:
    rows = pa.concat_batches(_collect(sources, bucket))
    return _write(url, rows.drop_columns("place"), as_numpy(rows["place"]).astype(np.int64), span)


def _write(url: str, rows: pa.RecordBatch, groups: Array, count: int) -> FileChecksum:
    order, bounds = group_order(groups, count)
    with storage.writing(url) as path:
        with pa.ipc.new_file(path, rows.schema) as writer:
            for group in range(count):
                writer.write_batch(rows.take(order[bounds[group] : bounds[group + 1]]))
        return FileChecksum.of(path, len(rows))


def _collect(urls: Sequence[str], group: int) -> list[pa.RecordBatch]:
    if all(map(storage.is_local, urls[:1])):
        return [_batch_of(url, group) for url in urls]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(_batch_of, urls, repeat(group)))


def _batch_of(url: str, group: int) -> pa.RecordBatch:
    try:
        with storage.reading(url) as stream:
            return pa.ipc.open_file(stream, options=_ONE_THREAD).get_batch(group)
    except (pa.ArrowInvalid, FileNotFoundError) as error:
        raise DamagedError(f"{url} is missing or damaged ({error}). The same command makes it again.") from None
