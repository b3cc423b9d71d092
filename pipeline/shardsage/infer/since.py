"""A run that takes over from an earlier one every row whose fingerprint is unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import progress, storage
from shardsage.infer import fingerprints
from shardsage.infer.passes import TRIAL_NODES, Inference, Work
from shardsage.infer.writing import ROW_GROUP_BYTES, Writer, whole_part, write_parts
from shardsage.publish.manifest import Changes, RunManifest, part_path
from shardsage.publish.reading import read_ids, read_rows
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


@dataclass(frozen=True)
class _Earlier:
    folder: str
    prints: Table | None  # None if its vectors are of another model or other settings
    id_salt: int
    id_types: dict[str, str]

    def places(self, reader: Reader, part: int, earlier_ids: pa.Array) -> Array:
        """Where each of the part's nodes stood, or MISSING. Both files are in key order."""
        keys = as_numpy(reader.layout.nodes.read(part)["key"])
        earlier = ids.keys_of(earlier_ids, salt(reader.layout.type_of(part), self.id_salt))
        return _places_in(earlier, keys)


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
    def __init__(self, store: Store, earlier: RunManifest, settings: str, prints: Table, run_id: str) -> None:
        self._store, self._run, self._run_id = store, earlier, run_id
        their_prints = fingerprints.table_of(store.workdir, earlier.inputs, store.layout.parts)
        comparable = earlier.settings == settings
        if not comparable:
            progress.say(
                f"The run {earlier.run} has another model or other settings, so every node is embedded"
            )
        folder = store.workdir.runs.entry(earlier.run)
        self._earlier = _Earlier(
            folder, their_prints if comparable else None, earlier.id_salt, earlier.id_types
        )
        self._stale = store.table("stale", (earlier.run, earlier.inputs, prints.folder, run_id))
        task = partial(
            _compare,
            self._earlier,
            earlier.files,
            prints,
            self._stale,
            store.workdir.changes(run_id),
            store.workdir.url,
        )
        self._compared = store.resume("comparing", self._stale.folder, task, store.layout.parts)

    @staticmethod
    def fits(store: Store, earlier: RunManifest) -> bool:
        """Whether a node is in the same part of both."""
        manifest = store.snapshot.manifest
        cut = (manifest.shards, manifest.id_salt, store.snapshot.id_types)
        return cut == (earlier.shards, earlier.id_salt, earlier.id_types)

    def changes(self) -> Changes | None:
        """None, and no files, if a table would lack some of the deleted ids."""
        folder = f"{self._store.workdir.changes(self._run_id)}/"
        if damaged := [path for outcome in self._compared for path in outcome.examples]:
            progress.say(f"{damaged[0]} of the run {self._run.run} is damaged, so there is no table of changes")
            storage.remove(folder)
            return None
        written = (file for outcome in self._compared for file in outcome.files.items())
        files = {url.removeprefix(folder): receipt for url, receipt in written if url.startswith(folder)}
        return Changes(since=self._run.run, rows=sum(receipt.rows for receipt in files.values()), files=files)

    def write(self, inference: Inference, writer: Writer, receipts: str) -> list[Outcome]:
        stale = Artifact(self._stale, tuple(outcome.count for outcome in self._compared))
        if len(stale) > MOST * self._store.snapshot.node_count:
            return write_parts(inference, partial(whole_part, writer), receipts)
        trial = self._store.reader().gather(stale.column("node"), stale.sample(TRIAL_NODES, salt("trial")))
        task = partial(_patched_part, self._earlier, self._stale, writer)
        return write_parts(inference, task, receipts, in_batches=inference.batches_pay(trial, len(stale)))


def _compare(
    earlier: _Earlier,
    files: dict[str, FileChecksum],
    prints: Table,
    stale: Table,
    changes: str,
    root: str,
    reader: Reader,
    part: int,
) -> Outcome:
    """Write the part's stale nodes, which it counts, and its changes.

    If the earlier part is damaged, all are stale. Nobody knows then which ids it held, so it has no changes.
    """
    path, own_ids = part_path(reader.layout, part), reader.layout.nodes.read(part)["id"]
    if path in files and not files[path].is_whole(f"{earlier.folder}/{path}"):
        receipt = stale.write(part, {"node": pa.array(reader.layout.numbers(part))})
        return Outcome(files={stale.url(part): receipt}, count=len(own_ids), examples=[path])
    their_ids = read_ids(f"{earlier.folder}/{path}").combine_chunks() if path in files else own_ids[:0]
    places = earlier.places(reader, part, their_ids)
    same = np.zeros(len(places), bool)
    if earlier.prints and path in files and Outcome.intact(f"{earlier.prints.folder}/{part}.json", root):
        same = as_numpy(earlier.prints.read(part)["print"])[places] == as_numpy(prints.read(part)["print"])
        same &= places != ids.MISSING
    id_type = earlier.id_types[reader.layout.type_of(part)]
    rows, gone = np.flatnonzero(~same), np.ones(len(their_ids), bool)
    gone[places[places != ids.MISSING]] = False
    table = {
        "id": as_published(pa.chunked_array([own_ids.take(rows), their_ids.filter(gone)]), id_type),
        "change": _KINDS.take(np.append(places[rows] != ids.MISSING, np.full(gone.sum(), 2))),
    }
    with storage.writing(url := f"{changes}/{path}") as draft:
        pq.write_table(pa.table(table), draft, use_dictionary=["change"])
        written = {url: FileChecksum.of(draft, len(table["id"]), published=True)}
    written[stale.url(part)] = stale.write(part, {"node": pa.array(ids.numbers(part, rows))})
    return Outcome(files=written, count=len(rows))


def _patched_part(
    earlier: _Earlier, stale: Table, writer: Writer, work: Work, reader: Reader, part: int
) -> Outcome:
    layout, nodes = reader.layout, as_numpy(stale.read(part)["node"])
    path, own_ids, rows = part_path(layout, part), layout.nodes.read(part)["id"], nodes & ids.ROW_MASK
    if len(nodes) == len(own_ids):
        return whole_part(writer, work, reader, part)
    old = read_rows(f"{earlier.folder}/{path}")
    if old.column_names != writer.columns(work, layout.type_of(part)):  # an earlier release wrote fewer
        return whole_part(writer, work, reader, part)
    fresh = (
        list(writer.batches(work, reader, layout.type_of(part), nodes, own_ids.take(rows)))
        if len(nodes)
        else []
    )
    places = earlier.places(reader, part, old["id"].combine_chunks())
    places[rows] = len(old) + np.arange(len(rows))
    both = pa.concat_batches([*old.to_batches(), *(batch.cast(old.schema) for batch in fresh)])
    return Outcome(files=writer.write(path, _taken(both, places), own_ids), count=len(nodes))


def _taken(rows: pa.RecordBatch, places: Array) -> Iterator[pa.RecordBatch]:
    """NumPy copies a vector as a whole, where Arrow would go value by value."""
    vectors, kind = as_numpy(rows["embedding"]), rows.schema.field("embedding")
    others, run = rows.drop_columns("embedding"), max(1, ROW_GROUP_BYTES // 8 // vectors[0].nbytes)
    for start in range(0, len(places), run):
        column = pa.FixedSizeListArray.from_arrays(
            vectors.take(own := places[start : start + run], axis=0).ravel(), type=kind.type
        )
        yield others.take(own).add_column(1, kind, column)
