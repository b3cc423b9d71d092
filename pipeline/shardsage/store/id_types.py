"""The Arrow types of the user's ids: as they came in and are published, and as the store keeps them."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_CHUNK_BYTES = 1 << 28  # strings have 32-bit offsets, and Parquet's pages 32-bit sizes
_WHOLE = pa.decimal128(38, 0)
_UUID = r"^[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}$"


def named(name: str) -> pa.DataType:
    """The type that prints as `name`, which is how manifests record it."""
    if found := re.fullmatch(r"(decimal\d+|fixed_size_binary)[(\[](.*)[)\]]", name):
        return getattr(pa, found[1].removeprefix("fixed_size_"))(*map(int, found[2].split(",")))
    return pa.uuid() if name == str(pa.uuid()) else pa.type_for_alias(name)


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def stored_type(kind: pa.DataType) -> pa.DataType:
    """One that Arrow's kernels take, with 64-bit offsets, since a shard's strings may pass 2 GiB."""
    wider = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary(), pa.uuid(): pa.binary(16)}
    return wider.get(kind, kind)


def as_stored(ids: pa.Array) -> pa.Array:
    return ids.cast(stored_type(ids.type))


def as_published(ids: pa.Array | pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Stored ids in the type called `name`."""
    kind, chunks = named(name), getattr(ids, "chunks", [ids])
    if kind in (pa.string(), pa.binary()):
        chunks = [piece for chunk in chunks for piece in _pieces(chunk)]
    return pa.chunked_array([chunk.cast(kind) for chunk in chunks], kind)


def _pieces(ids: pa.Array) -> list[pa.Array]:
    """Copies of bounded size, since a slice keeps the offsets that it had in the whole."""
    ends = np.cumsum(pc.binary_length(ids).to_numpy())
    cuts = np.flatnonzero(np.diff(ends // _CHUNK_BYTES)) + 1
    return [pa.concat_arrays([ids[a:b]]) for a, b in zip([0, *cuts], [*cuts, len(ids)], strict=True)]


def converted(ids: pa.Array, kind: pa.DataType) -> pa.Array:
    """The same ids as the store keeps those of type `kind`, and null for each that cannot be one.

    The text 7 is the number 7, but 007 is not.
    """
    ids, target = as_stored(ids), stored_type(kind)
    if ids.type == target:
        return ids
    if is_numeric(kind):
        return _as_number(ids, kind)
    if is_numeric(ids.type):
        ids = ids.cast(pa.large_string())
    if kind == pa.uuid() and ids.type == pa.large_string():
        digits = pc.replace_substring(_matching(ids, _UUID), "-", "").to_pylist()
        return pa.array([text and bytes.fromhex(text) for text in digits], target)
    if pa.types.is_fixed_size_binary(target):
        ids = pc.if_else(pc.equal(pc.binary_length(ids), target.byte_width), ids, None)
    return ids.cast(target, safe=False)


def _as_number(ids: pa.Array, kind: pa.DataType) -> pa.Array:
    if not is_numeric(ids.type):
        zeros = r"(\.0+)?" if getattr(kind, "scale", 0) else ""
        ids = _matching(ids.cast(pa.large_string(), safe=False), rf"^(0|-?[1-9]\d{{0,37}}){zeros}$")
    if pa.types.is_integer(kind):
        with suppress(pa.ArrowInvalid):
            return ids.cast(kind)
    whole = ids.cast(_WHOLE, safe=False)
    typed = whole.cast(kind, safe=False)
    same = pc.equal(typed.cast(_WHOLE, safe=False), whole)
    if getattr(ids.type, "scale", 0):
        same = pc.and_(same, is_whole(ids))
    return pc.if_else(same, typed, None)


def is_whole(decimals: pa.Array) -> pa.Array:
    """Whether each has no fraction, and at most 38 digits."""
    return pc.equal(decimals.cast(_WHOLE, safe=False).cast(decimals.type, safe=False), decimals)


def _matching(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)
