"""Kernels that draw from mapped adjacency lists.

They first choose the addresses of all their draws and read them in a second loop, which lets the
processor wait for many cache misses at once.
"""

import numpy as np

from shardsage.store.hashing import draw, mix, unit
from shardsage.store.ids import MISSING, ROW_BITS, address
from shardsage.store.native import Array, at, below, inline, kernel, prefetch

ALL = 1 << 62  # the fanout that takes every neighbour
_AHEAD = 64
_MARKS = 4096
_FEW = 256


@inline
def _first_above(sums: int, start: int, stop: int, value: float) -> int:
    """The first edge whose cumulative weight exceeds `value`, or the last edge."""
    stop -= 1
    while start < stop:
        middle = (start + stop) >> 1
        if at(sums, np.float64)[middle] > value:
            stop = middle
        else:
            start = middle + 1
    return start


@inline
def _read_in_place(addresses: Array) -> None:
    """Replace each address by the number stored there, and address 0 by MISSING."""
    for i in range(len(addresses)):
        if i + 2 * _AHEAD < len(addresses):
            prefetch(addresses[i + 2 * _AHEAD])
        addresses[i] = at(addresses[i], np.int64)[0] if addresses[i] else MISSING


@kernel
def spans(offset_bases: Array, nodes: Array, limit: int) -> tuple[Array, Array]:
    """Where each node's list starts, and its length."""
    starts, degrees = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    for i in range(len(nodes)):
        if i + _AHEAD < len(nodes):
            prefetch(address(offset_bases, nodes[i + _AHEAD], 8))
        bounds = at(address(offset_bases, nodes[i], 8), np.int64)
        starts[i], degrees[i] = bounds[0], min(bounds[1] - bounds[0], limit)
    return starts, degrees


def counts(degrees: Array, fanout: int, replace: bool) -> Array:
    """How many `sample` draws from lists of these lengths."""
    return (degrees > 0) * fanout if replace else np.minimum(degrees, fanout)


@kernel
def sample(
    node_bases: Array,
    sum_bases: Array,  # cumulative weights; empty draws uniformly
    nodes: Array,
    keys: Array,
    starts: Array,
    degrees: Array,
    offsets: Array,  # of the output: how many to draw for each node
    replace: bool,
    rng_key: np.uint64,
) -> tuple[Array, Array]:
    """Neighbours and their weights in a mean (empty without weights).

    A list that is taken whole keeps its weights. A draw by weight has already used them, and counts 1.
    """
    weighted = len(sum_bases) > 0
    out = np.empty(offsets[-1], np.int64)
    weights = np.empty(offsets[-1] if weighted else 0, np.float32)
    marks = np.zeros(_MARKS, np.int32)  # the last target that drew a position with these low bits
    for i in range(len(nodes)):
        first, count, start, degree = offsets[i], offsets[i + 1] - offsets[i], starts[i], degrees[i]
        base = node_bases[nodes[i] >> ROW_BITS] + 8 * start
        sums = sum_bases[nodes[i] >> ROW_BITS] + 8 * start if weighted else 0
        stream = mix(keys[i] ^ rng_key)
        if count == degree and not replace:
            for j in range(count):
                out[first + j] = base + 8 * j
            for j in range(count if weighted else 0):
                weights[first + j] = at(sums, np.float64)[j] - (at(sums, np.float64)[j - 1] if j else 0.0)
        elif weighted:
            for j in range(count):
                # Without replacement, evenly spaced points from one random start (systematic sampling).
                point = unit(draw(stream, j)) if replace else (j + unit(draw(stream, 0))) / count
                out[first + j] = base + 8 * _first_above(
                    sums, 0, degree, point * at(sums, np.float64)[degree - 1]
                )
                weights[first + j] = 1
        elif replace:
            for j in range(count):
                out[first + j] = base + 8 * below(draw(stream, j), degree)
        else:
            for j in range(count):  # Floyd's algorithm: every subset is equally likely
                last = degree - count + j
                position = below(draw(stream, j), last + 1)
                if marks[position & (_MARKS - 1)] == i + 1:
                    if degree <= _MARKS:
                        position = last
                    else:
                        for earlier in range(first, first + j):
                            if out[earlier] == base + 8 * position:
                                position = last
                marks[position & (_MARKS - 1)] = i + 1
                out[first + j] = base + 8 * position
    _read_in_place(out)
    return out, weights


@kernel
def step(offset_bases: Array, node_bases: Array, sum_bases: Array, nodes: Array, bits: Array) -> Array:
    """One step of each walker, decided by its random bits. MISSING at a dead end, and ever after."""
    out = np.zeros(len(nodes), np.int64)
    for i in range(len(nodes)):
        if i + _AHEAD < len(nodes) and nodes[i + _AHEAD] != MISSING:
            prefetch(address(offset_bases, nodes[i + _AHEAD], 8))
        if nodes[i] == MISSING:
            continue
        bounds, part = at(address(offset_bases, nodes[i], 8), np.int64), nodes[i] >> ROW_BITS
        start, stop = bounds[0], bounds[1]
        if start == stop:
            continue
        if len(sum_bases):
            total = at(sum_bases[part], np.float64)[stop - 1]
            edge = _first_above(sum_bases[part], start, stop, unit(bits[i]) * total)
        else:
            edge = start + below(bits[i], stop - start)
        out[i] = node_bases[part] + 8 * edge
    _read_in_place(out)
    return out


@kernel
def locate(sum_bases: Array, sizes: Array, parts: Array, values: Array) -> Array:
    """For each value, the number of the first row of its part whose cumulative weight exceeds it."""
    out = np.empty(len(parts), np.int64)
    for i in range(len(parts)):
        out[i] = parts[i] << ROW_BITS | _first_above(sum_bases[parts[i]], 0, sizes[parts[i]], values[i])
    return out


@kernel
def search_events(
    offset_bases: Array, relation_bases: Array, time_bases: Array, nodes: Array, relations: int, bounds: Array
) -> Array:
    """int64 [nodes, relations, 1 + bounds]: the number of each relation's first event, and from each bound on.

    A node's events are consecutive rows of its part, by relation and time. Those without a time come first.
    """
    out = np.empty((len(nodes), relations, 1 + len(bounds)), np.int64)
    for i in range(len(nodes)):
        span, part = at(address(offset_bases, nodes[i], 8), np.int64), nodes[i] >> ROW_BITS
        numbers, times = at(relation_bases[part], np.int32), at(time_bases[part], np.float64)
        for relation in range(relations):
            for j in range(1 + len(bounds)):
                start, stop = span[0], span[1]
                while start < stop:
                    middle = (start + stop) >> 1
                    own = numbers[middle] >> 1
                    if own > relation or (own == relation and (j == 0 or times[middle] >= bounds[j - 1])):
                        stop = middle
                    else:
                        start = middle + 1
                out[i, relation, j] = part << ROW_BITS | start
    return out


@kernel
def smallest(offsets: Array, streams: Array, keys: Array, rng_key: np.uint64, kept: Array) -> Array:
    """The edges with each list's smallest hash of its target's stream and their key, in rising order.

    `kept` is the output's offsets. Hashes are uniform, so a bar lets little more than enough through, and
    those are ranked by counting, which vectorises where a sort would branch.
    """
    out, longest = np.empty(kept[-1] + 1, np.int64), np.diff(offsets).max() if len(streams) else 0
    ranks, edges = np.empty(longest, np.int64), np.empty(longest, np.int64)
    for i in range(len(streams)):
        wanted, degree, found = kept[i + 1] - kept[i], offsets[i + 1] - offsets[i], 0
        share = (1.25 * wanted + 8) / max(degree, 1)
        while found < wanted:
            bar, found = np.uint64(share * 2.0**64) if share < 1 else ~np.uint64(0), 0
            for edge in range(offsets[i], offsets[i + 1]):
                rank = mix(mix(streams[i] ^ keys[edge]) ^ rng_key)
                ranks[found], edges[found] = np.int64(rank ^ np.uint64(1 << 63)), edge
                found += int(rank <= bar)
            share *= 2
        if found > _FEW:
            out[kept[i] : kept[i + 1]] = edges[np.argsort(ranks[:found])[:wanted]]
            continue
        for j in range(found):
            place, own = 0, ranks[j]
            for other in range(found):
                place += ranks[other] < own + (other < j)  # nodes of two types may share a key
            out[kept[i] + place if place < wanted else -1] = edges[j]
    return out[:-1]


@kernel
def by_priority(
    offsets: Array, streams: Array, keys: Array, rng_key: np.uint64, kept: Array, weights: Array
) -> tuple[Array, Array]:
    """`smallest` by weight: priority sampling (Duffield, Lund and Thorup, 2007). Also gives the new weights.

    An edge's priority is its weight over its hash in (0, 1]. The highest stay, and each weighs at least as
    much as the highest priority that did not, which makes weighted sums unbiased.
    """
    out, shares = np.empty(kept[-1], np.int64), np.empty(kept[-1], np.float32)
    for i in range(len(streams)):
        first, wanted = offsets[i], kept[i + 1] - kept[i]
        priorities = np.empty(offsets[i + 1] - first)
        for j in range(len(priorities)):
            priorities[j] = weights[first + j] / (
                unit(mix(mix(streams[i] ^ keys[first + j]) ^ rng_key)) + 2.0**-53
            )
        order = np.argsort(-priorities)
        floor = priorities[order[wanted]] if wanted < len(order) else 0.0
        for j in range(wanted):
            out[kept[i] + j], shares[kept[i] + j] = first + order[j], max(weights[first + order[j]], floor)
    return out, shares


@kernel
def shuffled_edges(offsets: Array, keys: Array, rng_key: np.uint64) -> Array:
    """The edges of each list in a random order that depends on its target's key (Fisher–Yates)."""
    out = np.empty(offsets[-1], np.int64)
    for i in range(len(keys)):
        first, stream = offsets[i], mix(keys[i] ^ rng_key)
        for j in range(offsets[i + 1] - first):
            other = first + below(draw(stream, j), j + 1)
            out[first + j] = out[other]
            out[other] = first + j
    return out
