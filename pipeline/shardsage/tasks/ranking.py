"""Where held-out items rank in a catalogue, and the metrics that follow from those ranks.

An item's rank is the number of unseen items that score above it. That is a sum over any split of the
catalogue, so nobody needs all of it at once.
"""

from dataclasses import dataclass

import numpy as np

from shardsage.sampling.links import Links, link_lists, seen_before
from shardsage.sampling.walks import Connected
from shardsage.store.cache import Artifact, Store
from shardsage.store.csr import CSR
from shardsage.store.native import Array, kernel
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Split

CUTOFFS = (10, 20)
MAIN_RANKING_METRIC = "recall@20"
MAX_QUERIES = 10_000  # in validation
_QUERY_RUN, _ITEM_RUN = 256, 4096  # their scores fit the processor's cache


@dataclass(frozen=True)
class RankingSet:
    queries: Array
    truth: CSR  # the held-out items of each query
    seen: CSR  # left out of its ranking

    def truth_scores(self, queries: Array, truths: Array) -> Array:
        """From the vectors of the queries and of each entry of `truth`."""
        return np.einsum("ij,ij->i", queries[self.truth.targets], truths)

    def count_above(self, queries: Array, scores: Array, items: Array, numbers: Array) -> Array:
        """For each entry of `truth`, how many of these items beat its score. `numbers` rise."""
        import torch  # its matrix product uses the threads that the trainer or task was given

        above = np.zeros(len(scores), np.int64)
        own, seen, truth = (_positions(numbers, n) for n in (self.queries, self.seen.nodes, self.truth.nodes))
        left, right = torch.tensor(queries), torch.tensor(items)
        for first in range(0, len(queries), _QUERY_RUN):
            for start in range(0, len(items), _ITEM_RUN):
                block = (left[first : first + _QUERY_RUN] @ right[start : start + _ITEM_RUN].T).numpy()
                _count(
                    block, first, start, own, self.seen.offsets, seen, self.truth.offsets, truth, scores, above
                )
        return above


def _positions(numbers: Array, wanted: Array) -> Array:
    positions = np.searchsorted(numbers, wanted)
    return np.where(np.append(numbers, -1)[positions] == wanted, positions, -1)


@kernel
def _count(
    block: Array,  # scores of the queries from `first` and the items from `start`
    first: int,
    start: int,
    own: Array,
    seen_offsets: Array,
    seen: Array,
    truth_offsets: Array,
    truth: Array,
    scores: Array,
    above: Array,
) -> None:
    width = block.shape[1]
    for i in range(len(block)):
        row, query = block[i], first + i
        if 0 <= own[query] - start < width:
            row[own[query] - start] = -np.inf
        for entry in range(seen_offsets[query], seen_offsets[query + 1]):
            if 0 <= seen[entry] - start < width:
                row[seen[entry] - start] = -np.inf
        for entry in range(truth_offsets[query], truth_offsets[query + 1]):
            score, count = scores[entry], np.int32(0)
            for j in range(width):
                count = np.int32(count + (row[j] >= score))  # a tie counts against the item
            if 0 <= truth[entry] - start < width:
                count -= row[truth[entry] - start] >= score
            above[entry] += count


def ranking_scores(truth: CSR, above: Array) -> dict[str, float]:
    """Means over the queries that have a held-out item."""
    asked = truth.counts > 0

    def mean_total(values: Array, divisors: Array) -> float:
        return float(np.mean(np.bincount(truth.targets, values, len(truth))[asked] / divisors[asked]))

    best = np.minimum.reduceat(above, truth.offsets[:-1][asked])
    scores = {}
    for k in CUTOFFS:
        ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[np.minimum(truth.counts, k) - 1]
        scores[f"recall@{k}"] = mean_total(above < k, truth.counts)
        scores[f"ndcg@{k}"] = mean_total((above < k) / np.log2(above + 2), ideal)
        scores[f"hit_rate@{k}"] = float(np.mean(best < k))
    return scores | {"mrr": float(np.mean(1 / (best + 1)))}


@dataclass(frozen=True)
class HeldOutLinks:
    """The queries with a held-out item in one split. Items of the splits before it count as seen."""

    queries: Artifact
    truth: Adjacency
    seen: Adjacency

    @staticmethod
    def find(store: Store, links: Links, split: Split) -> "HeldOutLinks | None":
        truth = link_lists(store, links, [split], positive=True)
        queries = Connected.find(store, truth, store.layout.parts_of(links.relation.src_type)).nodes
        return HeldOutLinks(queries, truth, seen_before(store, links, split)) if queries else None

    def draw(self, reader: Reader, limit: int, rng_key: np.uint64, max_items: int) -> RankingSet:
        """A random sample of the queries, with about `max_items` held-out items at most."""
        queries = reader.gather(self.queries.column("node"), self.queries.sample(limit, rng_key))
        queries = queries[: 1 + np.searchsorted(np.cumsum(reader.degrees(self.truth, queries)), max_items)]
        return RankingSet(queries, reader.sample(self.truth, queries), reader.sample(self.seen, queries))
