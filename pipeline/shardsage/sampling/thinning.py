"""A fixed sample of each node's neighbours, for inference that does not read them all.

The choice follows from a hash of the two nodes' keys. So it is the same every night, and a new edge seldom
changes it for a node with many.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.store import draws
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.files import as_numpy
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, adjacency_columns


def thinned(store: Store, edges: Adjacency, fanouts: list[int], seed: int) -> list[Adjacency]:
    """For each fanout, that many of a node's neighbours.

    Without weights a shorter list is the start of a longer one, so one table serves all fanouts.
    """

    def stored(fanout: int) -> Adjacency:
        build = partial(_thinned, edges, fanout if edges.weighted else max(fanouts), seed)
        return Adjacency(store.cached("sampled", build).table, edges.keys, edges.weighted, fanout)

    return list(map(stored, fanouts))


def thin(reader: Reader, keys: Array, lists: CSR, fanout: int, seed: int) -> CSR:
    """`keys` are the targets'. With weights, the mean over the sample estimates the weighted mean of all."""
    offsets, streams = offsets_of(np.minimum(lists.counts, fanout)), hashed(keys, salt(seed, "thinning"))
    arguments = lists.offsets, streams, reader.gather(reader.keys, lists.nodes), salt("thinning"), offsets
    if lists.weights is None:
        return lists.take(offsets, draws.smallest(*arguments))
    chosen, weights = draws.by_priority(*arguments, lists.weights)
    return CSR(offsets, lists.nodes[chosen], weights)


def _thinned(edges: Adjacency, fanout: int, seed: int, reader: Reader, part: int) -> dict[str, pa.Array]:
    keys = as_numpy(reader.layout.nodes.read(part)["key"])
    return adjacency_columns(thin(reader, keys, edges.whole_part(part), fanout, seed))
