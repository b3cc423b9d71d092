"""Edges on their way through the exchange, and from there into one part's lists."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsage.storage.records import FileChecksum
from shardsage.store import exchange, ids
from shardsage.store.csr import offsets_of
from shardsage.store.files import as_numpy, ragged
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.pairs import Packing, in_order


@dataclass(frozen=True)
class EdgeShuffle:
    packing: Packing
    parts: Sequence[int]  # that get lists, rising
    columns: pa.Schema  # of an entry, beside its pair
    events: bool
    recurring: bool = False  # as in Relation

    def scatter(self, url: str, targets: Array, neighbors: Array, columns: dict[str, pa.Array]) -> FileChecksum:
        rows = pa.record_batch({"pair": self.packing.pack(targets, neighbors), **columns})
        groups = ids.parts_of(targets)
        if self.parts[-1] >= len(self.parts):
            groups = np.searchsorted(self.parts, np.arange(self.parts[-1] + 1))[groups]
        return exchange.scatter(url, rows, groups, len(self.parts))

    def collect(
        self, inbox: exchange.Inbox, part: int, rows: int, held: pa.RecordBatch | None = None
    ) -> dict[str, pa.Array]:
        """The columns of a part's edge file. `held` adds the entries of an earlier file, in its order."""
        schema = self.columns.insert(0, pa.field("pair", pa.int64()))
        batches = inbox.batches(self.parts.index(part))
        if self.events:
            table = pa.Table.from_batches([*batches, *([held] if held else [])], schema)
            return self._event_lists({name: table[name].combine_chunks() for name in schema.names}, rows)
        joined = in_order(
            {
                field.name: np.concatenate(
                    [as_numpy(pa.array([], field.type)), *(as_numpy(batch[field.name]) for batch in batches)]
                )
                for field in schema
            }
        )
        if held:
            places = np.searchsorted(as_numpy(held["pair"]), joined["pair"])
            joined = {name: np.insert(as_numpy(held[name]), places, new) for name, new in joined.items()}
        offsets, neighbors, columns = self.packing.to_lists(joined, rows, recurring=self.recurring)
        return {name: ragged(offsets, values) for name, values in {"neighbors": neighbors, **columns}.items()}

    def _event_lists(self, columns: dict[str, pa.Array], rows: int) -> dict[str, pa.Array]:
        targets, neighbors = self.packing.unpack(as_numpy(columns.pop("pair")))
        order, offsets = _time_order(targets, neighbors, columns), offsets_of(np.bincount(targets, None, rows))
        columns = {"neighbors": pa.array(neighbors), **columns}
        return {name: ragged(offsets, column.take(order)) for name, column in columns.items()}


def _time_order(targets: Array, neighbors: Array, columns: dict[str, pa.Array]) -> Array:
    """By target, time (none comes first), neighbour and contents, so that the files' order leaves no trace."""
    ranks = targets << 32
    if "time" in columns:
        ranks |= np.unique(np.nan_to_num(as_numpy(columns["time"]), nan=-np.inf), return_inverse=True)[1]
    order = np.argsort(ranks)
    equal = np.diff(ranks[order]) == 0
    places = np.flatnonzero(np.append(equal, False) | np.append(False, equal)) if len(order) else order
    tied, contents = order[places], np.zeros(len(places), np.uint64)
    for column in columns.values():
        contents = hashed(contents + _row_hashes(column.take(tied)), salt("contents"))
    order[places] = tied[np.lexsort((contents, neighbors[tied], ranks[tied]))]
    return order


def _row_hashes(column: pa.Array) -> Array:
    if pa.types.is_large_list(column.type):
        sums = np.append(np.uint64(0), np.cumsum(_row_hashes(column.values)))
        return np.diff(sums[column.offsets.to_numpy()])
    if not pa.types.is_large_string(column.type):
        values = np.ascontiguousarray(as_numpy(column))
        kind = pa.binary(values.itemsize * int(np.prod(values.shape[1:])))
        column = pa.Array.from_buffers(kind, len(column), [None, pa.py_buffer(values)]).cast(pa.large_binary())
    return ids.keys_of(column.fill_null(""), salt("contents"))
