"""Arrow's many types as the few that a feature or a label can be."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError

TIME = pa.timestamp("us", "UTC")
VECTOR = pa.large_list(pa.float64())
TAGS = pa.large_list(pa.large_string())
# These two stand for ids in text, which take the type of others. `plain_type` gives neither to a column.
TEXT = pa.string_view()
FLOAT_TEXT = pa.binary_view()  # all end in .0, as pandas writes a column of integers that once had a gap
TEXTS = (TEXT, FLOAT_TEXT)
TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
MAX_FEATURE_WIDTH = 65_536

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_SAME = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary(), pa.bool8(): pa.bool_()}


class BadValue(ValueError):
    """The message finishes the sentence "the column has …"."""

    def __init__(self, value: object, row: int, problem: str) -> None:
        super().__init__(f"{value!r:.100}, {problem}")
        self.value, self.row = value, row


def require(values: pa.Array, good: pa.Array, problem: str) -> None:
    """Of the values that are not null."""
    if (row := pc.index(pc.and_not(values.is_valid(), good), True).as_py()) >= 0:
        raise BadValue(values[row].as_py(), row, problem)


def share(texts: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(texts, f"(?i){pattern}")).as_py() or 0.0


def without(values: pa.Array, nulls: Sequence[str | float]) -> pa.Array:
    """With null for each of these values, in any letter case."""
    if is_text(values.type):
        found = pc.is_in(pc.ascii_lower(values), pc.ascii_lower(pa.array(map(str, nulls), pa.string())))
    elif is_number(values.type):
        numbers = pa.array([value for value in nulls if not isinstance(value, str)], pa.float64())
        own = numbers.cast(values.type).cast(pa.float64()) if pa.types.is_floating(values.type) else numbers
        found = pc.is_in(values.cast(pa.float64(), safe=False), own)
    else:
        return values
    return pc.if_else(found, None, values) if found.true_count else values


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def as_seconds(times: pa.Array) -> np.ndarray:
    """NaN for null. An instant gives one float in every unit, though nanoseconds have too many digits."""
    per_second = TICKS_PER_SECOND[times.type.unit]
    step = int(max(1, per_second / TICKS_PER_SECOND[TIME.unit]))
    whole, rest = np.divmod(times.cast(pa.int64()).fill_null(0).to_numpy(), step)
    return np.where(times.is_valid(), whole / (per_second / step) + rest / per_second, np.nan)


def as_times(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Stored times, which are NaN for null, in their column's type. Text becomes a timestamp."""
    if is_number(kind):
        return pa.array(values, from_pandas=True).cast(kind, safe=False)
    ticks = pa.array(np.round(values * TICKS_PER_SECOND[TIME.unit]), from_pandas=True).cast(
        pa.int64(), safe=False
    )
    return ticks.cast(TIME).cast(kind if pa.types.is_temporal(kind) else TIME, safe=False)


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {"size", "indices", "values"} <= set(kind.names)


def _is_span(kind: pa.DataType) -> bool:
    return bool(pa.types.is_duration(kind) or pa.types.is_time(kind))


def plain_type(kind: pa.DataType) -> pa.DataType:
    """A type without the choices that only concern its encoding. Tensors are vectors, and spans seconds."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and kind not in (pa.uuid(), pa.bool8()):
        return plain_type(kind.storage_type)
    if is_list(kind) or isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        inner = plain_type(kind.value_type)
        return inner if is_list(inner) else pa.large_list(inner)
    if is_spark_vector(kind):
        return VECTOR
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return pa.decimal128(kind.precision, kind.scale)
    return pa.float64() if _is_span(kind) else _SAME.get(kind, kind)


def plain(column: pa.Array) -> pa.Array:
    """In its `plain_type`, but for a list of numbers, which is not copied."""
    kind, wanted = column.type, plain_type(column.type)
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid():
        return plain(column.storage).cast(wanted)
    if is_spark_vector(kind):
        return _dense(column)
    if _is_span(kind):
        ticks = column.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(wanted, safe=False)
        return pc.divide(ticks, float(TICKS_PER_SECOND[kind.unit]))
    if not is_list(wanted):
        return column.cast(wanted)
    if is_list(kind) and kind.value_type == wanted.value_type:
        return column
    inner, ends = plain(column.flatten()), _ends(column)
    if is_list(inner.type):  # a matrix, row after row
        inner, ends = inner.flatten(), _ends(inner)[ends]
    return pa.LargeListArray.from_arrays(ends, inner, mask=column.is_null())


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _ends(lists: pa.Array) -> np.ndarray:
    return np.append(0, np.cumsum(_lengths(lists), dtype=np.int64))


def _dense(vectors: pa.Array) -> pa.Array:
    """Spark ML's vectors: a dense one has only `values`, and a sparse one `size` and `indices` too."""
    size, indices, values = (pc.struct_field(vectors, name) for name in ("size", "indices", "values"))
    sparse, counts = np.asarray(size.is_valid()), _lengths(values)
    widths = np.where(sparse, size.fill_null(0).to_numpy(), counts)
    require(size, pa.array(widths <= MAX_FEATURE_WIDTH), f"as a size. The limit is {MAX_FEATURE_WIDTH:,}")
    require(vectors, pa.array(~sparse | (_lengths(indices) == counts)), "which is no sparse vector")
    rows, ends = np.repeat(np.arange(len(vectors)), counts), np.append(0, np.cumsum(widths, dtype=np.int64))
    places = np.arange(len(rows)) - _ends(values)[rows]
    places[sparse[rows]] = indices.filter(sparse).flatten().to_numpy(zero_copy_only=False)
    require(
        pa.array(places), pa.array((places >= 0) & (places < widths[rows])), "as an index beyond its vector"
    )
    flat = np.zeros(ends[-1])
    flat[ends[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(ends, flat, mask=values.is_null())


def common_type(first: pa.DataType, second: pa.DataType, where: str) -> pa.DataType:
    if {first, second} == set(TEXTS):
        raise JobError(f"{where} has ids such as 5 where others have 5.0, or the reverse. Spell them alike.")
    if first in TEXTS or second in TEXTS:  # text takes the other's type, but its numbers may be larger
        text, other = (first, second) if first in TEXTS else (second, first)
        narrow = pa.types.is_integer(other) and other.bit_width < 64
        return text if other == pa.null() else pa.int64() if narrow else other
    schemas = [pa.schema({"column": kind}) for kind in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise JobError(f"{where} holds {second}, but elsewhere it is {first}. Give both one type.") from None
