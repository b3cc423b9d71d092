"""Kernels that split a request among routes, and join the routes' answers.

An item's *place* is `route << 40 | position`. The answers are then the parts of a column whose node numbers are
the places, so the kernels that read a store also join them.
"""

from typing import Any

import numpy as np

from shardsage.runtime.channels import Reducers
from shardsage.store import draws
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.ids import ROW_BITS, ROW_MASK
from shardsage.store.native import Array, at, count_ones, kernel
from shardsage.store.shard import Mapped

_WORD_ROWS = 32
_WORTH_NARROWING = 256  # values


def build_index(copied: Array) -> Array:
    """Where a part's rows stand in a copy. A word has a bit for each of 32, above the count before them."""
    marks = np.zeros(-(-len(copied) // _WORD_ROWS) * _WORD_ROWS, bool)
    marks[: len(copied)] = copied
    before = offsets_of(marks.reshape(-1, _WORD_ROWS).sum(axis=1))[:-1]
    return np.packbits(marks, bitorder="little").view("<u4").astype(np.int64) << _WORD_ROWS | before


@kernel
def split(
    items: Array, shift: int, by_part: Array, local: int, index_bases: Array
) -> tuple[Array, Array, Array]:
    """The items in order of route, each route's bounds among them, and each item's place.

    An item is of the part `item >> shift`. A node that the index marks goes the `local` route, which is the
    last, under its row's number in the copy.
    """
    grouped, places = np.empty(len(items), np.int64), np.empty(len(items), np.int64)
    routes, bounds = np.empty(len(items), np.int32), np.zeros(local + 2, np.int64)
    for i in range(len(items)):
        item = items[i]
        route = by_part[item >> shift]
        if len(index_bases):
            word = at(index_bases[item >> ROW_BITS], np.int64)[(item & ROW_MASK) // _WORD_ROWS]
            marks, bit = word >> _WORD_ROWS, item & (_WORD_ROWS - 1)
            row = (word & 0xFFFFFFFF) + count_ones(marks & ((1 << bit) - 1))
            moved = -((marks >> bit) & np.int64(route != local))  # a mask, as a branch would be a coin toss
            item += moved & (row - (item & ROW_MASK))
            route += moved & (local - route)
        places[i], routes[i] = item, route
        bounds[route + 1] += 1
    for route in range(local + 1):
        bounds[route + 1] += bounds[route]
    ends = bounds.copy()
    for i in range(len(items)):
        route = np.uint32(routes[i])
        end = ends[route]
        grouped[np.uint64(end)], ends[route] = places[i], end + 1
        places[i] = np.int64(route) << ROW_BITS | (end - bounds[route])
    return grouped, bounds, places


@kernel
def grouped_like(values: Array, bounds: Array, places: Array) -> Array:
    """A value for each item, in the order that `split` gave the items."""
    out = np.empty_like(values)
    for i in range(len(values)):
        out[bounds[places[i] >> ROW_BITS] + (places[i] & ROW_MASK)] = values[i]
    return out


@kernel
def split_lists(
    offsets: Array, places: Array, weights: Array, routes: int
) -> tuple[Array, Array, tuple[Array, Array, Array]]:
    """Each route gets a list for every target of which it has some edges.

    Returns the offsets of each route's lists, how many it has, and the lists that join the answers: for each
    target, the places of its pieces and their total weights.
    """
    targets = len(offsets) - 1
    own_offsets, lengths = np.empty((routes, targets + 2), np.int64), np.zeros(routes, np.int64)
    own_offsets[:, 0] = 0
    room = min(len(places), routes * targets) + 1
    starts, pieces, totals = (
        np.zeros(targets + 1, np.int64),
        np.empty(room, np.int64),
        np.empty(room, np.float32),
    )
    ends, sums, count = np.zeros(routes, np.int64), np.zeros(routes, np.float64), 0
    for i in range(targets):
        for edge in range(offsets[i], offsets[i + 1]):
            place = places[np.uint64(edge)]
            ends[np.uint64(place >> ROW_BITS)] = (place & ROW_MASK) + 1
            if len(weights):
                sums[place >> ROW_BITS] += weights[edge]
        for route in range(routes):
            edges = ends[route] - own_offsets[route, lengths[route]]
            own_offsets[route, lengths[route] + 1] = ends[route]  # these writes count only if it has edges
            pieces[count], totals[count] = (
                route << ROW_BITS | lengths[route],
                sums[route] if len(weights) else edges,
            )
            lengths[route] += edges > 0
            count += edges > 0
            sums[route] = 0
        starts[i + 1] = count
    return own_offsets, lengths, (starts, pieces[:count], totals[:count])


def joined_lists(answers: dict[int, CSR], places: Array) -> CSR:
    """The list at each place."""
    starts, counts = draws.spans(Mapped.of({r: a.offsets for r, a in answers.items()}).bases, places, draws.ALL)
    offsets = offsets_of(counts)

    def join(by_route: dict[int, Array]) -> Array:
        out = (mapped := Mapped.of(by_route)).empty(offsets[-1])
        _copy_lists(mapped.bases, places, starts, offsets, out)
        return out

    weights = {route: answer.weights for route, answer in answers.items() if answer.weights is not None}
    return CSR(offsets, join({r: a.nodes for r, a in answers.items()}), join(weights) if weights else None)


@kernel
def _copy_lists(bases: Array, places: Array, starts: Array, offsets: Array, out: Array) -> None:
    for i in range(len(places)):
        source, into = at(bases[places[i] >> ROW_BITS] + starts[i] * out.itemsize, out), out[offsets[i] :]
        for j in range(offsets[i + 1] - offsets[i]):
            into[j] = source[j]


def _pickled(array: Array) -> Any:
    """Node numbers and offsets travel in 32 bits, where those that the parts and the rows use fit in them."""
    if array.dtype == np.int64 and array.size >= _WORTH_NARROWING:
        used = int(np.bitwise_or.reduce(array, axis=None))
        row_bits = (used & ROW_MASK).bit_length()
        if used >= 0 and row_bits + (used >> ROW_BITS).bit_length() <= 32:
            return _unpickled, (_narrowed(array.ravel(), row_bits), row_bits, array.shape)
    return array.__reduce_ex__(5)


def _unpickled(narrow: Array, row_bits: int, shape: tuple[int, ...]) -> Array:
    return _widened(narrow, row_bits).reshape(shape)


REDUCERS: Reducers = {np.ndarray: _pickled}


@kernel
def _narrowed(numbers: Array, row_bits: int) -> Array:
    out = np.empty(len(numbers), np.uint32)
    for i in range(len(numbers)):
        out[i] = numbers[i] >> ROW_BITS << row_bits | numbers[i] & ROW_MASK
    return out


@kernel
def _widened(narrow: Array, row_bits: int) -> Array:
    out = np.empty(len(narrow), np.int64)
    for i in range(len(narrow)):
        out[i] = np.int64(narrow[i]) >> row_bits << ROW_BITS | np.int64(narrow[i]) & ((1 << row_bits) - 1)
    return out
