"""Kernels that read rows of a mapped column by node number.

An array in memory is a column with one part, whose numbers are its row indices, so the model's layers
use the same kernels. `like` is any array of the column's type.
"""

import numpy as np

from shardsage.store.ids import address
from shardsage.store.native import Array, at, inline, kernel, narrow, prefetch, prefetch_bytes, widen

_BYTES_AHEAD = 8192


@inline
def _prefetch_row(bases: Array, nodes: Array, i: int, row_bytes: int) -> None:
    ahead = i + max(6, _BYTES_AHEAD // max(row_bytes, 128))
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
def _term(
    bases: Array, like: Array, nodes: Array, weights: Array, edge: int, row_bytes: int
) -> tuple[Array, np.float32]:
    _prefetch_row(bases, nodes, edge, row_bytes)
    return at(address(bases, nodes[edge], row_bytes), like), weights[edge] if len(weights) else np.float32(1)


@kernel
def weighted_sum(
    bases: Array, like: Array, offsets: Array, nodes: Array, weights: Array, scales: Array, out: Array
) -> None:
    """out[i] = scales[i] · Σ weight · row over target i's list, summed in float32."""
    width = out.shape[1]
    row_bytes = width * like.itemsize
    total = np.empty(width, np.float32)
    for i in range(len(out)):
        for j in range(width):
            total[j] = 0
        edge = offsets[i]
        while edge + 4 <= offsets[i + 1]:  # four rows at once keep more reads in flight
            a, wa = _term(bases, like, nodes, weights, edge, row_bytes)
            b, wb = _term(bases, like, nodes, weights, edge + 1, row_bytes)
            c, wc = _term(bases, like, nodes, weights, edge + 2, row_bytes)
            d, wd = _term(bases, like, nodes, weights, edge + 3, row_bytes)
            for j in range(width):
                total[j] += wa * widen(a[j]) + wb * widen(b[j]) + wc * widen(c[j]) + wd * widen(d[j])
            edge += 4
        for rest in range(edge, offsets[i + 1]):
            a, wa = _term(bases, like, nodes, weights, rest, row_bytes)
            for j in range(width):
                total[j] += wa * widen(a[j])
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
