"""A node's three names.

- Its **id** is the user's value.
- Its **key** is a 64-bit hash of the id and the node type. It never changes, so it seeds all randomness.
  Shards split the key range evenly.
- Its **number** is `part << 40 | row`, where a part is one node type's share of one shard:
  `part = type index · shards + shard`.
"""

import numpy as np
import pyarrow as pa

from shardsage.graph.hashing import hashed, mix
from shardsage.graph.native import Array, at, below, inline, kernel, prefetch

ROW_BITS = 40
ROW_MASK = (1 << ROW_BITS) - 1
MISSING = -1  # the number of no node
_AHEAD = 16


def numbers(part: int, rows: Array) -> Array:
    return rows.astype(np.int64, copy=False) | (part << ROW_BITS)


def by_part(nodes: Array) -> dict[int, Array]:
    """The rows of each part, from rising numbers."""
    parts, firsts = np.unique(nodes >> ROW_BITS, return_index=True)
    return dict(zip(parts.tolist(), np.split(nodes & ROW_MASK, firsts)[1:], strict=True))


@inline
def address(bases: Array, number: int, row_bytes: int) -> int:
    """Where a node's row starts in a mapped column."""
    return bases[number >> ROW_BITS] + (number & ROW_MASK) * row_bytes


def keys_of(ids: pa.Array, type_salt: np.uint64) -> Array:
    """Keys of integer or string ids without nulls. Integers of any width agree, and never collide."""
    if pa.types.is_integer(ids.type):
        return hashed(ids.to_numpy().astype(np.int64, copy=False), type_salt)
    _, offsets, data = (ids := ids.cast(pa.large_binary())).buffers()
    bounds = np.frombuffer(offsets, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    return _string_keys(bounds, np.frombuffer(data or b"", np.uint8), type_salt)


@kernel
def _string_keys(bounds: Array, data: Array, type_salt: np.uint64) -> Array:
    keys = np.empty(max(len(bounds) - 1, 0), np.uint64)
    for i in range(len(keys)):
        key = mix(type_salt + np.uint64(bounds[i + 1] - bounds[i]))
        for start in range(bounds[i], bounds[i + 1], 8):
            word = np.uint64(0)
            for j in range(start, min(start + 8, bounds[i + 1])):
                word = word << np.uint64(8) | np.uint64(data[j])
            key = mix(key ^ word)
        keys[i] = key
    return keys


@kernel
def shards_of(keys: Array, shards: int) -> Array:
    out = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        out[i] = below(keys[i], shards)
    return out


@inline
def _first_slot(key: np.uint64, slots: int) -> int:
    return below(key << np.uint64(24), slots)  # the top bits chose the shard


@kernel
def build_index(keys: Array) -> Array:
    """An open-addressing table of one part: each slot holds a row + 1, or 0."""
    slots = np.zeros(3 * len(keys) + 1, np.uint32)
    for row in range(len(keys)):
        slot = _first_slot(keys[row], len(slots))
        while slots[slot]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        slots[slot] = row + 1
    return slots


class KeyIndex:
    """Distinct, well-mixed keys in memory, and the position of any key among them."""

    def __init__(self, keys: Array) -> None:
        self._keys = np.array(keys, np.uint64)
        self._slots = build_index(self._keys)

    def find(self, keys: Array) -> Array:
        """MISSING for a key that is not here."""
        stored, slots, count = np.array(
            [[self._keys.ctypes.data], [self._slots.ctypes.data], [len(self._slots)]]
        )
        return look_up(stored, slots, count, np.zeros(len(keys), np.int64), keys)


@kernel
def look_up(key_bases: Array, slot_bases: Array, slot_counts: Array, parts: Array, keys: Array) -> Array:
    """The number of each key in its part, or MISSING."""
    out = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        if i + 2 * _AHEAD < len(keys):
            part = parts[i + 2 * _AHEAD]
            prefetch(slot_bases[part] + 4 * _first_slot(keys[i + 2 * _AHEAD], slot_counts[part]))
            part = parts[i + _AHEAD]
            likely = at(slot_bases[part], np.uint32)[_first_slot(keys[i + _AHEAD], slot_counts[part])]
            prefetch(key_bases[part] + 8 * (np.int64(likely) - 1))
        part = parts[i]
        slots, stored = at(slot_bases[part], np.uint32), at(key_bases[part], np.uint64)
        slot = _first_slot(keys[i], slot_counts[part])
        while slots[slot] and stored[np.int64(slots[slot]) - 1] != keys[i]:
            slot = slot + 1 if slot + 1 < slot_counts[part] else 0
        out[i] = part << ROW_BITS | (np.int64(slots[slot]) - 1) if slots[slot] else MISSING
    return out
