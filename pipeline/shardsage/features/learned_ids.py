"""Which ids get a learned vector: all with a training edge, or as many as the job allows."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.store import ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.files import as_numpy
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column

_DEFAULT_VALUES = 1 << 29  # in all id vectors together, beyond which the default width shrinks
_WIDTH_STEP = 32
_CUT_SAMPLE = 1_000_000


@dataclass(frozen=True)
class LearnedIds:
    chosen: Artifact
    start: Column | None = None  # a first vector for each row of `chosen`
    encoder: Array | None = None  # float32 [dim, input width] to go with those; None is zero

    def share(self, reader: Reader, owner: int = 0, owners: int = 1) -> tuple[Array, Array]:
        """The rising keys in one of `owners` equal shares of the key range, and their rows in `chosen`."""
        shards, keys, rows = reader.layout.shards, [], []
        for part in reader.layout.parts:
            if owner * shards // owners <= part % shards < -(-(owner + 1) * shards // owners):
                numbers = ids.numbers(part, np.arange(self.chosen.rows[part]))
                held = reader.gather(self.chosen.column("key"), numbers)
                is_own = ids.shards_of(held, owners) == owner
                keys.append(held[is_own])
                rows.append(numbers[is_own])
        order = np.argsort(joined := np.concatenate(keys), kind="stable")  # which merges the sorted runs
        return joined[order], np.concatenate(rows)[order]


def widest_default(count: int) -> int:
    """A large catalogue gets narrower vectors, not fewer."""
    return max(1, _DEFAULT_VALUES // max(1, count) // _WIDTH_STEP) * _WIDTH_STEP


def choose_ids(store: Store, edges: list[Adjacency], types: list[str], limit: int | None) -> LearnedIds:
    """Under a limit, those with most edges. The cut-off is a sample's, so a few places may stay free."""

    def at_least(merit: float) -> Artifact:
        return store.cached("ids", partial(_with_merit, edges, types, merit))

    chosen = at_least(1)
    while limit and len(chosen) > limit:
        merits = store.reader().gather(chosen.column("merit"), chosen.sample(_CUT_SAMPLE, salt("ids")))
        # A small limit is reached in rounds, each of which keeps enough of its sample to judge by.
        kept = max(limit * len(merits) // len(chosen), len(merits) // 10 * (len(merits) < len(chosen)))
        chosen = at_least(float(np.sort(merits)[-kept]))
    return LearnedIds(chosen)


def _with_merit(
    edges: list[Adjacency], types: list[str], least: float, reader: Reader, part: int
) -> dict[str, pa.Array]:
    keys = as_numpy(reader.layout.nodes.read(part)["key"])
    keys = keys if reader.layout.type_of(part) in types else keys[:0]
    nodes = ids.numbers(part, np.arange(len(keys)))
    merits = sum(
        (reader.degrees(adjacency, nodes) for adjacency in edges), uniform(keys, salt("ids"))
    )  # ties are broken at random
    columns = {"node": nodes, "key": keys, "merit": merits}
    return {name: pa.array(values[merits >= least]) for name, values in columns.items()}
