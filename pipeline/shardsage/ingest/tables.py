"""Finding a user's table, checking its columns from the file footers, and reading it in bounded pieces."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError, suggest

PIECE_BYTES = 64 << 20  # of decoded columns in one task's hands


@dataclass(frozen=True)
class Piece:
    """Some row groups of one file: the input of one task."""

    url: str
    row_groups: tuple[int, ...]
    batch_rows: int

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with _parquet(self.url) as file:
            yield from file.iter_batches(self.batch_rows, self.row_groups, list(dict.fromkeys(columns)))


@dataclass(frozen=True)
class Survey:
    """What the footers say about a table."""

    types: dict[str, pa.DataType]  # of the wanted columns, agreed over all files
    rows: int
    bytes: int  # decoded, roughly
    pieces: list[Piece]


def find_files(key: str, path: str) -> list[storage.File]:
    try:
        files = storage.table_files(path)
    except PermissionError as error:
        raise JobError(f"{key}.path: cannot read {path}: {error}") from None
    if not files:
        raise JobError(f"{key}.path: there is no data file at {path}.")
    return files


def survey(key: str, files: Sequence[storage.File], columns: Sequence[str]) -> Survey:
    with ThreadPoolExecutor(16) as pool:
        footers = list(pool.map(_footer, [file for file in files if file.size] or files))
    # An empty part file says nothing: writers leave its columns out or give them no type.
    footers = [footer for footer in footers if footer[2].num_rows] or footers[:1]
    types: dict[str, pa.DataType] = {}
    pieces: list[Piece] = []
    size = 0
    for url, schema, metadata in footers:
        for name in columns:
            if name not in schema.names:
                raise JobError(f"{key}: {url} has no column '{name}'. {suggest(name, schema.names)}")
            if schema.names.count(name) > 1:
                raise JobError(f"{key}: {url} has two columns named '{name}'.")
            found = plain_type(schema.field(name).type)
            types[name] = common_type(types.get(name, found), found, f"{key}: column '{name}' of {url}")
        sizes = [_decoded_bytes(metadata.row_group(i), columns) for i in range(metadata.num_row_groups)]
        size += sum(sizes)
        pieces += _pieces(url, sizes, metadata.num_rows)
    return Survey(types, sum(metadata.num_rows for *_, metadata in footers), size, pieces)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """A type without the choices that only concern its encoding."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if is_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    return pa.string() if pa.types.is_string_view(kind) else kind


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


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


def _footer(file: storage.File) -> tuple[str, pa.Schema, pq.FileMetaData]:
    with _parquet(file.url) as parquet:
        return file.url, parquet.schema_arrow, parquet.metadata


def _decoded_bytes(group: pq.RowGroupMetaData, columns: Sequence[str]) -> int:
    chunks = [group.column(i) for i in range(group.num_columns)]
    wanted = [c for c in chunks if c.path_in_schema in columns or c.path_in_schema.split(".")[0] in columns]
    width = {"FLOAT": 4, "INT32": 4}
    return sum(max(c.total_uncompressed_size, c.num_values * width.get(c.physical_type, 8)) for c in wanted)


def _pieces(url: str, sizes: list[int], rows: int) -> Iterator[Piece]:
    batch_rows = max(1, PIECE_BYTES * rows // max(1, sum(sizes)))
    groups: list[int] = []
    total = 0
    for group, size in enumerate(sizes):
        if groups and total + size > PIECE_BYTES:
            yield Piece(url, tuple(groups), batch_rows)
            groups, total = [], 0
        groups.append(group)
        total += size
    if rows:
        yield Piece(url, tuple(groups), batch_rows)
