"""From a user's column to the form that the store keeps, or to a message that says what is wrong with it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.job.tables import LabelTable, NodeTable
from shardsage.store import id_types
from shardsage.store.files import vectors
from shardsage.store.native import Array
from shardsage.store.snapshot import Holds, Split
from shardsage.tables import values as spelling
from shardsage.tables.reading import Piece
from shardsage.tables.types import (
    MAX_FEATURE_WIDTH,
    TAGS,
    TIME,
    VECTOR,
    BadValue,
    as_seconds,
    is_list,
    is_number,
    is_text,
    plain,
    require,
)

SPLITS = {
    **dict.fromkeys(spelling.NO_NUMBER, Split.NONE),
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Split.VAL),
    **dict.fromkeys(("test", "testing"), Split.TEST),
}
_FITS_FLOAT32 = (pa.float32(), pa.bool_(), pa.int8(), pa.uint8(), pa.int16(), pa.uint16())
_LARGEST_LABEL = float(np.finfo(np.float32).max)  # its square fits the float64 of a variance


def id_family(kind: pa.DataType, where: str) -> str:
    """Ids of one family can be matched with each other."""
    if id_types.is_numeric(kind):
        return "numbers"
    if (
        is_text(kind)
        or kind in (pa.binary(), pa.large_binary(), pa.uuid())
        or pa.types.is_fixed_size_binary(kind)
    ):
        return "UUIDs" if kind == pa.uuid() else "strings"
    raise JobError(f"{where} holds {kind}, but ids are integers or strings, decimals, UUIDs or bytes. Cast it.")


@dataclass(frozen=True)
class Form:
    """How the store keeps a feature column: untransformed, in the narrowest type that loses nothing."""

    holds: Holds
    type: pa.DataType  # of one number, or of the whole column of words
    width: int = 1  # 0 while it is not known

    @property
    def stored_type(self) -> pa.DataType:
        return self.type if self.holds == "words" else pa.list_(self.type, self.width)


def feature_form(kind: pa.DataType, wanted: str | None, where: str) -> Form:
    element = kind.value_type if is_list(kind) else kind
    if wanted == "time" or ((pa.types.is_timestamp(kind) or pa.types.is_date(kind)) and not wanted):
        return Form("time", pa.float64())
    if pa.types.is_null(element) and not wanted:
        raise JobError(
            f"{where} is empty, at least in its first rows. Leave it out, or name its type under kinds."
        )
    if not (is_number(element) or is_text(element) or pa.types.is_null(element)):
        raise JobError(
            f"{where} holds {kind}, but a feature is a number, a boolean, a time, a string or a list."
        )
    if wanted != "number" and (wanted or is_text(element)):
        return Form("words", TAGS if is_list(kind) else pa.large_string())
    narrowest = (
        element if element == pa.float16() else pa.float32() if element in _FITS_FLOAT32 else pa.float64()
    )
    return Form("numbers", narrowest, 0 if is_list(kind) else 1)


def checked_width(width: int, where: str) -> int:
    if not 0 < width <= MAX_FEATURE_WIDTH:
        raise JobError(f"{where} has vectors of {width:,} values. The limits are 1 and {MAX_FEATURE_WIDTH:,}.")
    return width


def label_type(kind: pa.DataType, where: str) -> pa.DataType:
    element = kind.value_type if is_list(kind) else kind
    if not (is_number(element) or is_text(element) or pa.types.is_null(element)):
        raise JobError(f"{where} holds {kind}, but a label is a number, a string or a list of them.")
    wider = {pa.null(): pa.large_string(), pa.string(): pa.large_string(), pa.float16(): pa.float32()}
    element = pa.float64() if pa.types.is_decimal(element) else wider.get(element, element)
    return pa.large_list(element) if is_list(kind) else element


def unlabelled_as_minus_one(labels: pa.Array) -> int:
    """How many labels are -1, if the others look like the numbers of two or more classes."""
    if (
        not (pa.types.is_signed_integer(labels.type) or pa.types.is_floating(labels.type))
        or pc.min(labels).as_py() != -1
    ):
        return 0
    found = labels.drop_null().unique().to_numpy()
    return pc.equal(labels, -1).true_count if len(found) > 2 and not (found % 1).any() else 0


@dataclass(frozen=True)
class Rows:
    """A batch of one file, whose columns are read with checks."""

    batch: pa.RecordBatch
    piece: Piece
    named_by: tuple[str, ...]  # the columns that tell a user which row is meant

    def _fail(self, column: str, problem: str, bad: Array | pa.Array, advice: str) -> JobError:
        first = int(np.flatnonzero(np.asarray(bad))[0])
        row = ", ".join(f"{name} = {self.batch[name][first].as_py()!r}" for name in self.named_by)
        return JobError(
            f"{self.piece.url}: column '{column}' has {problem}, first in the row with {row}. {advice}"
        )

    def _plain(self, name: str) -> pa.Array:
        return plain(self.batch[name])

    def _parsed(self, name: str, parse: Callable[[pa.Array], pa.Array]) -> pa.Array:
        try:
            return parse(self._plain(name))
        except (BadValue, pa.ArrowInvalid) as error:
            raise JobError(f"{self.piece.url}: column '{name}' has {error}.") from None

    def ids(self, name: str, kind: pa.DataType) -> pa.Array:
        """In a type whose keys are those of `kind`, or as they are if that is null."""
        column = self._plain(name)
        if column.null_count:
            raise self._fail(name, "a null id", column.is_null(), "Remove such rows or give them an id.")
        if pa.types.is_decimal(column.type) and (whole := id_types.is_whole(column)).false_count:
            raise self._fail(name, "an id with a fraction", pc.invert(whole), "Ids are whole numbers.")
        # Keys are the same for integers of any width, but -1 has that of the largest uint64.
        integers = pa.types.is_integer(kind) and pa.types.is_integer(column.type)
        if kind == pa.null() or (integers and (kind == pa.uint64()) == (column.type == pa.uint64())):
            return id_types.as_stored(column)

        def convert(ids: pa.Array) -> pa.Array:
            narrow = pa.types.is_integer(kind) and kind.bit_width < 64
            typed = id_types.converted(ids, pa.int64() if narrow else kind)
            require(ids, typed.is_valid(), f"but these ids are {kind} elsewhere. Give the ids one type")
            return typed

        return self._parsed(name, convert)

    def features(self, name: str, form: Form) -> pa.Array:
        """Words as they are; numbers as vectors, which are NaN throughout if the value is missing."""
        column = self._plain(name)
        if form.holds == "words":
            return column.cast(form.type)
        if form.holds == "time":
            return vectors(self.times(name)[:, None])
        if is_text(column.type):
            column = self._parsed(
                name, lambda text: spelling.parse(text, VECTOR if form.width > 1 else pa.float64())
            )
        present, listed = np.asarray(column.is_valid()), is_list(column.type)
        if listed:
            lengths = pc.list_value_length(column).fill_null(form.width).to_numpy()
            if (ragged := lengths != form.width).any():
                problem = f"ragged features: {lengths[ragged][0]} values where other rows have {form.width}"
                raise self._fail(name, problem, ragged, "Give every row the same length.")
        flat = (column.flatten() if listed else column.drop_null()).cast(form.type, safe=False)
        matrix = flat.to_numpy(zero_copy_only=False).reshape(-1, form.width)
        if not present.all():
            filled = np.full((len(present), form.width), np.nan, matrix.dtype)
            filled[present], matrix = matrix, filled
        if not (finite := np.isfinite(matrix)).all():
            bad = present & ~finite.all(axis=1) if listed else np.isinf(matrix[:, 0])
            if bad.any():
                problem = f"a non-finite feature ({'NaN, null or ' * listed}infinity)"
                raise self._fail(name, problem, bad, "For a missing value, make the whole cell null.")
        return vectors(matrix)

    def answers(self, table: NodeTable | LabelTable, label_type: pa.DataType | None) -> dict[str, pa.Array]:
        """The `label`, `split` and `time` of each row, where the table names them."""
        columns = {"label": self.labels(table.label, label_type)} if table.label else {}
        columns |= {"split": pa.array(self.splits(table.split))} if table.split else {}
        return columns | ({"time": pa.array(self.times(table.timestamp))} if table.timestamp else {})

    def labels(self, name: str, kind: pa.DataType) -> pa.Array:
        column = self._parsed(name, lambda labels: labels.cast(kind, safe=not pa.types.is_floating(kind)))
        if pa.types.is_floating(kind):
            if (huge := pc.greater(pc.abs(column), _LARGEST_LABEL).fill_null(False)).true_count:
                problem = f"an infinite label, or one beyond {_LARGEST_LABEL:.1e}"
                raise self._fail(name, problem, huge, "Use null for a missing label, or a larger unit.")
            column = pc.if_else(pc.is_nan(column), None, column)  # how pandas writes a missing label
        if count := unlabelled_as_minus_one(column):
            advice = f"If it stands for no label, set null_values: {{{name}: [-1]}}"
            self.piece.notes[f"column '{name}' has the label -1 in {{count}} rows. {advice}"] += count
        return column

    def splits(self, name: str) -> Array:
        column = self._plain(name)
        if is_list(column.type):
            raise JobError(f"{self.piece.url}: column '{name}' holds {column.type}, but a split is a string.")
        encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode()
        values, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        for i, value in enumerate(values):
            if value.strip().lower() not in SPLITS:
                raise self._fail(name, f"the split {value!r}", indices == i, "Use train, val, test or null.")
        return np.array([SPLITS[value.strip().lower()] for value in values], np.uint8)[indices]

    def weights(self, name: str) -> Array:
        column = self._plain(name)
        if not is_number(column.type):
            raise JobError(f"{self.piece.url}: column '{name}' holds {column.type}, but a weight is a number.")
        weights = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if (bad := ~np.isfinite(weights)).any():
            raise self._fail(name, "a null or non-finite weight", bad, "Fill in or remove such rows.")
        if (bad := weights < 0).any():
            raise self._fail(name, f"the negative weight {weights[bad][0]}", bad, "Weights are zero or more.")
        return weights

    def times(self, name: str) -> Array:
        """float64: seconds for dates and times, the value itself for numbers, NaN for null."""
        column = self._plain(name)
        if is_text(column.type):
            kind = spelling.guess_type(column[:1000], 1)
            kind = (
                pa.float64()
                if kind in (pa.int64(), pa.float64()) and not self.piece.table.time_format
                else TIME
            )
            column = self._parsed(name, lambda text: spelling.parse(text, kind, self.piece.table.time_format))
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("s"))
        if pa.types.is_timestamp(column.type):
            return as_seconds(column)
        if not (is_number(column.type) or column.type == pa.null()):
            raise JobError(f"{self.piece.url}: column '{name}' holds {column.type}, which is no time.")
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
