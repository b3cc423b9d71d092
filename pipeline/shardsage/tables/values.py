"""Numbers, times and lists as people spell them in text. DuckDB does the parsing."""

import pyarrow as pa
import pyarrow.compute as pc

from shardsage.tables.duck import longhand, select
from shardsage.tables.types import TAGS, TIME, VECTOR, require, share, without

NULLS = ["", "null", "\\n", "nan", "n/a", "#n/a"]
NO_NUMBER = [*NULLS, "na", "<na>", "nat", "none", "-", "–", "—", "?", "#div/0!", "#value!", "#ref!", "#num!"]
COMMA = r"^[+-]?(0,\d+|\d{4,},\d+|\d+,(\d{1,2}|\d{4,})|\d{1,3}([.\pZ]\d{3})+,\d+)(e[+-]?\d+)?$"  # beyond doubt
_LIKE_NUMBER = r"^[-+(\p{Sc}\s]*([.,]?\d+((,\d\d)*[.,'’ ]\d{3})*([.,]\d*)?(e[+-]?\d+)?|inf)[-)%\p{Sc}\s]*$"
_GROUPED = r"^[+-]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,}|([''’ ]\d{3})+(\.\d+)?)$"
_NUMBER = r"[+-]?(((0|[1-9]\d*)\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)"
_ITEMS = r"list_filter(regexp_split_to_array(trim(v, '[]{{}}()'), '{}'), lambda item: item <> '')"
_UNGROUPED = rf"if(regexp_matches(v, '{_GROUPED}'), regexp_replace(v, '[^-\d.]', '', 'g'), NULL)::DOUBLE"
_READINGS = {  # the SQL, and what a value is that it cannot read
    pa.bool_(): ("try_cast(v AS BOOLEAN)", "not true or false"),
    pa.int64(): (r"if(regexp_matches(v, '^[+-]?\d+(\.0*)?$'), try(v::BIGINT), NULL)", "no whole number"),
    pa.float64(): (f"coalesce(try_cast(v AS DOUBLE), {_UNGROUPED})", "no plain number, such as 1234.5"),
    VECTOR: ("try(" + _ITEMS.format(r"[,;|\s]") + "::DOUBLE[])", "no list of numbers"),
    TAGS: (_ITEMS.format(r"""^[''"\s]+|[''"\s]+$|[''"\s]*[|,;][''"\s]*"""), ""),
}
_CLOCKS = ["", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p"]
_DATES = ["%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"]
_ORDERS = [["%d/%m/", "%d-%m-", "%d.%m."], ["%m/%d/", "%m-%d-"]]
_ISO = r"if(regexp_matches(v, '^\d{4}-'), try_cast(regexp_replace(v, ' ([+-])', '\1') AS TIMESTAMPTZ), NULL)"
_SPELT = "[t::TIMESTAMPTZ FOR t IN [try_strptime(v, $forms)] IF year(t) > 999][1]"  # %Y takes 24 too


def _figures(values: pa.Array) -> pa.Array:
    """With full-width digits and no-break spaces as plain ones, and null for what is no number."""
    if not pc.all(pc.string_is_ascii(values)).as_py():
        values = pc.replace_substring(pc.utf8_normalize(values, "NFKC"), "−", "-")
    return without(values, NO_NUMBER)


def is_vector(values: pa.Array) -> bool:
    """Numbers in brackets, or delimited. Whole numbers that vary in count, or lie between bars, are tags."""
    if share(values, rf"^\(?{_NUMBER}(\s*[,;|\s]\s*{_NUMBER})+\)?$") <= 0.6:
        return share(values, rf"^(\[|\{{|\(\d+,\[)[\s\[]*{_NUMBER}\s*[\]}},\s][-+\d.,e\s\[\]}})naif]*$") > 0.5
    even = len(pc.count_substring_regex(values, r"[,;\s]+").unique()) == 1 and not share(values, r"\|")
    return (even or share(values, r"\.") > 0) and share(values, rf"{_GROUPED}|{COMMA}|^-?\d+,\d+$") < 0.5


def guess_type(sample: pa.Array, agreement: float) -> pa.DataType:
    """A column counts as numbers once `agreement` of its values look like them; the rest are then errors."""
    if not len(values := _figures(sample).drop_null()):
        return pa.null()
    for pattern, kind in (("^(true|false|yes|no)$", pa.bool_()), (r"^[+-]?(0|[1-9]\d{0,17})$", pa.int64())):
        if share(values, pattern) == 1:
            return kind
    if share(few := values[:100], r"\d[-/ ]|\.\d+\.") and pc.count(_times(few)[0]).as_py() > 0.9 * len(few):
        return TIME
    numbers = share(values, _LIKE_NUMBER) >= agreement and not share(values, r"^0\d+$")  # 007 is a code
    return VECTOR if is_vector(values) else pa.float64() if numbers else pa.large_string()


def parse(values: pa.Array, kind: pa.DataType, time_format: str | None = None, decimal: str = ".") -> pa.Array:
    if kind in (pa.large_string(), pa.null()):
        return without(values, NULLS)
    values = without(values, NULLS) if kind == TAGS else _figures(values)
    if kind == TIME:
        read, other = _times(values, time_format)
        advice = "Write ISO 8601 (2024-02-01), or set the table's time_format, such as '%d/%m/%Y'"
        require(values, read.is_valid(), f"which is no known time. {advice}")
        if other.null_count == read.null_count:
            require(values, pc.equal(read, other), f"whose day and month could be swapped. {advice}")
        return read
    if decimal == "," and kind in (pa.float64(), pa.int64()):
        values = pc.replace_substring(pc.replace_substring_regex(values, r"[.\s](\d{3}\b)", r"\1"), ",", ".")
    read, advice = select(_READINGS[kind][0], values), "Mend it, or set decimal, null_values, kinds or task"
    require(values, read.is_valid(), f"which is {_READINGS[kind][1]}. {advice}")
    return read.cast(kind)


def _times(values: pa.Array, form: str | None = None) -> list[pa.Array]:
    """With the day first and with the month first; the reading that fits more values leads."""
    readings = [select(_SPELT, values, forms=[longhand(form)]).cast(TIME)] if form else []
    for order in _ORDERS[: 0 if form else 1 if share(values, r"^\d{4}") == 1 else 2]:
        dates = [date + year for date in order for year in ("%y", "%Y")] + [f"%Y{s}%m{s}%d" for s in "-/."]
        forms = [date + clock for clock in _CLOCKS for date in dates + _DATES]
        readings.append(select(f"coalesce({_ISO}, {_SPELT})", values, forms=forms).cast(TIME))
    return sorted([readings[0], readings[-1]], key=lambda reading: reading.null_count)
