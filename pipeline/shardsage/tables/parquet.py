"""Parquet files, alone or as the data files of a lakehouse table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError
from shardsage.tables.contents import Contents, Notes, Read, folded
from shardsage.tables.lakehouse import DataFile
from shardsage.tables.types import is_spark_vector, plain_type

_FIRST_ROWS = 4096
_FEW_ROWS = {"buffer_size": 1 << 20, "pre_buffer": False}  # or a whole row group's column would be fetched


def is_parquet(file: storage.File) -> bool:
    return file.url.lower().endswith((".parquet", ".pq")) or storage.read_bytes(file.url, 0, 4) == b"PAR1"


@contextmanager
def _opened(url: str, **options: Any) -> Iterator[pq.ParquetFile]:
    with storage.reading(url) as stream:
        try:  # Spark's timestamps reach the year 9999, and nanoseconds only 2262
            yield pq.ParquetFile(
                stream, page_checksum_verification=True, coerce_int96_timestamp_unit="us", **options
            )
        except (pa.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):  # the storage failed, not the file
                raise
            raise JobError(f"{url} is not a whole Parquet file: {error}") from None


def look(file: storage.File, wanted: Sequence[str], piece_bytes: int) -> Contents:
    with _opened(file.url, **_FEW_ROWS) as parquet:
        held, metadata = parquet.schema_arrow, parquet.metadata
        stored = file.columns.stored_in(held) if isinstance(file, DataFile) else {n: n for n in held.names}
        schema, chosen = file.columns.schema if isinstance(file, DataFile) else held, set(map(folded, wanted))
        fields = [field for field in schema if folded(field.name) in chosen]
        read = {stored[field.name] for field in fields if field.name in stored}
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        sparse = sum(
            _size_of(parquet, field.name)
            for field in held
            if field.name in read and is_spark_vector(field.type)
        )
    sizes = [_decoded_bytes(group, read) + 8 * sparse * group.num_rows for group in groups]
    batch_rows = max(1, piece_bytes * metadata.num_rows // max(1, sum(sizes)))
    firsts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
    parts: list[Read] = []
    for run in _runs(sizes, piece_bytes):
        part = partial(_read, file.url, run, batch_rows)
        parts.append(
            partial(_read_live, file, stored, firsts[run.start], part) if isinstance(file, DataFile) else part
        )
    types = {field.name: plain_type(field.type) for field in fields}
    return Contents(schema.names, metadata.num_rows, sum(sizes), parts, types)


def _size_of(parquet: pq.ParquetFile, vectors: str) -> int:
    """How long a sparse vector is once its zeros are filled in."""
    for batch in parquet.iter_batches(columns=[f"{vectors}.size"]):
        return pc.max(pc.struct_field(batch[0], "size")).as_py() or 0
    return 0


def _decoded_bytes(group: pq.RowGroupMetaData, names: set[str]) -> int:
    chunks = [group.column(i) for i in range(group.num_columns)]
    wanted = [c for c in chunks if c.path_in_schema in names or c.path_in_schema.split(".")[0] in names]
    width = {"FLOAT": 4, "INT32": 4, "FIXED_LEN_BYTE_ARRAY": 2}
    return sum(max(c.total_uncompressed_size, c.num_values * width.get(c.physical_type, 8)) for c in wanted)


def _runs(sizes: list[int], limit: int) -> Iterator[range]:
    """Of row groups."""
    start = total = 0
    for group, size in enumerate(sizes):
        if group > start and total + size > limit:
            yield range(start, group)
            start, total = group, 0
        total += size
    yield range(start, len(sizes))


def _read(
    url: str, groups: range, batch_rows: int, names: list[str], _: Notes, brief: bool
) -> Iterator[pa.RecordBatch]:
    with _opened(url, **(_FEW_ROWS if brief else {})) as file:
        yield from file.iter_batches(min(batch_rows, _FIRST_ROWS) if brief else batch_rows, list(groups), names)


def _read_live(
    file: DataFile, stored: dict[str, str], start: int, read: Read, names: list[str], notes: Notes, brief: bool
) -> Iterator[pa.RecordBatch]:
    """Under the table's names, and without deleted rows. `start` is the first row's place in the file."""
    deleted = file.deleted()
    for batch in read([stored[name] for name in names if name in stored], notes, brief):
        columns = {
            name: batch[stored[name]] if name in stored else pa.repeat(file.constant(name), len(batch))
            for name in names
        }
        live = np.ones(len(batch), bool)
        live[deleted[slice(*np.searchsorted(deleted, [start, start + len(batch)]))] - start] = False
        start += len(batch)
        yield pa.record_batch(columns) if live.all() else pa.record_batch(columns).filter(live)
