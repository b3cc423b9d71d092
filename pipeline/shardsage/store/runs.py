"""Lists by relation: a node's list is a series of *runs*, one for each relation that it has edges in.

A run is stored as one int64, `relation << 40 | length`, so reading a node takes no time for the others.
"""

import numpy as np

from shardsage.store.csr import CSR
from shardsage.store.hashing import draw
from shardsage.store.native import Array, kernel

_LENGTH_BITS = 40
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1


def find(offsets: Array, relations: Array) -> CSR:
    """Each list's runs, from the relation of each edge."""
    begins = np.diff(relations, prepend=-1) != 0
    begins[offsets[:-1][np.diff(offsets) > 0]] = True
    firsts = np.flatnonzero(begins)
    lengths = np.diff(firsts, append=len(relations))
    return CSR(np.searchsorted(firsts, offsets), relations[firsts].astype(np.int64) << _LENGTH_BITS | lengths)


def lengths_of(runs: CSR) -> Array:
    return runs.nodes & _LENGTH_MASK


def relations_of(runs: CSR) -> Array:
    return runs.nodes >> _LENGTH_BITS


@kernel
def as_lists(offsets: Array, runs: Array, nodes: Array, keys: Array, starts: Array) -> tuple[Array, ...]:
    """For each run: its node, a key of its own for random draws, and where it starts."""
    owners, streams, firsts = np.empty_like(runs), np.empty(len(runs), np.uint64), np.empty_like(runs)
    for i in range(len(nodes)):
        start = starts[i]
        for run in range(offsets[i], offsets[i + 1]):
            owners[run], streams[run], firsts[run] = nodes[i], draw(keys[i], runs[run] >> _LENGTH_BITS), start
            start += runs[run] & _LENGTH_MASK
    return owners, streams, firsts


@kernel
def by_relation(offsets: Array, relations: Array, strata: Array, count: int) -> tuple[Array, ...]:
    """Regroups edges, in any order within their targets, into a list for each relation and target that has any.

    Gives the edges' new order; the lists' offsets, targets and summed strata; and each relation's first list.
    """
    places, bounds, last = np.zeros(count + 1, np.int64), np.zeros(count + 1, np.int64), np.full(count, -1)
    for i in range(len(offsets) - 1):
        for relation in relations[offsets[i] : offsets[i + 1]]:
            places[relation + 1] += 1
            bounds[relation + 1] += last[relation] != i
            last[relation] = i
    places, bounds, last = np.cumsum(places), np.cumsum(bounds), np.full(count, -1)
    order, firsts = np.empty(len(relations), np.int64), np.full(bounds[-1] + 1, len(relations))
    owners, sizes, current = np.empty(bounds[-1], np.int64), np.zeros(bounds[-1], np.float32), bounds - 1
    for i in range(len(offsets) - 1):
        edge = offsets[i]
        while edge < offsets[i + 1]:
            relation = relations[edge]
            place, size = places[relation], 0.0
            if last[relation] != i:
                current[relation] += 1
                last[relation], firsts[current[relation]], owners[current[relation]] = i, place, i
            while edge < offsets[i + 1] and relations[edge] == relation:
                order[place], size, place, edge = edge, size + strata[edge], place + 1, edge + 1
            places[relation] = place
            sizes[current[relation]] += size
    return order, firsts, owners, sizes, bounds
