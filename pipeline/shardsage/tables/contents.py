"""What a look at one file tells, whatever its format."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

Notes = Counter[str]  # sentences for the user, with a {count} to fill in
# (columns, notes, whether only the first few rows are of interest)
Read = Callable[[list[str], Notes, bool], Iterator[pa.RecordBatch]]


@dataclass(frozen=True)
class Contents:
    names: list[str]
    rows: int  # estimated for text
    bytes: int  # of the wanted columns, decoded, roughly
    parts: list[Read]  # one for each task
    types: dict[str, pa.DataType] = field(default_factory=dict)  # of the wanted columns that are not text
    sample: pa.RecordBatch | None = None  # the first rows of text
    sparse: bool = False  # whether a column that is null in the first rows goes unnamed, as in JSON
    integers: frozenset[str] = frozenset()  # text that its format marks as integers
    adjacency: bool = False  # whether a line is a source and all its destinations
    header: bool = False  # whether a line was taken for the names, which then must fit even without rows


class BadLine(ValueError):
    def __init__(self, line: int, text: str, problem: str) -> None:
        first = text.partition("\n")[0]
        super().__init__(f"{first!r:.200}. {problem.rstrip('.')}")
        self.line = line


def folded(name: str) -> str:
    """What stays of a column's name however it was typed."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
