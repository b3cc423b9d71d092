"""Lists by relation: a node's list is a series of *runs*, one for each relation that it has edges in.

A run is stored as one int64, `relation << 40 | length`, so reading a node takes no time for the others.
"""

import math

import numpy as np

from shardsage.store.csr import CSR, group_order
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

    Gives the stretches of edges that stay together, in their new order, as their first edges and their
    lengths; the lists' offsets, targets and summed strata; and each relation's first list.
    """
    firsts, targets, found = np.empty(len(relations) + 1, np.int64), np.empty(len(relations), np.int64), 0
    sums = np.empty(len(relations), np.float32)
    for i in range(len(offsets) - 1):
        edge, stop = np.uint64(offsets[i]), np.uint64(offsets[i + 1])
        while edge < stop:
            firsts[found], targets[found], number, size = edge, i, relations[edge], 0.0
            while edge < stop and relations[edge] == number:
                size, edge = size + strata[edge], edge + np.uint64(1)
            sums[found], found = size, found + 1
    firsts[found] = len(relations)
    numbers = relations[firsts[:found]]
    order = group_order(numbers, count)[0]
    starts, lengths = firsts[order], firsts[order + 1] - firsts[order]
    stops, owners, sizes = np.zeros(found + 1, np.int64), np.empty(found, np.int64), np.zeros(found, np.float32)
    bounds, lists, filled = np.zeros(count + 1, np.int64), 0, 0
    for i in range(found):
        own, before = order[i], order[max(i - 1, 0)]
        if not i or numbers[own] != numbers[before] or targets[own] != targets[before]:
            owners[lists] = targets[own]
            bounds[numbers[own] + 1] += 1
            lists += 1
        sizes[lists - 1] += sums[own]
        stops[lists] = filled = filled + lengths[i]
    return starts, lengths, stops[: lists + 1], owners[:lists], sizes[:lists], np.cumsum(bounds)


def joined(values: Array, starts: Array, lengths: Array) -> Array:
    """These stretches of rows, which cover all of them, one after another."""
    out, words = np.empty(values.shape, values.dtype), values.itemsize // 4 * math.prod(values.shape[1:])
    _join(
        np.ascontiguousarray(values).ravel().view(np.uint32),
        words,
        starts,
        lengths,
        out.ravel().view(np.uint32),
    )
    return out


@kernel
def _join(values: Array, words: int, starts: Array, lengths: Array, out: Array) -> None:
    filled = np.uint64(0)
    for i in range(len(starts)):
        first, count = np.uint64(starts[i] * words), np.uint64(lengths[i] * words)
        for j in range(count):
            out[filled + j] = values[first + j]
        filled += count
