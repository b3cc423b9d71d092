"""Delimited text: where the table starts in a file, and its cells as strings."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job.tables import TableFile
from shardsage.tables.values import has_decimal_comma

_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 16 << 20
_LINES_SEEN = 200
_SPACES = " "  # stands for any run of spaces and tabs
_DELIMITERS = (",", "\t", ";", "|", _SPACES)
_COMMENTS = ("#", "%")
_USUAL_COMPRESSION = 4


@dataclass(frozen=True)
class Dialect:
    encoding: str
    skip: int  # bytes before the first row
    delimiter: str
    names: tuple[str, ...]
    has_header: bool


@dataclass(frozen=True)
class Head:
    dialect: Dialect
    cells: pa.RecordBatch  # of the first rows
    rows: int  # in the whole file, estimated
    bytes: int

    @property
    def decimal_comma(self) -> bool:
        return has_decimal_comma(pa.chunked_array(self.cells.columns, pa.string()))


def folded(name: str) -> str:
    """What stays of a column's name however it was typed."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _codec(url: str) -> str | None:
    with suppress(TypeError, ValueError):
        return str(pa.Codec.detect(url.lower()).name)
    return None


@contextmanager
def _opened(url: str, encoding: str) -> Iterator[pa.NativeFile]:
    try:
        with storage.reading(url) as raw:
            stream = pa.input_stream(raw if storage.is_local(url) else pa.PythonFile(raw, "r"), _codec(url))
            yield pa.transcoding_input_stream(stream, encoding, "utf-8")
    except (pa.ArrowInvalid, OSError, UnicodeError, csv.Error) as error:
        if getattr(error, "errno", None):  # the storage failed, not the file
            raise
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise JobError(
                f"{url} is neither Parquet nor {encoding} text. Save it as CSV in UTF-8, "
                "or set the table's encoding, such as cp1252 or utf-16."
            ) from None
        raise JobError(f"{url} cannot be read as a table: {str(error)[:300]}") from None


def read_head(file: storage.File, table: TableFile, wanted: Sequence[str]) -> Head:
    with _opened(file.url, table.encoding) as stream:
        head = stream.read(_HEAD_BYTES)
        lines = head.splitlines(keepends=True)[: None if (whole := len(head) < _HEAD_BYTES) else -1]
        if b"\0" in head:
            raise UnicodeError
        dialect = _dialect(file.url, [line.decode() for line in lines], table, wanted)
        body = b"".join(lines)[dialect.skip :]
        # The head may end inside a quoted cell, so a last row that is cut short is no error.
        cells = pa.concat_batches([_empty(dialect), *_cells(pa.BufferReader(body), dialect, strict=False)])
    size = len(head) if whole else file.size * (_USUAL_COMPRESSION if _codec(file.url) else 1)
    return Head(dialect, cells, max(len(cells) * size // max(1, len(head)), bool(body.strip())), size)


def _split(line: str, delimiter: str) -> list[str]:
    line = line.lstrip("\ufeff")
    cells = line.split() if delimiter == _SPACES else next(csv.reader([line], delimiter=delimiter), [])
    return [cell.strip() for cell in cells]


def _dialect(url: str, lines: list[str], table: TableFile, wanted: Sequence[str]) -> Dialect:
    """The header is the first line that names the wanted columns; titles and comments may stand above it."""

    def at(line: int, delimiter: str, names: Sequence[str], *, has_header: bool) -> Dialect:
        skip = len("".join(lines[: line + has_header]).encode())
        return Dialect(table.encoding, skip, delimiter, tuple(names), has_header)

    def commented(line: int) -> bool:
        return lines[line].lstrip('\ufeff \t"').startswith(_COMMENTS)

    filled = [i for i, line in enumerate(lines) if line.strip("\ufeff \t\r\n,;|")]
    for i in filled[:_LINES_SEEN] if wanted and not table.columns else ():
        for delimiter in _DELIMITERS[: -1 if len(wanted) == 1 or commented(i) else None]:
            if set(map(folded, wanted)) <= set(map(folded, names := _split(lines[i], delimiter))):
                return at(i, delimiter, names, has_header=True)
    if not (rows := [i for i in filled if not commented(i)][:_LINES_SEEN]):
        return at(len(lines), ",", wanted, has_header=False)
    delimiter, width = _shape([lines[i] for i in rows])
    first = next((i for i in rows if 2 * sum(map(bool, _split(lines[i], delimiter))) > width), rows[0])
    names = _split(lines[first], delimiter)
    if not table.columns and not (width > 1 and all(re.fullmatch(r"-?\d+", name) for name in names[:2])):
        return at(first, delimiter, names, has_header=True)
    names = table.columns or ["src", "dst", *(f"column{i + 1}" for i in range(2, width))]
    if len(names) != width:
        raise JobError(f"{url} has {width} columns, but the table's `columns` names {len(names)}.")
    spaced = delimiter == "\t" and all(len(lines[i].split()) == width and '"' not in lines[i] for i in rows)
    return at(rows[0] if table.columns else first, _SPACES if spaced else delimiter, names, has_header=False)


def _shape(lines: list[str]) -> tuple[str, int]:
    """The delimiter on whose number of cells most lines agree, and that number."""

    def agreement(delimiter: str) -> tuple[int, int]:
        width, count = Counter(len(_split(line, delimiter)) for line in reversed(lines)).most_common(1)[0]
        return count * (width > 1), width

    delimiter = max(_DELIMITERS, key=lambda delimiter: agreement(delimiter)[0])
    return delimiter, agreement(delimiter)[1]


def batches(url: str, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    with _opened(url, dialect.encoding) as stream:
        stream.read(dialect.skip)
        last: list[str] = []
        for batch in _cells(stream, dialect, strict=True):
            last = [column[-1].as_py() for column in batch.columns] if len(batch) else last
            yield batch
    if "" in last and re.fullmatch(r"(?i)((grand )?totals?|sum):?", last[0]):
        raise JobError(f"{url} ends with what looks like a row of totals: {last}. Delete it, or move it up.")


def _empty(dialect: Dialect) -> pa.RecordBatch:
    return pa.record_batch([pa.array([], pa.string())] * len(dialect.names), list(dialect.names))


def _cells(stream: pa.NativeFile, dialect: Dialect, *, strict: bool) -> Iterator[pa.RecordBatch]:
    """Trimmed strings, without empty rows, comments and repeats of the header."""

    def misshapen(row: pyarrow.csv.InvalidRow) -> str:
        text = row.text.strip(" \t\x1a" + dialect.delimiter)
        return "error" if strict and text and not text.startswith(_COMMENTS) else "skip"

    spaced = dialect.delimiter == _SPACES
    names = ["line"] if spaced else list(map(str, range(len(dialect.names))))
    parsing = {"delimiter": "\x1f", "quote_char": False} if spaced else {"delimiter": dialect.delimiter}
    try:
        reader = pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=names),
            pyarrow.csv.ParseOptions(newlines_in_values=True, invalid_row_handler=misshapen, **parsing),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if "Empty CSV file" in str(error):
            return
        raise
    for batch in reader:
        columns = [pc.utf8_trim_whitespace(column) for column in batch.columns]
        columns = _words(columns[0], len(dialect.names)) if spaced else columns
        if dialect.has_header:
            pairs = zip(columns, dialect.names, strict=True)
            other = reduce(pc.and_, (pc.equal(column, name) for column, name in pairs))
        else:
            other = _is_comment(columns[0])
        blank = reduce(pc.and_, (pc.equal(column, "") for column in columns))
        yield pa.record_batch(columns, list(dialect.names)).filter(pc.invert(pc.or_(blank, other)))


def _is_comment(lines: pa.Array) -> pa.Array:
    return reduce(pc.or_, (pc.starts_with(lines, mark) for mark in _COMMENTS))


def _words(lines: pa.Array, width: int) -> list[pa.Array]:
    lines = lines.filter(pc.and_not(pc.not_equal(lines, ""), _is_comment(lines)))
    words = pc.ascii_split_whitespace(lines)
    if len(odd := lines.filter(pc.not_equal(pc.list_value_length(words), width))):
        raise pa.ArrowInvalid(f"Expected {width} columns in the line {odd[0].as_py()!r}")
    return [pc.list_element(words, i) for i in range(width)]
