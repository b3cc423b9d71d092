"""Randomness as a pure function, so that no result depends on workers, shards or restarts."""

import numpy as np
import xxhash

from shardsage.store.native import Array, inline, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def salt(*rng_key: int | str) -> np.uint64:
    """An RNG key: 64 bits that stand for a use, such as (seed, "neighbors", step, hop)."""
    return np.uint64(xxhash.xxh3_64_intdigest("\0".join(map(str, rng_key)).encode()))


@inline
def mix(x: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection in which every bit changes about half of the others."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def draw(stream: np.uint64, index: int) -> np.uint64:
    """The random bits at `index` of a stream."""
    return mix(stream + np.uint64(index + 1) * _GOLDEN)


@inline
def unit(bits: np.uint64) -> float:
    """Random bits as a float in [0, 1)."""
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


def hashed(values: Array, rng_key: np.uint64) -> Array:
    """64 random bits for each 64-bit integer; distinct values stay distinct."""
    out = np.array(values.view(np.uint64))
    _hash_in_place(out, rng_key)
    return out


def uniform(values: Array, rng_key: np.uint64) -> Array:
    """A float in [0, 1) for each 64-bit integer."""
    return (hashed(values, rng_key) >> np.uint64(11)) * 2.0**-53


@kernel
def _hash_in_place(values: Array, rng_key: np.uint64) -> None:
    for i in range(len(values)):
        values[i] = mix(mix(values[i]) ^ rng_key)


@kernel
def shuffled(positions: Array, count: int, rng_key: np.uint64) -> Array:
    """Where a random permutation of range(count) sends each position, with no table of that size.

    A Feistel network permutes the next even power of two; a value that lands outside goes round again.
    """
    half = 1
    while 1 << 2 * half < count:
        half += 1
    mask = (1 << half) - 1
    out = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        value = positions[i]
        while True:
            left, right = value >> half, value & mask
            for turn in range(6):
                left, right = right, left ^ (np.int64(draw(rng_key, right * 8 + turn)) & mask)
            value = left << half | right
            if value < count:
                break
        out[i] = value
    return out
