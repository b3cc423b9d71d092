"""One part of a table is one Arrow IPC file with one record batch, so each column maps as one array."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.storage.records import FileChecksum
from shardsage.store.native import CACHE_LINE, Array


@dataclass(frozen=True)
class Table:
    """A folder with a file for each of `parts`."""

    folder: str
    parts: range

    def url(self, part: int) -> str:
        return f"{self.folder}/{part:06d}.arrow"

    def write(self, part: int, columns: dict[str, pa.Array]) -> FileChecksum:
        batch = pa.record_batch(columns)
        with storage.writing(self.url(part), keep_copy=True) as path:
            with pa.ipc.new_file(path, _aligning(batch)) as writer:
                writer.write_batch(batch)
            return FileChecksum.of(path, len(batch))

    def read(self, part: int) -> pa.RecordBatch:
        """Map the part, with no copy."""
        try:
            return pa.ipc.open_file(storage.mapped(storage.local_copy(self.url(part)))).get_batch(0)
        except (pa.ArrowInvalid, FileNotFoundError) as error:
            raise DamagedError(
                f"{self.url(part)} is missing or damaged ({error}). "
                "Delete the workdir's _graph and _cache folders and run again."
            ) from None


def _aligning(batch: pa.RecordBatch) -> pa.Schema:
    """The schema, padded so that leading vectors start on a pair of cache lines, which are fetched together."""
    if not len(batch) or not pa.types.is_fixed_size_list(batch[0].type):
        return batch.schema
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), batch.schema.with_metadata({"pad": ""})) as writer:
        writer.write_batch(batch[:1])
    trial = sink.getvalue()
    start = pa.ipc.open_file(trial).get_batch(0)[0].values.buffers()[1].address - trial.address
    return batch.schema.with_metadata({"pad": " " * (-start % (2 * CACHE_LINE))})


def vectors(matrix: Array) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.reshape(-1)), matrix.shape[1])


def ragged(offsets: Array, values: Array | pa.Array) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(pa.array(offsets), pa.array(values))


def as_numpy(column: pa.Array) -> Array:
    """A column of numbers or vectors as [rows] or [rows, width]; a ragged one as its flat values."""
    if pa.types.is_fixed_size_list(column.type):
        return as_numpy(column.flatten()).reshape(len(column), column.type.list_size)
    if pa.types.is_large_list(column.type):
        return as_numpy(column.flatten())
    return np.asarray(column.to_numpy(zero_copy_only=True))
