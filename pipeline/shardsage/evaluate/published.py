"""Chosen rows of a published run, read from its Parquet files."""

from functools import partial

import numpy as np
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.derive.store import Store
from shardsage.embed.manifest import RunManifest, part_path
from shardsage.errors import RunError
from shardsage.graph.files import as_numpy
from shardsage.graph.ids import ROW_BITS, ROW_MASK
from shardsage.graph.native import Array


def published_rows(store: Store, run: RunManifest, nodes: Array) -> Array:
    """float32 [nodes, dim]."""
    wanted, positions = np.unique(nodes, return_inverse=True)
    parts, firsts = np.unique(wanted >> ROW_BITS, return_index=True)
    work = [
        (part_path(store.layout, part), rows)
        for part, rows in zip(parts.tolist(), np.split(wanted & ROW_MASK, firsts)[1:], strict=True)
    ]
    found = store.cluster.map("reading embeddings", partial(_read, store.workdir.runs.entry(run.run)), work)
    return np.concatenate([np.empty((0, run.dim), np.float32), *found])[positions]


def _read(folder: str, work: tuple[str, Array]) -> Array:
    path, rows = work
    found, start = [], 0
    try:
        with storage.reading(f"{folder}/{path}") as stream:
            file = pq.ParquetFile(stream)
            for group in range(file.num_row_groups):
                stop = start + file.metadata.row_group(group).num_rows
                if len(here := rows[np.searchsorted(rows, start) : np.searchsorted(rows, stop)]):
                    column = file.read_row_group(group, ["embedding"])["embedding"].combine_chunks()
                    found.append(as_numpy(column)[here - start].astype(np.float32))
                start = stop
    except (FileNotFoundError, ValueError) as error:
        raise RunError(f"{folder}/{path} is missing or damaged: {error}") from None
    return np.concatenate(found)
