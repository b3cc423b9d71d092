"""A published run: its Parquet files and the manifest that completes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import RunError
from shardsage.graph.native import Array
from shardsage.graph.snapshot import Layout
from shardsage.records import Receipt, Record
from shardsage.workdir import Workdir

RUN_MANIFEST = "_manifest.json"
_BATCHES_PER_ROW_GROUP = 8


class RunManifest(Record):
    """A complete run of embeddings. It is written after all of its files."""

    version: Literal[1] = 1
    run: str
    created: str
    """UTC, ISO 8601."""
    model: str
    """Vectors are comparable only between runs of the same model."""
    graph: str
    inputs: str
    """A digest of the graph, the model and the settings."""
    dim: int
    dtype: str
    neighbors: str
    shards: int
    id_salt: int
    id_types: dict[str, str]
    """The Arrow type of each node type's ids."""
    rows: int
    files: dict[str, Receipt]
    """By path below the manifest."""

    def parts_of(self, node_type: str) -> dict[int, tuple[str, int]]:
        """The path and row count of each shard that has nodes of the type."""
        paths = {shard: _path(node_type, shard) for shard in range(self.shards)}
        return {shard: (path, self.files[path].rows) for shard, path in paths.items() if path in self.files}

    @staticmethod
    def of(workdir: Workdir, run: str | None) -> "RunManifest | None":
        return RunManifest.find(f"{workdir.runs.entry(run)}/{RUN_MANIFEST}") if run else None


def part_path(layout: Layout, part: int) -> str:
    """A part's rows stand in its file in the store's order."""
    return _path(layout.type_of(part), part % layout.shards)


def _path(node_type: str, shard: int) -> str:
    return f"{node_type}/part-{shard:05d}.parquet"


@dataclass(frozen=True)
class PartWriter:
    folder: str
    layout: Layout
    id_types: dict[str, str]
    dtype: str
    labelled_parts: range

    def columns(self, part: int, ids: pa.Array, embeddings: Array) -> dict[str, pa.Array]:
        values = embeddings.astype(self.dtype, copy=False)
        if not np.isfinite(values).all():
            raise RunError(f"Some embeddings are not finite in {self.dtype}, so nothing was published.")
        element = pa.field("element", pa.from_numpy_dtype(values.dtype), nullable=False)
        return {
            "id": ids.cast(pa.type_for_alias(self.id_types[self.layout.type_of(part)])),
            "embedding": pa.FixedSizeListArray.from_arrays(
                values.reshape(-1), type=pa.list_(element, values.shape[1])
            ),
        }

    def write(self, part: int, columns: Iterator[dict[str, pa.Array]]) -> Receipt:
        first = next(columns)
        schema = pa.schema([pa.field(name, array.type, nullable=False) for name, array in first.items()])
        batches = (pa.record_batch(batch, schema=schema) for batch in chain([first], columns))
        rows = 0
        with storage.writing(f"{self.folder}/{part_path(self.layout, part)}") as path:
            # Dictionaries, statistics and compression only cost time on embeddings.
            options = {"use_dictionary": False, "write_statistics": ["id"], "compression": "none"}
            with pq.ParquetWriter(path, schema, write_batch_size=1 << 16, **options) as writer:
                while group := list(islice(batches, _BATCHES_PER_ROW_GROUP)):
                    writer.write_table(pa.Table.from_batches(group))
                    rows += sum(map(len, group))
            return Receipt.of(path, rows, "sha256")
