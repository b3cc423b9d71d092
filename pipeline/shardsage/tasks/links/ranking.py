"""Where held-out items rank in a catalogue, and the metrics that follow from those ranks.

A held-out item's rivals are the items that its query has neither seen nor holds out. How many of them score
above it, and how many tie with it, are sums over any split of the catalogue, so nobody needs all of it at once.
"""

from dataclasses import dataclass, replace

import numpy as np

from shardsage.sampling.links import Links, link_lists, seen_before
from shardsage.sampling.walks import Connected
from shardsage.store.cache import Artifact, Store
from shardsage.store.csr import CSR, group_order
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array, kernel
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Split
from shardsage.tasks.roster import Roster, is_held_out

CUTOFFS = (10, 20)
MAIN_METRIC = "recall@20"
_QUERY_RUN, _ITEM_RUN = 256, 4096  # their scores fit the processor's cache
_ROUNDING = 2.0**-24  # a float32 inner product of n terms is off by at most n times this times Σ|terms|


@dataclass(frozen=True)
class RankingSet:
    """Queries, and the held-out items whose ranks are measured."""

    queries: Array
    truth: CSR  # the held-out items of each query
    keys: Array  # uint64 [truth entries]: the edges' keys
    excluded: CSR  # no rivals: the query itself, and its seen and held-out items

    def where(self, keep: Array) -> "RankingSet":
        """With only the entries of `truth` that are marked."""
        return replace(self, truth=self.truth.where(keep), keys=self.keys[keep])

    def tie_bands(self, queries: Array, truths: Array) -> Array:
        """float32 [truth entries, 2]: the lowest and highest score that ties with each entry's own."""
        terms = queries[self.truth.targets] * truths
        scores = terms.sum(axis=1, dtype=np.float64)
        slack = _ROUNDING * (terms.shape[1] + 2) * np.abs(terms, out=terms).sum(axis=1)
        return np.stack([scores - slack, scores + slack], axis=1).astype(np.float32)

    def count_rivals(self, queries: Array, bands: Array, items: Array, numbers: Array) -> Array:
        """int64 [truth entries, 2]: the rivals that score above each band, and within it. `numbers` rise."""
        import torch  # its matrix product uses the threads that the trainer or task was given

        counts = np.zeros((len(bands), 2), np.int64)
        excluded = _positions(numbers, self.excluded.nodes)
        left, right = torch.tensor(queries), torch.tensor(items)
        for first in range(0, len(queries), _QUERY_RUN):
            for start in range(0, len(items), _ITEM_RUN):
                block = (left[first : first + _QUERY_RUN] @ right[start : start + _ITEM_RUN].T).numpy()
                _count(block, first, start, self.excluded.offsets, excluded, self.truth.offsets, bands, counts)
        return counts

    def ranks(self, counts: Array, scale: float = 1) -> Array:
        """From 0, rising within each query. An item takes a random place among the rivals that it ties with.

        Each counted rival stands for `scale` of them, if they were a sample of the catalogue.
        """
        above, tied, owners = counts[:, 0], counts[:, 1], self.truth.targets
        places = ((above + uniform(self.keys, salt("ties")) * (tied + 1)) * scale).astype(np.int64)
        return places[np.lexsort((places, owners))] + np.arange(len(places)) - self.truth.offsets[owners]


def _positions(numbers: Array, wanted: Array) -> Array:
    positions = np.searchsorted(numbers, wanted)
    return np.where(np.append(numbers, -1)[positions] == wanted, positions, -1)


@kernel
def _count(
    block: Array,  # scores of the queries from `first` and the items from `start`
    first: int,
    start: int,
    excluded_offsets: Array,
    excluded: Array,
    truth_offsets: Array,
    bands: Array,
    counts: Array,
) -> None:
    width = block.shape[1]
    for i in range(len(block)):
        row, query = block[i], first + i
        for entry in range(excluded_offsets[query], excluded_offsets[query + 1]):
            if 0 <= excluded[entry] - start < width:
                row[excluded[entry] - start] = -np.inf
        for entry in range(truth_offsets[query], truth_offsets[query + 1]):
            low, high, below, above = bands[entry, 0], bands[entry, 1], np.int32(0), np.int32(0)
            for j in range(width):
                below = np.int32(below + (row[j] < low))
                above = np.int32(above + (row[j] > high))
            counts[entry, 0] += above
            counts[entry, 1] += width - above - below


def query_scores(truth: CSR, ranks: Array) -> dict[str, Array]:
    """Each metric for each query that has a held-out item."""
    asked = truth.counts > 0
    counts, best = truth.counts[asked], ranks[truth.offsets[:-1][asked]]

    def totals(values: Array) -> Array:
        return np.bincount(truth.targets, values, len(truth))[asked]

    scores = {}
    for k in CUTOFFS:
        ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[np.minimum(counts, k) - 1]
        scores[f"recall@{k}"] = totals(ranks < k) / counts
        scores[f"ndcg@{k}"] = totals((ranks < k) / np.log2(ranks + 2)) / ideal
        scores[f"hit_rate@{k}"] = best < k
    return scores | {"mrr": 1 / (best + 1)}


@dataclass(frozen=True)
class HeldOutLinks:
    """The queries with a held-out item in one split. Items of the splits before it count as seen."""

    queries: Artifact
    truth: Adjacency
    seen: Adjacency
    split: Split
    rosters: list[Roster]

    @staticmethod
    def find(store: Store, links: Links, split: Split, rosters: list[Roster]) -> "HeldOutLinks | None":
        truth = link_lists(store, links, [split], positive=True)
        if not (queries := Connected.find(store, truth, store.layout.parts_of(links.relation.src_type)).nodes):
            return None
        return HeldOutLinks(queries, truth, seen_before(store, links, split), split, rosters)

    def draw(self, reader: Reader, limit: int, rng_key: np.uint64, max_items: int) -> RankingSet:
        """A random sample of the queries, with about `max_items` held-out items at most.

        An edge that a roster has in an earlier split counts as seen, and a query with no other is left out.
        """
        queries = reader.gather(self.queries.column("node"), self.queries.sample(limit, rng_key))
        queries = queries[: 1 + np.searchsorted(np.cumsum(reader.degrees(self.truth, queries)), max_items)]
        marked = reader.sample(self.truth, queries)
        keep = is_held_out(self.rosters, reader, np.stack([queries[marked.targets], marked.nodes]), self.split)
        asked = marked.where(keep).counts > 0
        queries, keep = queries[asked], keep[asked[marked.targets]]
        marked, seen = reader.sample(self.truth, queries), reader.sample(self.seen, queries)
        order, offsets = group_order(
            np.concatenate([np.arange(len(queries)), seen.targets, marked.targets]), len(queries)
        )
        excluded = CSR(offsets, np.concatenate([queries, seen.nodes, marked.nodes])[order])
        keys = reader.gather(reader.keys, queries)[marked.targets] + reader.gather(reader.keys, marked.nodes)
        return RankingSet(queries, marked, keys, excluded).where(keep)
