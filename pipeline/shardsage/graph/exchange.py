"""How tasks send rows to the tasks that build each part.

A reading task writes one file per batch, with a record batch for each part. A building task fetches its
own record batch from each file, so files grow in number with the input, not with input × shards.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.graph.files import as_numpy, ragged
from shardsage.graph.ids import ROW_BITS
from shardsage.graph.lists import group_order
from shardsage.graph.native import Array
from shardsage.graph.pairs import Packing, in_order
from shardsage.records import Receipt

_REQUESTS_AT_ONCE = 8
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_EDGE_TYPES = {"pair": np.int64, "weight": np.float32, "split": np.uint8, "time": np.float64}


def scatter(url: str, rows: pa.RecordBatch, groups: Array, count: int) -> Receipt:
    order, bounds = group_order(groups, count)
    with storage.writing(url) as path:
        with pa.ipc.new_file(path, rows.schema) as writer:
            for group in range(count):
                writer.write_batch(rows.take(order[bounds[group] : bounds[group + 1]]))
        return Receipt.of(path, len(rows))


def collect(urls: Sequence[str], group: int) -> list[pa.RecordBatch]:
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


def scatter_edges(
    url: str, packing: Packing, targets: Array, neighbors: Array, attributes: dict[str, Array], parts: int
) -> Receipt:
    rows = pa.record_batch({"pair": packing.pack(targets, neighbors), **attributes})
    return scatter(url, rows, targets >> ROW_BITS, parts)


def collect_edges(
    urls: Sequence[str],
    packing: Packing,
    part: int,
    rows: int,
    names: Sequence[str],
    held: dict[str, Array] | None = None,
) -> dict[str, pa.Array]:
    """The columns of a part's edge file, with the attributes in `names`. `held` adds edges in sorted order."""
    batches = collect(urls, part)
    joined = {
        name: np.concatenate([np.empty(0, _EDGE_TYPES[name]), *(as_numpy(batch[name]) for batch in batches)])
        for name in ["pair", *names]
    }
    joined = in_order(joined)
    if held:
        places = np.searchsorted(held["pair"], joined["pair"])
        joined = {name: np.insert(held[name], places, values) for name, values in joined.items()}
    offsets, neighbors, attributes = packing.to_lists(joined, rows)
    return {name: ragged(offsets, values) for name, values in {"neighbors": neighbors, **attributes}.items()}
