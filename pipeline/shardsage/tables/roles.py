"""What a column is for, and the type that this gives its text. Parquet columns have types of their own."""

from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.job.tables import TableFile
from shardsage.tables import values
from shardsage.tables.types import (
    FLOAT_TEXT,
    TAGS,
    TEXT,
    TIME,
    VECTOR,
    common_type,
    is_list,
    is_text,
    share,
    without,
)

Role = Literal["id", "word", "number", "time", "tags", "label", "class", "feature"]

_NUMBERS_AMONG_WORDS = 0.6
_POINT = r"^[+-]?(0\.\d+|\d{4,}\.\d+|\d+\.(\d{1,2}|\d{4,}))$"  # beyond doubt


def text_type(role: Role, sample: pa.Array, table: TableFile) -> pa.DataType:
    """Null if the sample has no value to go by."""
    if role == "id":
        return FLOAT_TEXT if share(sample[:100], r"^-?\d+\.0$") == 1 else TEXT
    if role == "word":
        return pa.large_string()
    quantity = role == "feature" or (role == "label" and share(sample, r"^[+-]?\d*[.,]\d+$"))
    if (kind := values.guess_type(sample, _NUMBERS_AMONG_WORDS if quantity else 1)) == pa.null():
        return kind
    if role == "time":
        return pa.float64() if kind in (pa.int64(), pa.float64()) and not table.time_format else TIME
    if role == "number":
        return kind if kind in (VECTOR, pa.bool_()) else pa.float64()
    if role == "feature":
        return pa.float64() if kind == pa.int64() else kind  # a later row may have a fraction
    if role != "class" and share(without(sample, values.NULLS), r"^\[.*\]$") == 1:
        return VECTOR if kind == VECTOR else TAGS
    return TAGS if role == "tags" else pa.large_string() if kind in (TIME, VECTOR) else kind


def decimal_marks(where: str, numbers: dict[str, pa.Array], sample: pa.RecordBatch | None) -> dict[str, str]:
    """A column's own values decide. Another column counts only if most of its cells have a decimal comma."""
    others = sample.columns if sample and numbers else []
    commas = any(is_text(cells.type) and share(cells[:100], values.COMMA) > 0.5 for cells in others)
    marks = dict.fromkeys(numbers, ".")
    for name, cells in numbers.items():
        if share(cells, _POINT) or not ((own := share(cells, values.COMMA)) or commas):
            continue
        if not own and len(doubtful := cells.filter(pc.match_substring_regex(cells, r"^[+-]?\d+\.\d{3}$"))):
            problem = f"column '{name}' has {doubtful[0]}, but others have decimal commas"
            raise JobError(f"{where}: {problem}. Set decimal to '.' or ','.")
        marks[name] = ","
    return marks


def agreed(so_far: pa.DataType, kind: pa.DataType, role: Role, where: str, *, guessed: bool) -> pa.DataType:
    """Text that is words in one file is words in all, unless it is a label with fractions: a quantity."""
    if guessed and pa.large_string() in (so_far, kind) and role != "id":
        return pa.float64() if role == "label" and pa.float64() in (so_far, kind) else pa.large_string()
    return kind if kind == so_far else common_type(so_far, kind, where)


def parsed_type(kind: pa.DataType) -> pa.DataType:
    """The nearest that text is parsed into, where Parquet files have a say in the table's type too."""
    if is_list(kind):
        return TAGS if is_text(kind.value_type) else VECTOR
    if pa.types.is_temporal(kind):
        return TIME
    if pa.types.is_integer(kind):
        return pa.int64()
    return pa.large_string() if is_text(kind) else kind if kind in (pa.bool_(), pa.null()) else pa.float64()
