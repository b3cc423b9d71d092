"""Ragged lists of neighbours in memory (CSR), and the ways to cut and join them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from shardsage.store.hashing import mix
from shardsage.store.native import Array, below, kernel, prefetch

NO_WEIGHTS = np.empty(0, np.float32)
_LEAST_WEIGHT = 2.0**-36  # beside 1, a running sum still holds this


@dataclass(frozen=True)
class CSR:
    """Target i has the neighbours `nodes[offsets[i]:offsets[i + 1]]`."""

    offsets: Array  # int64 [targets + 1], from 0
    nodes: Array  # int64 [edges]: node numbers, or in a Batch positions in the frontier
    weights: Array | None = None  # float32 [edges]; None weighs all alike

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def counts(self) -> Array:
        return np.diff(self.offsets)

    @property
    def targets(self) -> Array:
        """The target of each edge."""
        return np.repeat(np.arange(len(self)), self.counts)

    @property
    def kernel_weights(self) -> Array:
        return NO_WEIGHTS if self.weights is None else self.weights

    def mean_scales(self) -> Array:
        """float32 [targets]: what turns each target's weighted sum into a mean."""
        totals = self.counts if self.weights is None else np.bincount(self.targets, self.weights, len(self))
        return (1 / np.where(totals > 0, totals, 1)).astype(np.float32)

    def transposed(self, sources: int) -> "CSR":
        """Each source's targets, weighted by the source's share in their means."""
        order, offsets = group_order(self.nodes, sources)
        targets = self.targets[order]
        shares = self.mean_scales()[targets]
        return CSR(offsets, targets, shares if self.weights is None else shares * self.weights[order])

    def where(self, keep: Array) -> Self:
        """The same targets with only the edges marked in `keep`."""
        return self.take(np.searchsorted(edges := np.flatnonzero(keep), self.offsets), edges)

    def of_targets(self, rows: Array) -> Self:
        """These targets' lists, in this order."""
        offsets = offsets_of(counts := self.counts[rows])
        return self.take(offsets, np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], counts))

    def take(self, offsets: Array, edges: Array | slice) -> Self:
        weights = None if self.weights is None else self.weights[edges]
        return replace(self, offsets=offsets, nodes=self.nodes[edges], weights=weights)


def offsets_of(counts: Array) -> Array:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def row_chunks(offsets: Array, max_rows: int, max_edges: int) -> Iterator[slice]:
    """Runs of targets within both limits; a hub above the edge limit gets a run of its own."""
    start = 0
    while start < len(offsets) - 1:
        fitting = int(np.searchsorted(offsets, offsets[start] + max_edges, side="right")) - 1
        stop = min(max(fitting, start + 1), start + max_rows)
        yield slice(start, stop)
        start = stop


@kernel
def extend_frontier(frontier: Array, nodes: Array) -> tuple[Array, Array]:
    """Append the nodes that are new to a frontier of distinct nodes; also return each node's position."""
    total = len(frontier) + len(nodes)
    slots = np.zeros(2 * total + 1, np.int32)  # position + 1
    grown = np.empty(total, np.int64)
    positions = np.empty(total, np.int64)
    size = 0
    for i in range(total):
        ahead = i + 16 - len(frontier)
        if 0 <= ahead < len(nodes):
            prefetch(np.int64(slots.ctypes.data) + 4 * below(mix(np.uint64(nodes[ahead])), len(slots)))
        node = frontier[i] if i < len(frontier) else nodes[i - len(frontier)]
        slot = below(mix(np.uint64(node)), len(slots))
        while slots[slot] and grown[slots[slot] - 1] != node:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        if not slots[slot]:
            grown[size] = node
            size += 1
            slots[slot] = size
        positions[i] = slots[slot] - 1
    return grown[:size], positions[len(frontier) :]


@kernel
def group_order(groups: Array, count: int) -> tuple[Array, Array]:
    """A stable counting sort: the order that groups the items, and each group's bounds in it."""
    bounds = np.zeros(count + 2, np.int64)
    for group in groups:
        bounds[group + 2] += 1
    for group in range(count):
        bounds[group + 2] += bounds[group + 1]
    order = np.empty(len(groups), np.int64)
    for i in range(len(groups)):
        order[bounds[groups[i] + 1]] = i
        bounds[groups[i] + 1] += 1
    return order, bounds[:-1]


def differences(offsets: Array, sums: Array) -> Array:
    """The float32 weights behind `running_sums`."""
    weights, firsts = np.diff(sums, prepend=0), offsets[:-1][np.diff(offsets) > 0]
    weights[firsts] = sums[firsts]
    return weights.astype(np.float32)


def relative_weights(offsets: Array, weights: Array) -> Array:
    """Positive weights as float32, each list's scaled so that its largest is about 1. Only ratios matter."""
    counts = np.diff(offsets)
    largest = np.maximum.reduceat(weights, offsets[:-1][counts > 0]) if len(weights) else weights
    exponents = np.repeat(np.frexp(largest)[1], counts[counts > 0])  # a power of two rounds nothing
    return np.maximum(np.ldexp(weights, -exponents), _LEAST_WEIGHT).astype(np.float32)


@kernel
def running_sums(offsets: Array, weights: Array) -> Array:
    """float64 cumulative weights that start afresh in each list."""
    sums = np.empty(len(weights), np.float64)
    for i in range(len(offsets) - 1):
        total = 0.0
        for edge in range(offsets[i], offsets[i + 1]):
            total += weights[edge]
            sums[edge] = total
    return sums
