"""A node's three names.

- Its **id** is the user's value.
- Its **key** is a 64-bit hash of the id and the node type. It never changes, so it seeds all randomness.
  Shards split the key range evenly.
- Its **number** is `part << 40 | row`, where a part is one node type's share of one shard:
  `part = type index · shards + shard`.
"""

import numpy as np
import pyarrow as pa

from shardsage.store.hashing import hashed, mix
from shardsage.store.native import Array, at, below, inline, kernel, prefetch

ROW_BITS = 40
ROW_MASK = (1 << ROW_BITS) - 1
MISSING = -1  # the number of no node
_AHEAD = 48


def numbers(part: int | Array, rows: Array) -> Array:
    return rows.astype(np.int64, copy=False) | (part << ROW_BITS)


def parts_of(nodes: Array) -> Array:
    return nodes >> ROW_BITS


def rows_of(nodes: Array) -> Array:
    return nodes & ROW_MASK


def bounds_of(parts: range) -> tuple[int, int]:
    """The numbers of the parts' nodes are at least the first, and below the second."""
    return parts.start << ROW_BITS, parts.stop << ROW_BITS


def by_part(nodes: Array) -> dict[int, Array]:
    """The rows of each part, from rising numbers."""
    parts, firsts = np.unique(nodes >> ROW_BITS, return_index=True)
    return dict(zip(parts.tolist(), np.split(nodes & ROW_MASK, firsts)[1:], strict=True))


@inline
def address(bases: Array, number: int, row_bytes: int) -> int:
    """Where a node's row starts in a mapped column."""
    return bases[np.uint64(number >> ROW_BITS)] + (number & ROW_MASK) * row_bytes


def keys_of(ids: pa.Array, type_salt: np.uint64) -> Array:
    """Keys of ids without nulls. Whole numbers of any type agree, and within 64 bits never collide."""
    if pa.types.is_decimal(ids.type):
        ids = ids.cast(pa.decimal128(38, 0))
        low, high = np.frombuffer(ids.buffers()[1], np.int64, 2 * len(ids), 16 * ids.offset).reshape(-1, 2).T
        beyond = high - (low >> 63)  # zero for a number that fits 64 bits
        return hashed(low ^ np.where(beyond, hashed(beyond, type_salt).view(np.int64), 0), type_salt)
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
def _bucket(key: np.uint64, shards: int, starts: int) -> int:
    """A shard's range of keys is cut evenly into `starts - 1` buckets."""
    return below(key * np.uint64(shards), starts - 1)


@kernel
def build_index(keys: Array, shards: int) -> Array:
    """The first row of each bucket, for one part's rising keys. Keys are uniform, so a bucket has about one."""
    starts = np.zeros(len(keys) + 2, np.uint32)
    for key in keys:
        starts[_bucket(key, shards, len(starts)) + 1] += 1
    for bucket in range(1, len(starts)):
        starts[bucket] += starts[bucket - 1]
    return starts


class KeyIndex:
    """Distinct, well-mixed keys in memory, and the position of any key among them."""

    def __init__(self, keys: Array) -> None:
        order = np.argsort(keys)
        self._keys, self._positions = keys[order], np.append(order, MISSING)
        self._starts = build_index(self._keys, 1)

    def find(self, keys: Array) -> Array:
        """MISSING for a key that is not here."""
        stored, starts, size = np.array(
            [[self._keys.ctypes.data], [self._starts.ctypes.data], [len(self._starts)]]
        )
        return self._positions[look_up(stored, starts, size, 1, np.zeros(len(keys), np.int64), keys)]


@kernel
def look_up(
    key_bases: Array, index_bases: Array, sizes: Array, shards: int, parts: Array, keys: Array
) -> Array:
    """The number of each key in its part, or MISSING."""
    out = np.empty(len(keys), np.int64)  # first the address of each key's bucket
    for i in range(len(keys)):
        out[i] = index_bases[parts[i]] + 4 * _bucket(keys[i], shards, sizes[parts[i]])
    for i in range(len(keys)):
        if i + 2 * _AHEAD < len(keys):
            prefetch(out[i + 2 * _AHEAD])
            prefetch(out[i + 2 * _AHEAD] + 4)
            rows, base = at(out[i + _AHEAD], np.uint32), key_bases[parts[i + _AHEAD]]
            prefetch(base + 8 * np.int64(rows[0]))
            prefetch(base + 8 * np.int64(rows[1]) - 8)
        rows, stored, found = at(out[i], np.uint32), at(key_bases[parts[i]], np.uint64), MISSING
        for row in range(np.int64(rows[0]), np.int64(rows[1])):
            if stored[row] == keys[i]:
                found = parts[i] << ROW_BITS | row
                break
        out[i] = found
    return out
