"""A run's rows for many small look-ups: each part is verified and decoded once, when it is first needed."""

import tempfile
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage import storage
from shardsage.publish.reading import RunTable, read_embeddings
from shardsage.store import ids
from shardsage.store.files import as_numpy, vectors
from shardsage.store.native import Array


@dataclass(frozen=True)
class OpenTable(RunTable):
    """Decoded parts are mapped from deleted temporary files, so the system can drop their pages."""

    _ids: dict[int, pa.RecordBatch] = field(default_factory=dict)
    _vectors: dict[int, Array] = field(default_factory=dict)

    def _keyed(self, shard: int) -> pa.RecordBatch:
        if shard not in self._ids:
            own = super().ids_of(shard)
            self._ids[shard] = _spilled({"id": own, "key": pa.array(ids.keys_of(own, self.salt))})
        return self._ids[shard]

    def ids_of(self, shard: int) -> pa.Array:
        return self._keyed(shard)["id"]

    def rows_of(self, shard: int, wanted: pa.Array) -> Array:
        """A part's rows are in key order."""
        keys = as_numpy(self._keyed(shard)["key"])
        rows = np.minimum(np.searchsorted(keys, ids.keys_of(wanted, self.salt)), len(keys) - 1)
        return np.where(np.asarray(pc.equal(self.ids_of(shard).take(rows), wanted)), rows, ids.MISSING)

    def embeddings_of(self, shard: int, rows: Array) -> Array:
        if shard not in self._vectors:
            whole = vectors(read_embeddings(self.parts[shard].verified()))
            self._vectors[shard] = as_numpy(_spilled({"embedding": whole})["embedding"])
        return self._vectors[shard][rows]


def _spilled(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    batch = pa.record_batch(columns)
    with tempfile.NamedTemporaryFile() as file:
        with pa.ipc.new_stream(file.name, batch.schema) as writer:
            writer.write_batch(batch)
        return pa.ipc.open_stream(storage.mapped(file.name)).read_next_batch()
