"""Kernels that read rows of a mapped column by node number.

An array in memory is a column with one part, whose numbers are its row indices, so the model's layers
use the same kernels. `like` is any array of the column's type.
"""

import numpy as np

from shardsage.store.ids import ROW_BITS, address
from shardsage.store.native import Array, at, inline, kernel, narrow, prefetch, prefetch_bytes, times, widen

Rows = tuple[Array, Array, Array, int]  # by part, the bases and a row's bytes; `like`; and the `lead_of` rows

_BYTES_AHEAD = 8192


@inline
def lead_of(row_bytes: int) -> int:
    """How many rows ahead to prefetch."""
    return max(6, _BYTES_AHEAD // max(row_bytes, 128))


@inline
def _prefetch_row(bases: Array, nodes: Array, i: int, row_bytes: int) -> None:
    ahead = i + lead_of(row_bytes)
    if ahead < len(nodes):
        prefetch_bytes(address(bases, nodes[ahead], row_bytes), min(row_bytes, _BYTES_AHEAD))


@kernel
def copy(bases: Array, nodes: Array, out: Array) -> None:
    """out[i] = the row of nodes[i], bit for bit."""
    width = out.shape[1]
    for i in range(len(nodes)):
        _prefetch_row(bases, nodes, i, width * out.itemsize)
        row = at(address(bases, nodes[i], width * out.itemsize), out)
        for j in range(width):
            out[i, j] = row[j]


@kernel
def copy_scalars(bases: Array, nodes: Array, out: Array) -> None:
    """The same for one value a row, with many more loads in flight."""
    for i in range(len(nodes)):
        prefetch(address(bases, nodes[min(i + 128, len(nodes) - 1)], out.itemsize))
        out[i] = at(address(bases, nodes[i], out.itemsize), out)[0]


@kernel
def convert(bases: Array, like: Array, nodes: Array, out: Array) -> None:
    """out[i] = the row of nodes[i], from one float type to another."""
    width = out.shape[1]
    for i in range(len(nodes)):
        _prefetch_row(bases, nodes, i, width * like.itemsize)
        row = at(address(bases, nodes[i], width * like.itemsize), like)
        for j in range(width):
            out[i, j] = narrow(widen(row[j]), out)


@inline
def _term(stored: Rows, nodes: Array, weights: Array, edge: int, skipped: int) -> tuple[Array, np.float32]:
    bases, sizes, like, lead = stored
    node, ahead = nodes[np.uint64(edge)], nodes[np.uint64(min(edge + lead, len(nodes) - 1))]
    size = sizes[np.uint64(ahead >> ROW_BITS)]
    prefetch_bytes(address(bases, ahead, size), min(size, _BYTES_AHEAD))
    start = address(bases, node, sizes[np.uint64(node >> ROW_BITS)]) + skipped
    return at(start, like), weights[np.uint64(edge)] if len(weights) else np.float32(1)


@inline
def add_terms(
    stored: Rows, nodes: Array, weights: Array, edge: int, stop: int, skipped: int, total: Array, width: int
) -> None:
    """Adds weight · row for each of these edges to `width` values, from a row's byte `skipped` on."""
    while edge + 4 <= stop:  # four rows at once keep more reads in flight
        a, wa = _term(stored, nodes, weights, edge, skipped)
        b, wb = _term(stored, nodes, weights, edge + 1, skipped)
        c, wc = _term(stored, nodes, weights, edge + 2, skipped)
        d, wd = _term(stored, nodes, weights, edge + 3, skipped)
        for j in range(width):
            total[j] = total[j] + times(wa, a[j]) + times(wb, b[j]) + times(wc, c[j]) + times(wd, d[j])
        edge += 4
    for rest in range(edge, stop):
        a, wa = _term(stored, nodes, weights, rest, skipped)
        for j in range(width):
            total[j] += times(wa, a[j])


@kernel
def weighted_sum(
    bases: Array, like: Array, offsets: Array, nodes: Array, weights: Array, scales: Array, out: Array
) -> None:
    """out[i] = scales[i] · Σ weight · row over target i's list, summed in float32."""
    width = out.shape[1]
    sizes, total = np.full(len(bases), width * like.itemsize), np.empty(width, np.float32)
    stored = bases, sizes, like, lead_of(width * like.itemsize)
    for i in range(len(out)):
        for j in range(width):
            total[j] = 0
        add_terms(stored, nodes, weights, offsets[i], offsets[i + 1], 0, at(total.ctypes.data, total), width)
        for j in range(width):
            out[i, j] = narrow(total[j] * scales[i], out)


@kernel
def maximum(bases: Array, like: Array, offsets: Array, nodes: Array, out: Array, winners: Array) -> None:
    """out[i] = max(0, the rows of target i's list), element by element.

    `winners` (int32, like `out`, or empty) gets the node that gave each value, or -1 where 0 did.
    """
    width = out.shape[1]
    row_bytes = width * like.itemsize
    best, who = np.empty(width, np.float32), np.empty(width, np.int32)
    for i in range(len(out)):
        for j in range(width):
            best[j], who[j] = 0, -1
        for edge in range(offsets[i], offsets[i + 1]):
            _prefetch_row(bases, nodes, edge, row_bytes)
            row, node = at(address(bases, nodes[edge], row_bytes), like), np.int32(nodes[edge])
            for j in range(width):
                value, held, holder = widen(row[j]), best[j], who[j]
                best[j] = value if value > held else held
                who[j] = node if value > held else holder
        for j in range(width):
            out[i, j] = narrow(best[j], out)
        for j in range(width if len(winners) else 0):
            winners[i, j] = who[j]
