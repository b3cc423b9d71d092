"""One table's entry in the job file, and what is to be said about it."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.job.tables import TableFile
from shardsage.store.native import Array
from shardsage.summary import printable
from shardsage.tables import columns
from shardsage.tables.init import names
from shardsage.tables.init.look import Look
from shardsage.tables.types import is_number, is_text, share
from shardsage.tables.values import NO_NUMBER

ISO_DATE = r"^\d{4}-\d\d-\d\d"
_OF_THE_FILE = ("path", "columns", "adjacency")
_EPOCH = (5e8, 4e9)  # in seconds: 1985 to 2096


@dataclass(eq=False)
class Entry:
    name: str
    look: Look
    keys: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # for leaving a column out
    used: set[str] = field(default_factory=set)
    answers: list[str] = field(default_factory=list)  # columns that could be its label, the likeliest first

    @staticmethod
    def at(url: str, first_names: list[str], among: int = 1) -> "Entry":
        """`first_names` are for a table without a header."""
        look, doubt = Look.at(TableFile(path=url), among), ""
        cells, header, sample = look.first.names, look.first.header, look.first.sample
        if header and not _is_header(look):
            line = ", ".join(cells[:4])
            doubt = f"The first line ({line:.80}) is taken for a row. If it is a header, remove `columns`."
        if doubt or (look.is_unnamed and cells[: len(first_names)] != first_names):
            given = first_names + [f"column{i + 1}" for i in range(len(first_names), len(cells))]
            look = Look.at(TableFile(path=url, columns=given[: len(cells)]), among)
        entry = Entry(look.subject, look, doubts=[doubt] * bool(doubt))
        entry.put("path", url)
        entry.put("columns", look.table.columns, "the file has no header")
        entry.put("adjacency", look.first.adjacency, "a line is a source and all its destinations")
        second = [str(column[0]) for column in sample.columns] if header and sample else []
        if not any(map(_names_ids, cells)) and any(map(_names_ids, second)):
            entry.doubt("The second line looks like the header. If it is, delete the first.")
        if not look.is_whole:
            entry.doubts.append("The table is large, so only its first rows were checked.")
        return entry

    def copy(self) -> "Entry":
        """For a guess that may be given up."""
        return self.derived(self.name, (), doubts=[*self.doubts])

    def derived(self, name: str, keys: Sequence[str], **fields: Any) -> "Entry":
        """Another entry on the same table, with these of its keys."""
        kept = {key: value for key, value in self.keys.items() if key in (*_OF_THE_FILE, *keys)}
        entry = Entry(name, self.look, kept, {**self.remarks}, **fields)
        entry.put_nulls({*kept.get("features", ()), *map(kept.get, ("label", "timestamp", "weight"))})
        return entry

    def speaks_for(self, table: "Entry") -> None:
        """What is to be said of the table, now or later, is said at this entry."""
        self.doubts, self.reasons = table.doubts, table.reasons

    def doubt(self, sentence: str) -> None:
        self.doubts += [sentence] * (sentence not in self.doubts)

    @property
    def free(self) -> list[str]:
        return [name for name in self.look.names if name not in self.used and name not in self.reasons]

    @property
    def notes(self) -> list[str]:
        """The doubts, and the columns that were left out. Each is one line, whatever a column is called."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.reasons.items():
            by_reason.setdefault(reason.rstrip("."), []).append(repr(name))
        left_out = [f"Left out {', '.join(names)}: {reason}." for reason, names in by_reason.items()]
        return [printable(note) for note in (*self.doubts, *left_out)]

    def put(self, key: str, value: Any, remark: str = "") -> None:
        if value:
            self.keys[key], self.remarks[key] = value, remark

    def use(self, key: str, chosen: str | list[str] | None, remark: str = "") -> None:
        """Give columns a part."""
        self.put(key, chosen, remark)
        self.used |= {chosen} if isinstance(chosen, str) else set(chosen or ())

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.free if names.is_a(pattern, name)]

    def put_nulls(self, used: Container[str | None]) -> None:
        nulls = {name: own for name, own in self.look.nulls.items() if own and name in used}
        self.put("null_values", nulls, "taken for missing values")

    def finish(self) -> None:
        self.put_nulls(self.used)
        for name, own in self.keys.get("null_values", {}).items():
            self.doubt(f"In '{name}', {', '.join(map(repr, own))} is taken for a missing value.")
        for name in self.free:
            self.reasons[name] = self.look.problems.get(name, "no part fits it")

    def split(self) -> str | None:
        fits = (
            n
            for n in self.named(names.SPLITS)
            if self.look.values(n, "word", lambda rows, _: rows.splits(rows.named_by[0])) is not None
        )
        return next(fits, None)

    def time(self, candidates: list[str]) -> str | None:
        """Of the columns whose values are times, the first whose name says so too, or else the first."""
        patterns = (names.AS_OF, names.EVENT_TIMES, names.TIMES)
        for name in sorted(candidates, key=lambda name: [not names.is_a(own, name) for own in patterns]):
            if self._holds_times(name) and self.look.values(name, "time", _as_times) is not None:
                return name
        return None

    def seconds(self, name: str) -> Array | None:
        """None unless the column holds times."""
        found: list[Array] = []
        if self.time([name]):
            self.look.values(name, "time", lambda rows, _: found.append(rows.times(name)))
        return np.concatenate(found) if found else None

    def _holds_times(self, name: str) -> bool:
        if (values := self.look.values(name)) is None or not len(values := values.drop_null()):
            return False
        if is_text(values.type):
            return share(values[:1000], ISO_DATE) == 1 or names.is_a(names.TIMES, name)
        if not is_number(values.type):
            return bool(pa.types.is_temporal(values.type))
        low, high = pc.min_max(values.cast(pa.float64(), safe=False)).as_py().values()
        epoch = any(_EPOCH[0] * unit < low and high < _EPOCH[1] * unit for unit in (1, 1e3, 1e6, 1e9))
        named = names.is_a(f"{names.EVENT_TIMES}|{names.AS_OF}|.*_(at|date)", name)
        return named or (epoch and not names.is_a(names.IDS, name))


@dataclass
class Draft:
    """A job file's contents."""

    entries: dict[str, list[Entry]] = field(default_factory=lambda: {"nodes": [], "edges": [], "labels": []})
    train: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by the table's path

    def add(self, section: str, entry: Entry) -> None:
        taken = [*self.entries[section], *(self.entries["nodes"] if section == "labels" else ())]
        entry.name = names.unused(entry.name, {other.name for other in taken})
        self.entries[section].append(entry)


def _as_times(rows: columns.Rows, _: pa.DataType) -> object:
    return rows.times(rows.named_by[0])


def _names_ids(cell: str) -> bool:
    return names.words(cell)[-1:] == ["id"]


def _shape(cell: str) -> str:
    return re.sub(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", "0", cell)


def _is_header(look: Look) -> bool:
    """A line is a header only if something speaks for that, since a row would be lost."""
    cells, sample = look.first.names, look.first.sample
    if sample is None:
        return any(names.is_a(names.KNOWN, cell) for cell in cells)
    if not cells[0] and all(sample[0].to_pylist()):  # pandas leaves the name of its index empty
        return True
    below = [column[:2000].to_pylist() for column in sample.columns]
    seen, unlike = {cell for column in below for cell in column}, []
    for cell, column in zip(cells, below, strict=True):
        # A cell that occurs again, or that differs from those below in its digits alone, is a value.
        shapes = Counter(map(_shape, filter(None, column)))
        if cell not in seen and _shape(cell) not in shapes and cell.lower() not in NO_NUMBER:
            unlike.append(cell)
            if any("0" in shape and count > 0.9 * shapes.total() for shape, count in shapes.items()):
                return True  # a word above numbers, dates or codes
    paired = re.fullmatch(r"(.{3,})[1aA]\n\1[2bB]", "\n".join(unlike[:2]))
    return bool(paired) or any(names.is_a(names.KNOWN, cell) for cell in unlike)
