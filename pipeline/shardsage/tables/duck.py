"""The calls to DuckDB, which is imported on first use and never fetches an extension."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_CSV = """FROM read_csv($path, auto_detect = false, header = false, columns = $columns, store_rejects = true,
    delim = $delimiter, quote = $quote, escape = $escape, max_line_size = $size, buffer_size = $size)"""
_JSON = "FROM read_json($path, format = 'newline_delimited', records = true, maximum_object_size = $size, {})"
_SHORTHANDS = {"%F": "%Y-%m-%d", "%D": "%m/%d/%y", "%R": "%H:%M", "%r": "%I:%M:%S %p", "%e": "%d", "%k": "%H"}


class Reject(NamedTuple):
    """A line that is no row."""

    line: int
    text: str
    problem: str


@cache
def _database() -> "DuckDBPyConnection":
    import duckdb

    # One thread, since tasks are what runs side by side.
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    database = duckdb.connect(config={**offline, "threads": 1, "temp_directory": ""})
    return database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL arrow_large_buffer_size = true")


@contextmanager
def _cursor() -> Iterator["DuckDBPyConnection"]:
    """What DuckDB cannot read is raised as Arrow would raise it."""
    import duckdb

    try:
        with _database().cursor() as cursor:
            yield cursor
    except (duckdb.InvalidInputException, duckdb.DataError, duckdb.BinderException) as error:
        raise pa.ArrowInvalid(str(error).partition("Error: ")[2].partition("\n")[0]) from None


@contextmanager
def _file(block: bytes) -> Iterator[dict[str, Any]]:
    with tempfile.NamedTemporaryFile(prefix="shardsage-") as file:
        file.write(block)
        file.flush()
        yield {"path": file.name, "size": len(block) + 64}


def select(expression: str, values: pa.Array, **parameters: Any) -> pa.Array:
    """An SQL expression of each value, which it calls `v`."""
    with _cursor() as cursor:
        cursor.register("cells", pa.table({"v": values}))
        return (
            cursor.sql(f"SELECT {expression} FROM cells", params=parameters)
            .to_arrow_table()[0]
            .combine_chunks()
        )


def longhand(form: str) -> str:
    """Without the C library's shorthands that DuckDB lacks."""
    return re.sub("%.", lambda found: _SHORTHANDS.get(found[0], found[0]), form)


def read_csv(block: bytes, width: int, **dialect: str) -> tuple[list[pa.Array], list[Reject]]:
    """Columns of strings, in which an empty cell is the empty string."""
    columns = {f"c{i}": "VARCHAR" for i in range(width)}
    with _file(block) as file, _cursor() as cursor:
        table = cursor.sql(_CSV, params=file | dialect | {"columns": columns}).to_arrow_table(len(block) + 1)
        rejects = "SELECT line, min(trim(csv_line, chr(10))), min(error_message) FROM reject_errors"
        found = cursor.execute(f"{rejects} GROUP BY line ORDER BY line").fetchall()
    return [column.combine_chunks().fill_null("") for column in table.columns], [Reject(*row) for row in found]


def json_types(block: bytes) -> dict[str, str]:
    """The SQL type of each key that some line has."""
    query = "DESCRIBE " + _JSON.format("sample_size = -1, maximum_depth = 2, map_inference_threshold = -1")
    with _file(block) as file, _cursor() as cursor:
        return {name: kind for name, kind, *_ in cursor.execute(query, file).fetchall()}


def read_json(block: bytes, types: Mapping[str, str]) -> pa.Table:
    with _file(block) as file, _cursor() as cursor:
        query = _JSON.format("columns = $columns")
        return cursor.sql(query, params=file | {"columns": types}).to_arrow_table(len(block) + 1)
