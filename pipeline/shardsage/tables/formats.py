"""The formats that are text: delimited cells, adjacency lists, JSON Lines and Matrix Market."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.job.tables import TableFile
from shardsage.tables import blocks, duck, text
from shardsage.tables.blocks import Span
from shardsage.tables.contents import BadLine, Contents, Notes, Read
from shardsage.tables.types import VECTOR

_SPARK_VECTOR = 'STRUCT(size INTEGER, indices INTEGER[], "values" DOUBLE[])'
_SKIPPED = "skipped {count} lines as titles, comments or repeats of the header"
MATRIX_BANNER = "(?i)%%?MatrixMarket"
_MATRIX_ROWS = 1 << 22


def head_of(file: storage.File, table: TableFile) -> list[str]:
    """The first lines."""
    span = Span(file.url, table.encoding, 0, file.size)
    with span.opened() as stream:
        if b"\0" in (head := next(span.blocks(stream, brief=True), b""))[:64]:
            raise UnicodeError
    return head.decode().split("\n")


def look(file: storage.File, table: TableFile, wanted: list[str], piece_bytes: int) -> Contents:
    span, lines = Span(file.url, table.encoding, 0, file.size), head_of(file, table)
    first, head = next(filter(str.strip, lines), ""), sum(map(len, lines)) + len(lines)
    if re.match(MATRIX_BANNER, first):
        return _look_at_matrix(span, table)
    if re.match(r'\s*\{\s*("[^"]*"\s*:|\})', first):
        with span.opened():
            keys = duck.json_types("\n".join(lines).encode())
        vectors = {name for name, kind in keys.items() if re.match(r"STRUCT.*\bvalues\b", kind)}
        integers = frozenset(name for name, kind in keys.items() if kind == "BIGINT")
        found = _sampled(span, list(keys), partial(_read_json, vectors), head, piece_bytes)
        return replace(found, types=dict.fromkeys(vectors, VECTOR), sparse=True, integers=integers)
    dialect = text.find_dialect(lines, table, wanted)
    if not dialect.adjacency:
        quote = '"' if table.quote is None else table.quote
        span = replace(span, row=blocks.rows_with(dialect.delimiter, len(dialect.names), quote))
    found = _sampled(span, dialect.names, partial(_read_delimited, dialect, table), head, piece_bytes)
    return replace(found, header=dialect.header, adjacency=dialect.adjacency)


def _sampled(
    span: Span, names: list[str], read: Callable[..., Iterator[pa.RecordBatch]], head: int, piece_bytes: int
) -> Contents:
    """`head` is about the number of bytes that the first rows come from."""
    notes = Notes()
    sample = next(filter(len, read(span, names, notes, True)), None) if names else None
    if sample is None:
        if notes.total():
            progress.say(f"{span.url} has no rows. Its {notes.total():,} lines were skipped as comments")
        return Contents(names, 0, 0, [])
    rows = len(sample) * max(1, span.size / head if head > blocks.HEAD_BYTES // 2 else 0)
    parts: list[Read] = [partial(read, part) for part in span.cut(piece_bytes)]
    return Contents(names, int(rows), span.size, parts, sample=sample)


def _read_delimited(
    dialect: text.Dialect, table: TableFile, span: Span, _: list[str], notes: Notes, brief: bool
) -> Iterator[pa.RecordBatch]:
    skip, line, last = 0 if span.start else dialect.skip, 0, [""]
    with span.opened() as stream:
        for block in span.blocks(stream, brief=brief):
            *above, block = block.split(b"\n", skip)
            skip, line = skip - len(above), line + len(above)
            try:
                rows, skipped = text.read_block(block, dialect, table)
            except BadLine as error:
                place = f"line {line + error.line:,}" + (f" after byte {span.start:,}" if span.start else "")
                keys = 'delimiter, quote ("" for none), escape or columns'
                raise JobError(f"{span.url}, {place}: {error}. Mend it, or set the table's {keys}.") from None
            if dialect.adjacency:
                rows, alone = _pairs(rows[0], dialect)
                notes["skipped {count} lines that list no neighbour"] += alone
            notes[_SKIPPED] += skipped + sum(bool(title.strip(b" \t,;|")) for title in above)
            notes[_SKIPPED] -= dialect.header and bool(above) and not skip
            line += block.count(b"\n")
            last = [cells[-1].as_py() for cells in rows.columns] if len(rows) else last
            yield rows
    if "" in last and re.fullmatch(r"(?i)((grand )?totals?|sum):?", last[0]):
        raise JobError(
            f"{span.url} ends with what looks like a row of totals: {last}. Delete it, or move it up."
        )


def _pairs(lines: pa.Array, dialect: text.Dialect) -> tuple[pa.RecordBatch, int]:
    """An edge from each line's first id to each of its others, and the number of lines that have no other."""
    ids = pc.split_pattern_regex(lines, rf"\s*(?:{re.escape(dialect.delimiter)}\s*)+")
    others = pc.list_slice(ids, 1)
    sources = pc.utf8_rtrim(pc.list_element(ids, 0), ":").take(pc.list_parent_indices(others))
    alone = pc.equal(pc.list_value_length(others), 0).true_count
    return pa.record_batch([sources, others.flatten()], dialect.names), alone


def _read_json(
    vectors: set[str], span: Span, names: list[str], _: Notes, brief: bool
) -> Iterator[pa.RecordBatch]:
    """Values come as text, since a later line may not fit the type that the first ones show."""
    types = {name: _SPARK_VECTOR if name in vectors else "VARCHAR" for name in names}
    with span.opened() as stream:
        for block in span.blocks(stream, brief=brief):
            yield from duck.read_json(block, types).to_batches()


def _look_at_matrix(span: Span, table: TableFile) -> Contents:
    from scipy.io import mminfo

    with span.opened() as stream:
        _, _, entries, _, field, symmetry = mminfo(stream)
    names = (table.columns + ["src", "dst", "column3"][len(table.columns) :])[: 2 if field == "pattern" else 3]
    rows = entries * (1 if symmetry == "general" else 2)
    types = dict.fromkeys(names[2:], pa.float64())
    return Contents(names, rows, 24 * rows, [partial(_read_matrix, span, names)], types)


def _read_matrix(span: Span, names: list[str], *_: object) -> Iterator[pa.RecordBatch]:
    """Ids are text, and count from 1, as in the file."""
    from scipy.io import mmread
    from scipy.sparse import coo_array

    with span.opened() as stream:
        matrix = coo_array(mmread(stream, spmatrix=False))
    for start in range(0, matrix.nnz, _MATRIX_ROWS):
        here = slice(start, start + _MATRIX_ROWS)
        ends = [pa.array(ids[here].astype(np.int64) + 1).cast(pa.large_string()) for ids in matrix.coords]
        yield pa.record_batch([*ends, matrix.data[here].real.astype(np.float64)][: len(names)], names)
