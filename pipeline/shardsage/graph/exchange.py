"""How tasks send rows to the tasks that build each part.

A reading task writes one file per batch, with a record batch for each part. A building task fetches its
own record batch from each file, so files grow in number with the input, not with input × shards.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.graph.files import as_numpy, ragged
from shardsage.graph.ids import ROW_BITS
from shardsage.graph.lists import group_order
from shardsage.graph.native import Array
from shardsage.graph.pairs import Packing

_EDGE_TYPES = {"pair": np.int64, "weight": np.float32, "split": np.uint8, "time": np.float64}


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


def scatter_edges(
    url: str, packing: Packing, targets: Array, neighbors: Array, attributes: dict[str, Array], parts: int
) -> str:
    rows = pa.record_batch({"pair": packing.pack(targets, neighbors), **attributes})
    return scatter(url, rows, targets >> ROW_BITS, parts)


def collect_edges(
    urls: Sequence[str], packing: Packing, part: int, rows: int, names: Sequence[str] = ()
) -> dict[str, pa.Array]:
    """The columns of a part's edge file. `names` are its attributes, in case no edge comes to show them."""
    batches = list(collect(urls, part))
    joined = {
        name: np.concatenate([np.empty(0, _EDGE_TYPES[name]), *(as_numpy(batch[name]) for batch in batches)])
        for name in (batches[0].schema.names if batches else ["pair", *names])
    }
    offsets, neighbors, attributes = packing.to_lists(joined.pop("pair"), joined, rows)
    return {name: ragged(offsets, values) for name, values in {"neighbors": neighbors, **attributes}.items()}
