"""Delimited text. DuckDB parses it; the job's column names, or ids that are integers, say where it starts."""

import re
from collections import Counter
from functools import reduce
from itertools import chain, product
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardsage.job.tables import TableFile
from shardsage.tables import duck
from shardsage.tables.contents import BadLine, folded


class Dialect(NamedTuple):
    delimiter: str  # a space stands for any run of spaces and tabs
    names: list[str]
    skip: int  # lines before the first row
    comment: str = r"^[#%]+(\s|$)"  # for the first cell of a comment that has as many cells as a row
    header: bool = False
    adjacency: bool = False


def _split(line: str, delimiter: str) -> list[str]:
    line, mark = " ".join(line.split()) if delimiter == " " else line, re.escape(delimiter)
    cells = re.findall(rf'{mark}( *"(?:\\.|""|[^"])*" *|.*?)(?={mark}|$)', delimiter + line)
    return [cell.strip().strip('"').strip() for cell in cells]


def find_dialect(lines: list[str], table: TableFile, wanted: list[str]) -> Dialect:
    """The header is the first line that names the wanted columns; titles and comments may stand above it."""
    marks = [table.delimiter] if table.delimiter else [",", "\t", ";", "|", "::", "\x01", " "]
    filled = [i for i, line in enumerate(lines) if line.strip(" \t,;|")]
    for i, mark in product(filled[: 200 if wanted and not table.columns else 0], marks):
        prose = mark == " " and (len(wanted) == 1 or lines[i].startswith(("#", "%")))
        if not prose and set(map(folded, wanted)) <= set(map(folded, names := _split(lines[i], mark))):
            return Dialect(mark, names, i + 1, header=True)
    hashtags = sum(bool(re.match(r"[#%]\w", lines[i])) for i in filled[:200]) > 2
    comment = r"^[#%]+(\s|$)" if hashtags and not re.match(r"\s*-?\d", lines[filled[-1]]) else "^[#%]"
    if not (rows := [i for i in filled if not re.match(comment, lines[i].lstrip(' "'))][:200]):
        return Dialect(",", wanted, len(lines))
    widths = {mark: Counter(len(_split(lines[i], mark)) for i in rows[::-1]) for mark in marks}
    fits = {len(table.columns)} if table.columns else range(2, 1 << 30)
    mark = max(marks, key=lambda mark: sum(n for width, n in widths[mark].most_common(1) if width in fits))
    (width, count), cells = widths[mark].most_common(1)[0], {i: _split(lines[i], mark) for i in rows}
    ragged = len(widths[mark]) > 2 and count < 0.9 * len(rows) and "".join(chain(*cells.values())).isdigit()
    if table.adjacency or (ragged and table.adjacency is None):
        return Dialect(mark, table.columns or ["src", "dst"], rows[0], comment, adjacency=True)
    full = (i for i in rows if sum(map(bool, cells[i])) > (1 if cells[i][0].isdigit() else width // 2))
    first = next((i for i in full if len(cells[i]) == width), rows[0])
    if table.columns or (width > 1 and all(re.fullmatch(r"-?\d+", cell) for cell in cells[first][:2])):
        names = table.columns or ["src", "dst", *(f"column{i + 1}" for i in range(2, width))]
        return Dialect(mark, names, rows[0] if table.columns else first, comment)
    return Dialect(mark, cells[first], first + 1, header=True)


def read_block(block: bytes, dialect: Dialect, table: TableFile) -> tuple[pa.RecordBatch, int]:
    """Trimmed strings without empty rows, and the number of comments and repeated headers that were skipped."""
    if dialect.delimiter == " ":
        block = b"\n" + block.replace(b"\t", b" ") + b"\n"
        while b"  " in block:
            block = block.replace(b"  ", b" ")
        block = block.replace(b" \n", b"\n").replace(b"\n ", b"\n")[1:]
    width, mark = (1, "\x1f") if dialect.adjacency else (len(dialect.names), dialect.delimiter)
    columns, skipped = _cells(block, width, mark, table)
    filled = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    other = reduce(pc.and_, map(pc.equal, columns, dialect.names))
    if (dialect.delimiter == " " or not dialect.header) and (b"#" in block or b"%" in block):
        other = pc.or_(other, pc.match_substring_regex(columns[0], dialect.comment))
    rows = pa.record_batch(columns, dialect.names[:width]).filter(pc.and_not(filled, other))
    return rows, skipped + pc.and_(filled, other).true_count


def _cells(block: bytes, width: int, mark: str, table: TableFile) -> tuple[list[pa.Array], int]:
    """With quotes doubled as in RFC 4180, or escaped as Spark does, or else as characters like any other."""
    quote, errors = '"' if table.quote is None else table.quote, list[BadLine]()
    for escape in ([table.escape] if table.escape else [quote, "\\"]) * bool(quote) + [""] * (not table.quote):
        columns, rejects = duck.read_csv(block, width, delimiter=mark, quote=escape and quote, escape=escape)
        rejects = [reject for reject in rejects if reject.text.strip(f" \t\n\x1a{mark}")]
        bad = [BadLine(*reject) for reject in rejects if not re.fullmatch(r'[\s"]*[#%].*', reject.text)]
        if bad or (errors and not escape and any(pc.match_like(c, '"%"').true_count for c in columns)):
            errors += bad[:1]
            continue
        quoted = enumerate(columns if table.quote is None and b'"' in block else ())
        long = [(i, cell) for i, c in quoted for cell in c.filter(pc.match_substring(c, "\n")).to_pylist()]
        lines = (line for i, cell in long for line in (mark * i + cell + mark * (width - 1 - i)).split("\n"))
        stray = long and (long[0][1].count("\n") > 1 or block.count(b'"') == 2 * len(long))
        if stray and all(line.count(mark) == width - 1 for line in lines if line):
            line = block[: block.find(long[0][1].partition('"')[0].encode())].count(b"\n") + 1
            raise BadLine(line, long[0][1], "A quote opens here and takes in what look like whole rows")
        return [pc.utf8_trim_whitespace(column) for column in columns], len(rejects)
    raise max(errors[:2], key=lambda error: error.line)
