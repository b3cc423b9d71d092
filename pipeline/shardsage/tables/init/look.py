"""The first rows of a table that no job describes yet, read as ingest would read them."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job.tables import Nulls, TableFile
from shardsage.store import id_types
from shardsage.tables import formats, parquet
from shardsage.tables.columns import Rows, id_family
from shardsage.tables.contents import Contents, Notes
from shardsage.tables.init.names import words
from shardsage.tables.reading import BadCell, Role, column_names, contents_of, find_files, survey
from shardsage.tables.types import TEXTS, is_list, plain_type, share

_MAX_ROWS, _MAX_BYTES, _MAX_FILES = 2_000_000, 256 << 20, 256
_MAX_NULLS = 5  # words among a column's numbers that are taken for missing values

Check = Callable[[Rows, pa.DataType], object]  # raises JobError if ingest would


@dataclass
class Look:
    table: TableFile
    names: list[str]
    head: list[str]  # the first lines, if it is text
    held: dict[storage.File, Contents]  # with their rows in memory
    is_whole: bool  # whether those are all the rows
    nulls: dict[str, Nulls] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # why a column could not be read
    id_problems: dict[str, str] = field(default_factory=dict)  # why it cannot hold ids
    optional: set[str] = field(default_factory=set)  # columns of ids that some rows leave empty
    _ids: dict[str, pa.Array | None] = field(default_factory=dict)

    @staticmethod
    def at(table: TableFile, among: int = 1, only: list[str] | None = None) -> "Look":
        """Many tables share the memory of four."""
        max_bytes = 4 * _MAX_BYTES // max(4, among)
        files = [file for file in find_files("init", table.path) if file.size]
        first, names = next(((f, names) for f in files if (names := column_names(table, f))), (None, []))
        names, held, rows, size = only or names, {}, 0, 0
        for file in files[:_MAX_FILES]:
            contents = contents_of(file, table, names if parquet.is_parquet(file) else ())
            batches, read = [], [name for name in contents.names if not only or name in only]
            for batch in (batch for part in contents.parts for batch in part(read, Notes(), False)):
                batches.append(batch)
                if (rows := rows + len(batch)) > _MAX_ROWS or (size := size + batch.nbytes) > max_bytes:
                    break
            held[file] = replace(contents, parts=[partial(_replay, batches)])
            if rows > _MAX_ROWS or size > max_bytes:
                break
        if not (first and rows):
            raise JobError(f"{table.path} has no rows." if first else f"{table.path} holds no table.")
        head = [] if parquet.is_parquet(first) else formats.head_of(first, table)[:200]
        return Look(
            table, names, head, held, len(held) == len(files) and rows <= _MAX_ROWS and size <= max_bytes
        )

    @property
    def subject(self) -> str:
        name = posixpath.basename(self.table.path).partition(".")[0]
        return name if re.fullmatch(r"[^\W_][\w-]{0,99}", name) else ""

    def without_vectors(self, among: int) -> "Look":
        """For more rows of the other columns, where vectors have filled the memory. Text is read by lines."""
        types = self.first.types
        scalars = [name for name in self.names if not (name in types and is_list(plain_type(types[name])))]
        return (
            self
            if self.is_whole or self.head or scalars in (self.names, [])
            else Look.at(self.table, among, scalars)
        )

    @property
    def rows(self) -> int:
        """Of the files that were looked at; for text an estimate."""
        return sum(contents.rows for contents in self.held.values())

    @property
    def is_unnamed(self) -> bool:
        """Whether it is text without a header."""
        return bool(self.head) and not (self.first.header or self.first.sparse)

    @property
    def first(self) -> Contents:
        return next(contents for contents in self.held.values() if contents.names)

    def values(self, name: str, role: Role = "feature", check: Check | None = None) -> pa.Array | None:
        """None if ingest would refuse the column in this role. A few stray words become its `nulls`."""
        nulls = list(self.nulls.get(name, []))
        while True:
            try:
                found = self._read(name, role, self.table.model_copy(update={"null_values": nulls}), check)
                break
            except JobError as error:
                stray = error.value if isinstance(error, BadCell) else None
                if (
                    len(nulls) == _MAX_NULLS
                    or not isinstance(stray, str)
                    or stray in nulls
                    or re.search(r"\d", stray)
                ):
                    self.problems[name] = re.sub(
                        r"^.*?column '.*?'( of \S+)? ", "it ", str(error), flags=re.DOTALL
                    )
                    return None
                nulls.append(stray)
        if found.null_count == len(found):
            self.problems[name] = "it has no values that fit" if nulls else "it is empty"
            return None
        self.nulls[name] = nulls
        return found

    def _read(self, name: str, role: Role, table: TableFile, check: Check | None) -> pa.Array:
        found = survey("init", table, list(self.held), {name: role}, look=lambda file, *_: self.held[file])
        rows = [Rows(batch, piece, (name,)) for piece in found.pieces for batch in piece.batches()]
        if role == "id" and any(some.batch[name].null_count for some in rows):
            self.optional.add(name)
            rows = [replace(some, batch=some.batch.drop_null()) for some in rows]
        kind = pa.large_string() if found.types[name] in TEXTS else found.types[name]
        for some in rows if check else ():
            check(some, kind)  # type: ignore[misc]
        columns = [some.ids(name, kind) if role == "id" else some.batch[name] for some in rows]
        kind = id_types.stored_type(plain_type(columns[0].type if kind == pa.null() and columns else kind))
        return pa.chunked_array([column.cast(kind, safe=False) for column in columns], kind).combine_chunks()

    def ids(self, name: str, *, optional: bool = False) -> pa.Array | None:
        """None if the column cannot hold ids. If they are `optional`, rows without one are passed over."""
        if name not in self._ids:
            found = self.values(name, "id", lambda _, kind: id_family(kind, f"column '{name}'"))
            if (
                found is not None
                and found.type == pa.large_string()
                and share(found[:1000], r"^-?\d*\.\d*[1-9]") > 0.5
            ):
                found, self.problems[name] = None, "it has fractions"
            if found is None:
                self.id_problems[name] = self.problems.pop(name)
            self._ids[name] = found
        if name in self.optional and not optional:
            self.id_problems.setdefault(name, "it has a null id. Remove such rows or give them an id.")
            return None
        return self._ids[name]

    def named(self, pattern: str, *taken: str | None) -> list[str]:
        """The columns whose words, joined by _, match."""
        return [n for n in self.names if n not in taken and re.fullmatch(pattern, "_".join(words(n)))]


def _replay(batches: list[pa.RecordBatch], names: list[str], *_: object) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        absent = pa.nulls(len(batch), pa.string())
        yield pa.record_batch(
            [batch[n] if n in batch.schema.names else absent for n in names] or [absent], names or [""]
        )


def share_in(ids: pa.Array, others: pa.Array) -> float:
    """Of the first, how many are among the second."""
    kind = ids.type if others.type == pa.large_string() else others.type
    kind = pa.uuid() if kind == pa.binary(16) and pa.large_string() in (ids.type, others.type) else kind
    found = pc.is_in(id_types.converted(ids, kind), id_types.converted(others, kind), skip_nulls=True)
    return pc.mean(found).as_py() or 0.0


def distinct(values: pa.Array) -> int:
    return pc.count_distinct(values).as_py()
