"""Chosen rows of a published run, read from its Parquet files."""

from functools import partial

import numpy as np

from shardsage.publish.manifest import part_path
from shardsage.publish.reading import read_embeddings
from shardsage.store.cache import Store
from shardsage.store.ids import by_part
from shardsage.store.native import Array


def published_rows(store: Store, folder: str, dim: int, nodes: Array) -> Array:
    """float32 [nodes, dim]."""
    wanted, positions = np.unique(nodes, return_inverse=True)
    work = [(part_path(store.layout, part), rows) for part, rows in by_part(wanted).items()]
    found = store.cluster.map("reading embeddings", partial(_read, folder), work)
    return np.concatenate([np.empty((0, dim), np.float32), *found])[positions]


def _read(folder: str, work: tuple[str, Array]) -> Array:
    return read_embeddings(f"{folder}/{work[0]}", work[1])
