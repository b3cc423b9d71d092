"""Which ids get a learned vector: those with the most training edges, up to a limit."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.features.spectral import spectral_vectors
from shardsage.store import ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.files import as_numpy
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column

ID_TABLE_VALUES = 1 << 26
_CUT_SAMPLE = 1_000_000


@dataclass(frozen=True)
class LearnedIds:
    chosen: Artifact
    rows: int
    start: Column | None = None  # a first vector for each row of `chosen`

    def with_spectral_start(self, store: Store, edges: Adjacency, dim: int, seed: int) -> "LearnedIds":
        return replace(self, start=spectral_vectors(store, edges, self.chosen.column("node"), dim, seed))

    def read(self, reader: Reader) -> tuple[Array, Array | None]:
        """The keys in rising order, and their first vectors if there are any."""
        rows = self.chosen.sample(len(self.chosen), salt("ids"))
        keys, merits = (reader.gather(self.chosen.column(name), rows) for name in ("key", "merit"))
        kept = np.argsort(-merits)[: self.rows]
        kept = kept[np.argsort(keys[kept])]
        return keys[kept], reader.gather(self.start, rows[kept]) if self.start else None


def choose_ids(store: Store, edges: list[Adjacency], types: list[str], limit: int) -> LearnedIds:
    """The cut-off comes from a sample, so nobody holds much more than `limit` ids."""

    def at_least(merit: float) -> Artifact:
        return store.cached("ids", partial(_with_merit, edges, types, merit))

    chosen = at_least(1)
    if len(chosen) > limit:
        merits = store.reader().gather(chosen.column("merit"), chosen.sample(_CUT_SAMPLE, salt("ids")))
        chosen = at_least(float(np.quantile(merits, max(0, 1 - 1.1 * limit / len(chosen)), method="lower")))
    return LearnedIds(chosen, min(limit, len(chosen)))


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
