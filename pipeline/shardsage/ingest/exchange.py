"""The exchange between ingest's tasks.

A reading task writes one file per batch, with a record batch for each part. A building task fetches its
own record batch from each file, so files grow in number with the input, not with input × shards.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardsage import storage
from shardsage.graph.lists import group_order
from shardsage.graph.native import Array


def scatter(url: str, rows: pa.RecordBatch, groups: Array, count: int) -> str:
    order, bounds = group_order(groups, count)
    with storage.writing(url) as path, pa.ipc.new_file(path, rows.schema) as writer:
        for group in range(count):
            writer.write_batch(rows.take(order[bounds[group] : bounds[group + 1]]))
    return url


def collect(urls: Sequence[str], group: int) -> Iterator[pa.RecordBatch]:
    for url in urls:
        with storage.reading(url) as stream:
            yield pa.ipc.open_file(stream).get_batch(group)
