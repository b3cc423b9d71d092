"""The record of which examples a model learned from, and which it was spared.

Tables change: a split column is drawn anew, a row gets a later timestamp. A row that a model has learned from
then looks held out, and only such a record can tell.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import safetensors.numpy

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import Split
from shardsage.tasks.examples import Examples

MAX_LISTED = 1 << 18  # of each split
_SPLITS = (Split.TRAIN, Split.VAL, Split.TEST)


@dataclass(frozen=True)
class Roster:
    """Examples by key: the sum of their ends' keys and their tag. Of a large split it lists a sample."""

    node_keys: Column
    keys: Array  # uint64 [listed], rising
    splits: Array  # uint8 [listed]
    rates: Array  # float64 [3]: the share of all possible keys for which each split's list is complete

    @staticmethod
    def of(store: Store, examples: Callable[[Split], list[Examples]], inherited: list["Roster"]) -> "Roster":
        """What the weights that it starts from have learned, a model has learned too."""
        tables = [examples(split) for split in _SPLITS]
        rates = np.array([MAX_LISTED / max(MAX_LISTED, sum(map(len, own))) for own in tables])
        parts = sorted({part for own in tables[0] for part in own.table.table.parts})
        found = store.map_parts("splits", partial(_listed, tables, rates, inherited), parts)
        keys, splits = (np.concatenate(pieces) for pieces in zip(*found, strict=True))
        order = np.lexsort((splits, keys))
        keys, lowest = np.unique(keys[order], return_index=True)
        return Roster(store.reader().keys, keys, splits[order][lowest], rates)

    def split_of(self, reader: Reader, ends: Array, tags: Array | int = 0) -> Array:
        """The lowest split that each example may have been in; TEST for a new one. `ends` is [ends, rows]."""
        keys = _keys(reader, self.node_keys, ends) + tags
        splits = np.full(len(keys), Split.TEST, np.uint8)
        for split, rate in reversed(list(zip(_SPLITS, self.rates, strict=True))):
            splits[~_is_sampled(keys, rate)] = split
        positions = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[positions] == keys, self.splits[positions], splits)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"keys": self.keys, "splits": self.splits, "rates": self.rates})

    @staticmethod
    def load(url: str, checksum: str, node_keys: Column) -> "Roster":
        saved = storage.read_bytes(url) if storage.exists(url) else b""
        if storage.hash_of(saved) != checksum:
            raise DamagedError(f"{url} is missing or damaged: it does not match its checksum.")
        return Roster(node_keys, **safetensors.numpy.load(saved))


def is_held_out(
    rosters: list[Roster], reader: Reader, ends: Array, split: Split, tags: Array | int = 0
) -> Array:
    """Whether each example may be scored as one of the split: no roster has it in a lower one."""
    held_out = np.ones(ends.shape[1], bool)
    for roster in rosters:
        held_out &= roster.split_of(reader, ends, tags) >= split
    return held_out


def _keys(reader: Reader, node_keys: Column, ends: Array) -> Array:
    return reader.gather(node_keys, ends.ravel()).reshape(ends.shape).sum(axis=0)


def _is_sampled(keys: Array, rate: float) -> Array:
    return uniform(keys, salt("roster")) < rate


def _listed(
    tables: list[list[Examples]], rates: Array, inherited: list[Roster], reader: Reader, part: int
) -> tuple[Array, Array]:
    keys, splits = [np.empty(0, np.uint64)], [np.empty(0, np.uint8)]
    for split, sets, rate in zip(_SPLITS, tables, rates, strict=True):
        for examples in (own for own in sets if own and part in own.table.table.parts):
            rows = ids.numbers(part, np.arange(len(examples.table.table.read(part))))
            ends = examples.seeds(reader, rows)
            listed = _is_sampled(own := _keys(reader, reader.keys, ends) + examples.tags(reader, rows), rate)
            tags = examples.tags(reader, rows[listed])
            earlier = [roster.split_of(reader, ends[:, listed], tags) for roster in inherited]
            keys.append(own[listed])
            splits.append(np.min([np.full(listed.sum(), split, np.uint8), *earlier], axis=0))
    return np.concatenate(keys), np.concatenate(splits)


def keys_under(store: Store, names: dict[str, str], id_salt: int) -> Column:
    """Every node's key as a model knew it, whose job had these names for the types and this `id_salt`."""
    salts = {name: salt(theirs, id_salt) for name, theirs in names.items()}
    if all(store.snapshot.salt_of(name) == own for name, own in salts.items()):
        return store.reader().keys
    return store.cached("keys", partial(_rehashed, salts)).column("key")


def _rehashed(salts: dict[str, np.uint64], reader: Reader, part: int) -> dict[str, pa.Array]:
    layout = reader.layout
    return {"key": pa.array(ids.keys_of(layout.nodes.read(part)["id"], salts[layout.type_of(part)]))}
