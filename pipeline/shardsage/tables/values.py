"""Numbers, times and lists as people spell them in text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NULLS = ["", "null", "\\n", "nan", "n/a", "#n/a"]
NO_NUMBER = [*NULLS, "na", "none", "-", "?"]  # these could be words, so they are null only among numbers
TIME = pa.timestamp("us", "UTC")
VECTOR = pa.large_list(pa.float64())
TAGS = pa.large_list(pa.large_string())

_TRUE, _FALSE = ["true", "yes"], ["false", "no"]
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_LIKE_NUMBER = r"(?i)^[-+−(]?\p{Sc}?\s?-?[.,]?\d[\d.,'’\s]*(e[+-]?\d+)?\s?[%\p{Sc}]?[)-]?$"
_DATES = [
    *(f"%Y{s}%m{s}%d" for s in "-/."),
    *(f"%d{s}%m{s}{year}" for s in "-/." for year in ("%Y", "%y")),
    *(f"%m{s}%d{s}{year}" for s in "-/" for year in ("%Y", "%y")),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y"),
]
_CLOCKS = ["", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p"]


class BadValue(ValueError):
    """The message finishes the sentence "the column has …"."""

    def __init__(self, values: pa.Array, bad: pa.Array, problem: str) -> None:
        self.row = pc.index(bad, True).as_py()
        super().__init__(f"{values[self.row].as_py()!r}, {problem}")


def without(values: pa.Array, nulls: list[str]) -> pa.Array:
    return pc.if_else(pc.is_in(pc.ascii_lower(values), pa.array(nulls)), None, values)


def _figures(values: pa.Array) -> pa.Array:
    """With full-width digits and no-break spaces as plain ones."""
    plain = pc.all(pc.string_is_ascii(values)).as_py()
    return without(values if plain else pc.utf8_normalize(values, "NFKC"), NO_NUMBER)


def _share(values: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0.0


def has_decimal_comma(cells: pa.Array) -> bool:
    """Whether some number, such as 1,5, can be read in no other way, and none is written 1.5."""
    comma = r"^[+-]?(0,\d+|\d{4,},\d+|\d+,(\d{1,2}|\d{4,})|\d{1,3}([.\pZ]\d{3})+,\d+)$"
    return _share(cells, comma) > 0 and not _share(cells, r"^[+-]?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))$")


def with_decimal_point(values: pa.Array) -> pa.Array:
    numeric = pc.match_substring_regex(values, r"^[+-]?(\d+|\d{1,3}([.\pZ]\d{3})+)(,\d+)?([eE][+-]?\d+)?$")
    return pc.if_else(
        numeric, pc.replace_substring(pc.replace_substring_regex(values, r"[.\pZ]", ""), ",", "."), values
    )


def guess_type(sample: pa.Array, agreement: float) -> pa.DataType:
    """A column counts as numbers once `agreement` of its values look like them; the rest are then errors."""
    values = _figures(sample).drop_null()
    if not len(values):
        return pa.null()
    if pc.all(pc.is_in(pc.ascii_lower(values), pa.array(_TRUE + _FALSE))).as_py():
        return pa.bool_()
    if _share(values, r"^\[[-+\d.,eE\s]+\]$") >= agreement:
        return VECTOR
    if _share(values, r"^0\d+$"):  # codes
        return pa.large_string()
    if _share(values, r"^[+-]?\d{1,18}$") == 1:
        return pa.int64()
    if _share(values, r"^\d{4}-\d\d-\d\d([T ]\d|$)") >= agreement or _date_forms(values[:100]):
        return TIME
    return pa.float64() if _share(values, _LIKE_NUMBER) >= agreement else pa.large_string()


def parse(values: pa.Array, kind: pa.DataType, time_format: str | None = None) -> pa.Array:
    if kind in (pa.large_string(), pa.null()):
        return without(values, NULLS)
    if kind == TAGS:
        return tags(without(values, NULLS))
    values = _figures(values)
    if kind == TIME:
        return times(values, time_format)
    if kind == pa.bool_():
        lowered = pc.ascii_lower(values)
        _require(values, pc.is_in(lowered, pa.array([*_TRUE, *_FALSE, None])), "which is not true or false")
        return pc.if_else(values.is_null(), None, pc.is_in(lowered, pa.array(_TRUE)))
    if kind == VECTOR:
        inner = pc.utf8_trim(values, "[] \n")
        _require(values, pc.match_substring_regex(inner, r"^[-+\d.,eE\s]+$"), "which is no list of numbers")
        return pc.split_pattern_regex(inner, r"[,\s]+").cast(kind)
    values = pc.replace_substring(values, "−", "-")
    grouped = pc.match_substring_regex(
        values, r"^[+-]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,}|(['’ ]\d{3})+(\.\d+)?)$"
    )
    values = pc.if_else(grouped, pc.replace_substring_regex(values, r"[^-\d.]", ""), values)
    problem = "which is no plain number. Write numbers as 1234.5, without units or separators"
    _require(values, pc.match_substring_regex(values, _NUMBER), problem)
    if kind == pa.int64():
        _require(values, pc.match_substring_regex(values, r"^[+-]?\d+(\.0*)?$"), "among whole numbers")
        values = pc.replace_substring_regex(values, r"^\+|\.0*$", "")
    return values.cast(kind)


def integer_ids(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """For text that names the nodes of a table with integer ids. 007 is not 7."""
    problem = f"but these ids are {kind} in another table. Give the ids one type"
    _require(values, pc.match_substring_regex(values, r"^(0|-?[1-9]\d*)$"), problem)
    return values.cast(pa.uint64() if kind == pa.uint64() else pa.int64())


def tags(values: pa.Array) -> pa.Array:
    """Action|Comedy, or a list as Python or JSON prints it."""
    return pc.split_pattern_regex(pc.utf8_trim(values, "[]{}'\" "), r"['\"\s]*[|,;]['\"\s]*").cast(TAGS)


def times(values: pa.Array, time_format: str | None) -> pa.Array:
    """A time without a zone is UTC."""
    if time_format:
        readings = [_read_as(values, time_format, [""])]
    else:
        iso = pc.match_substring_regex(
            values, r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[+-][\d:]+)?)?$"
        )
        if pc.all(iso).as_py() is not False:
            return _iso(values)
        readings = [_read_as(values, form, _CLOCKS) for form in _date_forms(values.drop_null()[:100])]
    readings.sort(key=lambda reading: reading.null_count)
    readings = [r for r in readings if r.null_count == readings[0].null_count] or [pa.nulls(len(values), TIME)]
    advice = "Write ISO 8601 (2024-02-01), or set the table's time_format, such as '%d/%m/%Y'"
    _require(values, pc.or_(readings[0].is_valid(), values.is_null()), f"which is no known time. {advice}")
    for other in readings[1:]:
        _require(values, pc.equal(readings[0], other), f"whose day and month could be swapped. {advice}")
    return readings[0]


def _iso(values: pa.Array) -> pa.Array:
    for pattern, replacement in (
        (r"^(.{10})$", r"\1T00:00"),
        (r"(\.\d{6})\d+", r"\1"),
        (r" ?(UTC|Z)$", ""),
        (r" ([+-])", r"\1"),
        (r"^(.{11}[\d:.]+)$", r"\1Z"),
    ):
        values = pc.replace_substring_regex(values, pattern, replacement)
    return values.cast(TIME)


def _read_as(values: pa.Array, date: str, clocks: list[str]) -> pa.Array:
    read = pc.coalesce(*(pc.strptime(values, date + clock, "us", error_is_null=True) for clock in clocks))
    return pc.if_else(pc.greater(pc.year(read), 999), read, None).cast(TIME)  # %Y would take 24 for the year 24


def _date_forms(sample: pa.Array) -> list[str]:
    return [form for form in _DATES if len(sample) and not _read_as(sample, form, _CLOCKS).null_count]


def _require(values: pa.Array, good: pa.Array, problem: str) -> None:
    if np.any(bad := pc.invert(good.fill_null(True))):
        raise BadValue(values, bad, problem)
