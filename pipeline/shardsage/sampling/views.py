"""Views of the edges: the adjacency lists that messages and walks follow."""

from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.sampling.links import StoredEdges, Withheld
from shardsage.store import draws
from shardsage.store.cache import Store, name_of
from shardsage.store.csr import CSR, offsets_of, running_sums
from shardsage.store.files import as_numpy, ragged
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.pairs import Packing, in_order
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Split

Hidden = tuple[Column, Split]  # nodes of this split or a higher one


def message_edges(
    store: Store, *, weighted: bool, hidden: Hidden | None = None, withheld: Withheld | None = None
) -> Adjacency:
    """All relations together, less val and test edges, those of weight zero, and what the arguments hide."""
    relations = [relation for relation in store.snapshot.manifest.relations if relation.messages]
    weighted = weighted and any("weight" in relation.attributes for relation in relations)
    if withheld and not (withheld.links.relation.messages and (withheld.links.holdout or withheld.fold)):
        withheld = None
    keys = Column(store.layout.nodes, "key")
    if len(relations) == 1 and not hidden and not withheld and set(relations[0].attributes) <= {"time"}:
        return Adjacency(store.layout.edges(relations[0].name), keys)
    names = [relation.name for relation in relations]
    build = partial(_message_edges, names, store.snapshot.packing, weighted, hidden, withheld)
    key = (weighted, hidden and (name_of(hidden[0].table), hidden[1]), withheld)
    return Adjacency(store.cached("edges", key, build).table, keys, weighted)


def _message_edges(
    relations: list[str],
    packing: Packing,
    weighted: bool,
    hidden: Hidden | None,
    withheld: Withheld | None,
    reader: Reader,
    part: int,
) -> dict[str, pa.Array]:
    kept = []
    for relation in relations:
        edges = StoredEdges(reader, reader.layout.edges(relation), part)
        keep = edges.weighs(None) & (edges.splits(None) == Split.TRAIN)
        if withheld and withheld.links.relation.name == relation:
            keep &= ~withheld.covers(edges)
        if hidden:
            splits, lowest = hidden
            keep &= np.repeat(as_numpy(splits.table.read(part)[splits.name]) < lowest, edges.lists.counts)
            keep &= reader.gather(splits, edges.lists.nodes) < lowest
        kept.append(edges.lists.where(keep))
    return adjacency_columns(_union(kept, packing) if len(kept) > 1 else kept[0], weighted)


def _union(relations: list[CSR], packing: Packing) -> CSR:
    pairs = np.concatenate([packing.pack(lists.targets, lists.nodes) for lists in relations])
    weights = [np.ones(len(r.nodes), np.float32) if r.weights is None else r.weights for r in relations]
    offsets, nodes, merged = packing.to_lists(
        in_order({"pair": pairs, "weight": np.concatenate(weights)}), len(relations[0])
    )
    return CSR(offsets, nodes, merged["weight"])


def adjacency_columns(lists: CSR, weighted: bool) -> dict[str, pa.Array]:
    columns = {"neighbors": ragged(lists.offsets, lists.nodes)}
    if weighted:
        columns["cumulative"] = ragged(lists.offsets, running_sums(lists.offsets, lists.kernel_weights))
    return columns


def thinned(store: Store, edges: Adjacency, fanouts: list[int], seed: int) -> list[Adjacency]:
    """For each fanout, that many of a node's neighbours: those with the smallest hash of the two keys.

    The choice is the same every night, and a new edge seldom changes it for a node with many. Lists are in the
    order of that hash, so one table serves all fanouts.
    """
    key = (name_of(edges.table), edges.weighted, max(fanouts), seed)
    table = store.cached("sampled", key, partial(_thinned, edges, max(fanouts), seed)).table
    return [Adjacency(table, edges.keys, edges.weighted, fanout) for fanout in fanouts]


def thin(reader: Reader, keys: Array, lists: CSR, fanout: int, seed: int) -> CSR:
    """`keys` are the targets'."""
    offsets, streams = offsets_of(np.minimum(lists.counts, fanout)), hashed(keys, salt(seed, "thinning"))
    neighbor_keys = reader.gather(reader.keys, lists.nodes)
    return lists.take(offsets, draws.smallest(lists.offsets, streams, neighbor_keys, salt("thinning"), offsets))


def _thinned(edges: Adjacency, fanout: int, seed: int, reader: Reader, part: int) -> dict[str, pa.Array]:
    keys = as_numpy(reader.layout.nodes.read(part)["key"])
    return adjacency_columns(thin(reader, keys, edges.whole_part(part), fanout, seed), edges.weighted)
