"""Finding a user's table, checking its columns from each file's footer or head, and reading it in pieces."""

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError, suggest
from shardsage.job.tables import TableFile
from shardsage.tables import text, values

PIECE_BYTES = 64 << 20  # of decoded columns in one task's hands

# What a column is for, which decides how its text is read. Parquet columns have types of their own.
Role = Literal["id", "word", "number", "time", "tags", "label", "feature"]
_FIXED = {"id": pa.null(), "word": pa.large_string(), "number": pa.float64(), "tags": values.TAGS}
_NUMBERS_AMONG_FEATURES = 0.6


@dataclass(frozen=True)
class Piece:
    """Some row groups of a Parquet file, or a whole text file: the input of one task."""

    url: str
    names: dict[str, str]  # the file's spelling of each column that it holds
    constants: dict[str, str]  # columns in the path, such as split=train/
    row_groups: tuple[int, ...] = ()
    batch_rows: int = 0
    dialect: text.Dialect | None = None
    decimal_comma: bool = False
    time_format: str | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)
    types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def batches(self, columns: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Of these columns, or of all that were surveyed. Ids in text stay text."""
        columns = list(dict.fromkeys(columns or self.roles))
        for batch in self._stored([self.names[name] for name in columns if name in self.names]):
            if len(batch):
                yield pa.record_batch({name: self._column(batch, name) for name in columns})

    def _stored(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        if self.dialect:
            yield from text.batches(self.url, self.dialect)
            return
        with _parquet(self.url) as file:
            yield from file.iter_batches(self.batch_rows, self.row_groups, list(dict.fromkeys(names)))

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        if name in self.names and not self.dialect:
            return batch[self.names[name]]
        cells = batch[self.names[name]] if name in self.names else pa.repeat(self.constants[name], len(batch))
        if self.roles[name] == "id":
            return pc.if_else(pc.equal(cells, ""), None, cells)
        if self.decimal_comma and self.types[name] in (pa.float64(), pa.int64()):
            cells = values.with_decimal_point(cells)
        try:
            return values.parse(cells, self.types[name], self.time_format)
        except values.BadValue as error:
            row = ", ".join(str(column[error.row]) for column in batch.columns)
            raise JobError(f"{self.url}: column '{name}' has {error}. The row is: {row!r:.200}") from None
        except pa.ArrowInvalid as error:
            raise JobError(f"{self.url}: column '{name}' cannot be read: {error}") from None


@dataclass(frozen=True)
class Survey:
    """What the footers and heads say about a table, or about one of its files."""

    types: dict[str, pa.DataType]  # agreed over all files; null for ids that are text
    rows: int  # estimated for text
    bytes: int  # decoded, roughly
    pieces: list[Piece]


def find_files(key: str, path: str) -> list[storage.File]:
    try:
        files = storage.table_files(path)
    except PermissionError as error:
        raise JobError(f"{key}: cannot read {path}: {error}") from None
    if not files:
        raise JobError(f"{key}: there is no data file at {path}.")
    return files


def survey(
    key: str,
    table: TableFile,
    files: Sequence[storage.File],
    roles: Mapping[str, Role],
    earlier: Mapping[str, pa.DataType] | None = None,
) -> Survey:
    """`earlier` has the types of files that are not looked at again."""
    if earlier is None and not any(file.size for file in files):
        raise JobError(f"{key}: {files[0].url} is empty. Has its export failed?")
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(partial(_look, key, table, roles), [file for file in files if file.size]))
    # An empty part file says nothing: writers leave its columns out or give them no type.
    found = [file for file in found if file.rows]
    types = dict(earlier or dict.fromkeys(roles, pa.null()))
    for file in found:
        for name, kind in file.types.items():
            where = f"{key}: column '{name}' of {file.pieces[0].url}"
            guessed = file.pieces[0].dialect and pa.large_string() in (types[name], kind)
            types[name] = pa.large_string() if guessed else common_type(types[name], kind, where)
    parsed = _for_text(types)
    pieces = [replace(p, roles=roles, types=parsed) for file in found for p in file.pieces]
    return Survey(types, sum(file.rows for file in found), sum(file.bytes for file in found), pieces)


def _for_text(types: dict[str, pa.DataType]) -> dict[str, pa.DataType]:
    """The nearest type that text is parsed into, where Parquet files have a say too."""

    def nearest(kind: pa.DataType) -> pa.DataType:
        if is_list(kind):
            return values.TAGS if is_text(kind.value_type) else values.VECTOR
        if pa.types.is_temporal(kind):
            return values.TIME
        if pa.types.is_integer(kind):
            return pa.int64()
        return pa.large_string() if is_text(kind) else kind if kind in (pa.bool_(), pa.null()) else pa.float64()

    return {name: nearest(kind) for name, kind in types.items()}


def column_names(table: TableFile, file: storage.File) -> list[str]:
    if not _is_parquet(file):
        return [name for name in text.read_head(file, table, ()).dialect.names if name]
    with _parquet(file.url) as parquet:
        return list(dict.fromkeys([*parquet.schema_arrow.names, *_in_path(table, file.url)]))


def _is_parquet(file: storage.File) -> bool:
    return file.url.lower().endswith((".parquet", ".pq")) or storage.read_bytes(file.url, 0, 4) == b"PAR1"


def _in_path(table: TableFile, url: str) -> dict[str, str]:
    pairs = re.findall(r"/([^/=]+)=([^/]*)(?=/)", url.removeprefix(table.path))
    return {name: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}


def _look(key: str, table: TableFile, roles: Mapping[str, Role], file: storage.File) -> Survey:
    def piece(names: Sequence[str], **layout: object) -> Piece:
        spelt = {name: _spelling(key, file.url, name, names, list(in_path)) for name in roles}
        constants = {name: in_path[found] for name, found in spelt.items() if found not in names}
        held = {name: found for name, found in spelt.items() if name not in constants}
        return replace(Piece(file.url, held, constants, time_format=table.time_format), **layout)  # type: ignore[arg-type]

    in_path = _in_path(table, file.url)
    if _is_parquet(file):
        with _parquet(file.url) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
        if not (rows := metadata.num_rows):
            return Survey({}, 0, 0, [])
        whole = piece(schema.names)
        types = {name: plain_type(schema.field(found).type) for name, found in whole.names.items()}
        sizes = [_decoded_bytes(metadata.row_group(i), whole) for i in range(metadata.num_row_groups)]
        size, pieces = sum(sizes), list(_cut(whole, sizes, rows))
    else:
        head = text.read_head(file, table, [name for name in roles if name not in in_path])
        whole = piece(head.dialect.names, dialect=head.dialect, decimal_comma=head.decimal_comma)
        types = {name: _text_type(roles[name], head.cells[found], whole) for name, found in whole.names.items()}
        rows, size, pieces = head.rows, head.bytes, [whole]
    types |= {
        name: _text_type(roles[name], pa.array([value]), whole) for name, value in whole.constants.items()
    }
    return Survey(types, rows, size, pieces)


def _spelling(key: str, url: str, name: str, held: Sequence[str], in_path: Sequence[str]) -> str:
    known = [*held, *(other for other in in_path if other not in held)]
    found = [other for other in known if other == name]
    found = found or [other for other in known if text.folded(other) == text.folded(name)]
    if len(found) > 1:
        raise JobError(f"{key}: {url} has two columns named '{name}'.")
    if not found:
        raise JobError(f"{key}: {url} has no column '{name}'. {suggest(name, known)}")
    return found[0]


def _text_type(role: Role, sample: pa.Array, piece: Piece) -> pa.DataType:
    if role in _FIXED:
        return _FIXED[role]
    sample = values.with_decimal_point(sample) if piece.decimal_comma else sample
    kind = values.guess_type(sample, _NUMBERS_AMONG_FEATURES if role == "feature" else 1)
    if role == "time":
        return pa.float64() if kind in (pa.int64(), pa.float64()) and not piece.time_format else values.TIME
    if role == "label":
        return pa.large_string() if kind == values.TIME else kind
    return pa.float64() if kind == pa.int64() else kind  # a later row may have a fraction


def plain_type(kind: pa.DataType) -> pa.DataType:
    """A type without the choices that only concern its encoding."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if is_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def common_type(first: pa.DataType, second: pa.DataType, where: str) -> pa.DataType:
    schemas = [pa.schema({"column": kind}) for kind in (first, second)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        raise JobError(f"{where} holds {second}, but elsewhere it is {first}. Give both one type.") from None


@contextmanager
def _parquet(url: str) -> Iterator[pq.ParquetFile]:
    with storage.reading(url) as stream:
        try:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
        except (pa.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):  # the storage failed, not the file
                raise
            raise JobError(f"{url} is not a whole Parquet file: {error}") from None


def _decoded_bytes(group: pq.RowGroupMetaData, piece: Piece) -> int:
    chunks, names = [group.column(i) for i in range(group.num_columns)], set(piece.names.values())
    wanted = [c for c in chunks if c.path_in_schema in names or c.path_in_schema.split(".")[0] in names]
    width = {"FLOAT": 4, "INT32": 4, "FIXED_LEN_BYTE_ARRAY": 2}
    return sum(max(c.total_uncompressed_size, c.num_values * width.get(c.physical_type, 8)) for c in wanted)


def _cut(whole: Piece, sizes: list[int], rows: int) -> Iterator[Piece]:
    whole = replace(whole, batch_rows=max(1, PIECE_BYTES * rows // max(1, sum(sizes))))
    groups: list[int] = []
    total = 0
    for group, size in enumerate(sizes):
        if groups and total + size > PIECE_BYTES:
            yield replace(whole, row_groups=tuple(groups))
            groups, total = [], 0
        groups.append(group)
        total += size
    yield replace(whole, row_groups=tuple(groups))
