"""A run that takes over from an earlier one every row whose fingerprint is unchanged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import progress, storage
from shardsage.infer import fingerprints
from shardsage.infer.passes import TRIAL_NODES, Inference, Work
from shardsage.infer.writing import ROW_GROUP_BYTES, Writer, whole_part, write_parts
from shardsage.publish.manifest import RunManifest, part_path
from shardsage.publish.reading import Part, read_ids, read_outputs
from shardsage.publish.request import Draft
from shardsage.storage.records import FileChecksum, Outcome
from shardsage.store import ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.files import Table, as_numpy
from shardsage.store.hashing import salt
from shardsage.store.id_types import as_published
from shardsage.store.native import Array, kernel
from shardsage.store.reader import Reader

MOST = 0.5  # with more of the nodes affected, reading the old rows costs more than it saves
_KINDS = pa.array(["added", "changed", "deleted"])


@kernel
def _places_in(rising: Array, wanted: Array) -> Array:
    """`wanted` rises too, so one pass over both is enough."""
    places, place = np.empty(len(wanted), np.int64), 0
    for i in range(len(wanted)):
        while place < len(rising) and rising[place] < wanted[i]:
            place += 1
        places[i] = place if place < len(rising) and rising[place] == wanted[i] else ids.MISSING
    return places


class Since:
    def __init__(self, store: Store, draft: Draft, earlier: RunManifest, prints: Table) -> None:
        self._store, self._draft = store, draft
        if not (comparable := earlier.settings == draft.settings):
            progress.say(
                f"The run {earlier.run} has another model or other settings, so every node is embedded"
            )
        workdir, key = store.workdir, (earlier.run, earlier.inputs, draft.inputs, draft.changes)
        self._tasks = _Tasks(
            earlier=earlier,
            earlier_folder=workdir.runs.entry(earlier.run),
            earlier_prints=fingerprints.table_of(workdir, earlier.inputs, prints.parts) if comparable else None,
            prints=prints,
            stale=store.table("stale", key),
            sources=store.table("carried", key),
            changes=draft.changes,
            root=workdir.url,
            guard=workdir.lease.check,
        )
        self._compared = store.resume("comparing", self._tasks.stale.folder, self._tasks.compare, prints.parts)

    def changes(self) -> dict[str, FileChecksum] | None:
        """By path. None if the table would lack some of the deleted ids."""
        if damaged := [url for outcome in self._compared for url in outcome.examples]:
            progress.say(f"{damaged[0]} is damaged, so there is no table of changes")
            return None
        folder = f"{self._draft.changes}/"
        written = (file for outcome in self._compared for file in outcome.files.items())
        return {url.removeprefix(folder): checksum for url, checksum in written if url.startswith(folder)}

    def write(self, inference: Inference, writer: Writer) -> list[Outcome]:
        stale = Artifact(self._tasks.stale, tuple(outcome.count for outcome in self._compared))
        if len(stale) > MOST * self._store.snapshot.node_count:
            return write_parts(inference, partial(whole_part, writer), self._draft.outcomes)
        trial = self._store.reader().gather(stale.column("node"), stale.sample(TRIAL_NODES, salt("trial")))
        task, in_batches = partial(self._tasks.patch, writer), inference.batches_pay(trial, len(stale))
        return write_parts(inference, task, self._draft.outcomes, in_batches=in_batches)


@dataclass(frozen=True)
class _Tasks:
    earlier: RunManifest
    earlier_folder: str
    earlier_prints: Table | None  # None if its vectors are of another model or other settings
    prints: Table
    stale: Table  # the nodes to compute
    sources: Table  # for each node, its row in the earlier part, or MISSING
    changes: str
    root: str
    guard: Callable[[], None]

    def compare(self, reader: Reader, part: int) -> Outcome:
        """Write the part's stale nodes, which it counts, and its changes.

        If the earlier part is damaged, all are stale. Nobody knows which ids it held, so it has no changes.
        """
        layout, files, nodes = reader.layout, self.earlier.files, reader.layout.nodes.read(part)
        path, node_type, own_ids = part_path(layout, part), layout.type_of(part), nodes["id"]
        if path in files and not files[path].is_whole(url := f"{self.earlier_folder}/{path}"):
            checksum = self.stale.write(part, {"node": pa.array(layout.numbers(part))})
            return Outcome(files={self.stale.url(part): checksum}, count=len(own_ids), examples=[url])
        their_ids = read_ids(storage.local_copy(url)).combine_chunks() if path in files else own_ids[:0]
        their_keys = ids.keys_of(their_ids, salt(node_type, self.earlier.id_salt))
        sources = _places_in(their_keys, as_numpy(nodes["key"]))  # both files are in key order
        rows, gone = np.flatnonzero(~self._unchanged(part, sources)), np.ones(len(their_ids), bool)
        gone[sources[sources != ids.MISSING]] = False
        changed = pa.chunked_array([own_ids.take(rows), their_ids.filter(gone)])
        table = {
            "id": as_published(changed, self.earlier.id_types[node_type]),
            "change": _KINDS.take(np.append(sources[rows] != ids.MISSING, np.full(gone.sum(), 2))),
        }
        with storage.writing(url := f"{self.changes}/{path}") as draft:
            pq.write_table(pa.table(table), draft, use_dictionary=["change"])
            written = {url: FileChecksum.of(draft, len(changed), published=True)}
            self.guard()
        written[self.stale.url(part)] = self.stale.write(part, {"node": pa.array(ids.numbers(part, rows))})
        if len(rows) < len(own_ids):
            written[self.sources.url(part)] = self.sources.write(part, {"row": pa.array(sources)})
        return Outcome(files=written, count=len(rows))

    def _unchanged(self, part: int, sources: Array) -> Array:
        known, theirs = sources != ids.MISSING, self.earlier_prints
        if not (known.any() and theirs and Outcome.intact(f"{theirs.folder}/{part}.json", self.root)):
            return np.zeros(len(sources), bool)
        before, now = (as_numpy(table.read(part)["print"]) for table in (theirs, self.prints))
        return known & (before[sources] == now)

    def patch(self, writer: Writer, work: Work, reader: Reader, part: int) -> Outcome:
        """Write the part, from the earlier one and its stale nodes' new rows."""
        layout, nodes = reader.layout, as_numpy(self.stale.read(part)["node"])
        path, node_type, own_ids = part_path(layout, part), layout.type_of(part), layout.nodes.read(part)["id"]
        if len(nodes) == len(own_ids):
            return whole_part(writer, work, reader, part)
        earlier = Part(self.earlier.run, f"{self.earlier_folder}/{path}", self.earlier.files[path])
        old, rows = read_outputs(earlier.verified()), ids.rows_of(nodes)
        if ["id", *old.column_names] != writer.columns(work, node_type):  # an earlier release wrote fewer
            return whole_part(writer, work, reader, part)
        fresh = writer.batches(work, reader, node_type, nodes, own_ids.take(rows)) if len(nodes) else ()
        both = pa.concat_batches([*old.to_batches(), *(b.drop_columns("id").cast(old.schema) for b in fresh)])
        sources = as_numpy(self.sources.read(part)["row"]).copy()
        sources[rows] = len(old) + np.arange(len(rows))
        return Outcome(files=writer.write(path, _taken(own_ids, both, sources), own_ids), count=len(nodes))


def _taken(own_ids: pa.Array, outputs: pa.RecordBatch, rows: Array) -> Iterator[pa.RecordBatch]:
    """NumPy copies a vector as a whole, where Arrow would go value by value."""
    vectors, field = as_numpy(outputs["embedding"]), outputs.schema.field("embedding")
    others, step = outputs.drop_columns("embedding"), max(1, ROW_GROUP_BYTES // 8 // vectors[0].nbytes)
    schema = outputs.schema.insert(0, pa.field("id", own_ids.type, nullable=False))
    for start in range(0, len(rows), step):
        own = rows[start : start + step]
        column = pa.FixedSizeListArray.from_arrays(vectors.take(own, axis=0).ravel(), type=field.type)
        rest = [other.take(own) for other in others.columns]
        yield pa.record_batch([own_ids[start : start + step], column, *rest], schema=schema)
