from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from shardsage.store import id_types, ids

KEY = UUID(int=2**100 + 7)


@pytest.mark.parametrize(
    "kind",
    [pa.uint8(), pa.string(), pa.large_binary(), pa.decimal128(38, 10), pa.binary(3), pa.uuid()],
    ids=str,
)
def test_a_type_is_found_by_its_name(kind):
    assert id_types.named(str(kind)) == kind


@pytest.mark.parametrize(
    ("given", "kind", "expected"),
    [
        (["7", "007", "x", "-0", "300", "9" * 50], pa.int8(), [7, None, None, None, None, None]),
        ([-1, 5], pa.uint64(), [None, 5]),
        (pa.array([2**63, 5], pa.uint64()), pa.int64(), [None, 5]),
        ([Decimal("7.00"), Decimal("7.50"), Decimal(10**30)], pa.int64(), [7, None, None]),
        (["7.00", "7.5", str(10**20)], pa.decimal128(38, 10), [7, None, 10**20]),
        ([str(KEY), KEY.hex.upper(), "7"], pa.uuid(), [KEY.bytes, KEY.bytes, None]),
        (["abc", "ab"], pa.binary(3), [b"abc", None]),
        ([7], pa.binary(), [b"7"]),
    ],
)
def test_an_id_converts_exactly_or_not_at_all(given, kind, expected):
    assert id_types.converted(pa.array(given), kind).to_pylist() == expected


def test_decimals_have_the_keys_of_integers_and_more():
    whole = [0, -1, 2**63 - 1, -(2**63)]
    decimals = pa.array([9, *whole, 2**64, 2**64 - 1, 2**63, 2**65], pa.decimal128(30, 2))[1:]
    keys = ids.keys_of(decimals, np.uint64(1))
    assert keys[:4].tolist() == ids.keys_of(pa.array(whole), np.uint64(1)).tolist()
    assert len(set(keys.tolist())) == len(keys)


def test_strings_are_published_in_chunks_that_32_bit_offsets_can_hold(monkeypatch):
    monkeypatch.setattr(id_types, "_CHUNK_BYTES", 10)
    stored = pa.array([f"id{i:02d}" for i in range(20)], pa.large_string())[3:]
    published = id_types.as_published(stored, "string")
    assert (published.type, published.to_pylist()) == (pa.string(), stored.to_pylist())
    assert max(chunk.buffers()[2].size for chunk in published.chunks) <= 12
