"""From a user's column to the form that the store keeps, or to a message that says what is wrong with it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.graph.files import vectors
from shardsage.graph.native import Array
from shardsage.graph.snapshot import Split
from shardsage.ingest.tables import is_list, plain_type

MAX_FEATURE_WIDTH = 65_536

_SPLITS = {
    "": Split.NONE,
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Split.VAL),
    **dict.fromkeys(("test", "testing"), Split.TEST),
}
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_FITS_FLOAT32 = (pa.float16(), pa.float32(), pa.bool_(), pa.int8(), pa.uint8(), pa.int16(), pa.uint16())


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def unbounded(kind: pa.DataType) -> pa.DataType:
    """The same values with 64-bit offsets, since a shard's strings may pass 2 GiB."""
    if is_list(kind):
        return pa.large_list(unbounded(kind.value_type))
    return {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind, kind)


def check_id_type(kind: pa.DataType, where: str) -> None:
    if not (pa.types.is_integer(kind) or unbounded(kind) in (pa.large_string(), pa.large_binary())):
        raise JobError(f"{where} holds {kind}, but ids are integers or strings. Cast the column.")


def feature_type(kind: pa.DataType, where: str) -> pa.DataType:
    """The narrowest float that loses nothing of a feature column."""
    element = kind.value_type if is_list(kind) else kind
    if not is_number(element):
        raise JobError(f"{where} holds {kind}, but a feature is a number, a boolean or a list of numbers.")
    return pa.float32() if element in _FITS_FLOAT32 else pa.float64()


def label_type(kind: pa.DataType, where: str) -> pa.DataType:
    element = kind.value_type if is_list(kind) else kind
    if not (is_number(element) or is_text(element) or pa.types.is_null(element)):
        raise JobError(f"{where} holds {kind}, but a label is a number, a string or a list of them.")
    return pa.float64() if pa.types.is_decimal(kind) else unbounded(kind)


@dataclass(frozen=True)
class Rows:
    """A batch of one file, whose columns are read with checks."""

    batch: pa.RecordBatch
    url: str
    named_by: tuple[str, ...]  # the columns that tell a user which row is meant

    def _fail(self, column: str, problem: str, bad: Array | pa.Array, advice: str) -> JobError:
        first = int(np.flatnonzero(np.asarray(bad))[0])
        row = ", ".join(f"{name} = {self.batch[name][first].as_py()!r}" for name in self.named_by)
        return JobError(f"{self.url}: column '{column}' has {problem}, first in the row with {row}. {advice}")

    def _plain(self, name: str) -> pa.Array:
        column = self.batch[name]
        return column if is_list(column.type) else column.cast(plain_type(column.type))

    def ids(self, name: str) -> pa.Array:
        column = self._plain(name)
        if column.null_count:
            raise self._fail(name, "a null id", column.is_null(), "Remove such rows or give them an id.")
        return column

    def features(self, name: str, width: int | None, kind: pa.DataType) -> pa.Array:
        """Vectors of `width` values, or of any one width if that is None."""
        column = self._plain(name)
        advice = "Fill in or remove such values."
        if column.null_count:
            raise self._fail(name, "a null feature", column.is_null(), advice)
        lengths = np.ones(len(column), np.int64)
        if is_list(column.type):
            lengths, column = pc.list_value_length(column).to_numpy(), column.flatten()
        width = width or int(lengths[0])
        if (lengths != width).any():
            problem = f"ragged features: {lengths[lengths != width][0]} values where other rows have {width}"
            raise self._fail(name, problem, lengths != width, "Give every row the same length.")
        if not 0 < width <= MAX_FEATURE_WIDTH:
            problem = f"vectors of {width:,} values"
            raise self._fail(name, problem, lengths == width, f"The limits are 1 and {MAX_FEATURE_WIDTH:,}.")
        matrix = column.cast(kind, safe=False).to_numpy(zero_copy_only=False).reshape(-1, width)
        if not (finite := np.isfinite(matrix)).all():
            raise self._fail(name, "a non-finite feature (NaN, null or infinity)", ~finite.all(axis=1), advice)
        return vectors(matrix)

    def labels(self, name: str, kind: pa.DataType) -> pa.Array:
        column = self.batch[name].cast(kind)
        if pa.types.is_floating(kind):
            if pc.any(infinite := pc.is_inf(column).fill_null(False)).as_py():
                raise self._fail(name, "an infinite label", infinite, "Use null for a missing label.")
            column = pc.if_else(pc.is_nan(column), None, column)  # how pandas writes a missing label
        return column

    def splits(self, name: str) -> Array:
        column = self._plain(name)
        if is_list(column.type):
            raise JobError(f"{self.url}: column '{name}' holds {column.type}, but a split is a string.")
        encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode()
        values, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        for i, value in enumerate(values):
            if value.strip().lower() not in _SPLITS:
                raise self._fail(name, f"the split {value!r}", indices == i, "Use train, val, test or null.")
        return np.array([_SPLITS[value.strip().lower()] for value in values], np.uint8)[indices]

    def weights(self, name: str) -> Array:
        column = self._plain(name)
        if not is_number(column.type):
            raise JobError(f"{self.url}: column '{name}' holds {column.type}, but a weight is a number.")
        weights = column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        if (bad := ~np.isfinite(weights)).any():
            raise self._fail(name, "a null or non-finite weight", bad, "Fill in or remove such rows.")
        if (bad := weights < 0).any():
            raise self._fail(name, f"the negative weight {weights[bad][0]}", bad, "Weights are zero or more.")
        return weights

    def times(self, name: str) -> Array:
        """float64: seconds for dates and times, the value itself for numbers, NaN for null."""
        column, ticks = self._plain(name), 1.0
        try:
            if is_text(column.type) or pa.types.is_date(column.type):
                zoned = (
                    is_text(column.type) and pc.any(pc.match_substring_regex(column, r":\d\d.*[Z+-]")).as_py()
                )
                column = column.cast(pa.timestamp("us", "UTC" if zoned else None))
            if pa.types.is_timestamp(column.type):
                column, ticks = column.cast(pa.int64()), _TICKS_PER_SECOND[column.type.unit]
            return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / ticks
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise JobError(
                f"{self.url}: column '{name}' holds no timestamps, numbers or ISO 8601 times: {error}"
            ) from None
