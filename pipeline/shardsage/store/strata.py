"""Drawing from the events before a time: the newest one by one, and older ones ever more sparsely.

The past of each relation is cut into as many strata as the fanout, which widen geometrically with age, and one
event is drawn from each. Weighted by the width of their strata, the draws count the past exactly, and estimate
any sum over it without bias.
"""

import numpy as np

from shardsage.store.hashing import draw, mix
from shardsage.store.ids import ROW_BITS, address
from shardsage.store.native import Array, at, below, inline, kernel, prefetch

_AHEAD = 6


@inline
def _first_from(numbers: int, times: int, start: int, stop: int, relation: int, limit: float) -> int:
    """The first event of a later relation, or of this one and not before the limit. NaN is before any."""
    while start < stop:
        middle = (start + stop) >> 1
        if at(numbers, np.int32)[middle] > relation or at(times, np.float64)[middle] >= limit:
            stop = middle
        else:
            start = middle + 1
    return start


@kernel
def sample_past(
    offset_bases: Array,
    relation_bases: Array,
    time_bases: Array,
    nodes: Array,
    keys: Array,
    limits: Array,
    room: int,  # at least the number of draws
    fanout: int,
    rng_key: np.uint64,
) -> tuple[Array, Array, Array]:
    """Offsets, the events' numbers, and the widths of their strata; by relation, the oldest first.

    A node's events are consecutive rows of its part, by relation and time. Those without a time come first.
    """
    offsets, out, widths = (
        np.zeros(len(nodes) + 1, np.int64),
        np.empty(room, np.int64),
        np.empty(room, np.float32),
    )
    for i in range(len(nodes)):
        prefetch(address(offset_bases, nodes[min(i + 2 * _AHEAD, len(nodes) - 1)], 8))
        ahead = nodes[min(i + _AHEAD, len(nodes) - 1)]
        first, stop = (
            at(address(offset_bases, ahead, 8), np.int64)[0],
            at(address(offset_bases, ahead, 8), np.int64)[1],
        )
        for event in (first, (first + stop) >> 1, stop - 1):
            prefetch(relation_bases[ahead >> ROW_BITS] + 4 * event)
            prefetch(time_bases[ahead >> ROW_BITS] + 8 * event)
        span, part = at(address(offset_bases, nodes[i], 8), np.int64), nodes[i] >> ROW_BITS
        numbers, times, start, filled = relation_bases[part], time_bases[part], span[0], offsets[i]
        while start < span[1]:
            relation = at(numbers, np.int32)[start]
            stop = _first_from(numbers, times, start, span[1], relation, limits[i])
            count, stream = stop - start, draw(mix(keys[i] ^ rng_key), relation)
            taken, passed = min(count, fanout), 0
            dated = count > fanout and not np.isnan(at(times, np.float64)[stop - 1])
            for left in range(taken, 0, -1):
                width = (count - passed) // left
                if dated and left > 1 and count - passed > left:
                    width = max(1, int((passed + 1) * (((count + 1) / (passed + 1)) ** (1 / left) - 1)))
                event = stop - 1 - passed - below(draw(stream, left), width)
                out[filled + left - 1], widths[filled + left - 1] = part << ROW_BITS | event, width
                passed += width
            filled += taken
            start = _first_from(numbers, times, stop, span[1], relation, np.nan)
        offsets[i + 1] = filled
    return offsets, out[: offsets[-1]], widths[: offsets[-1]]
