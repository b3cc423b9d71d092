"""How the spectral start scores an item for a query, and the choice of that by validation.

score = (query · item + popularity) · edges^exponent + content · (query · what the item's features predict)
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from shardsage.sampling.walks import Connected
from shardsage.store.native import Array, kernel
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.tasks.links.ranking import CUTOFFS, HeldOutLinks, RankingSet

SHARPNESSES = (0.0, 1.0, 2.0, 3.5, 6.0)  # tried in this order, while the score improves
CONTENTS = (1.0, 0.5, 0.25, 2.0, 4.0)
_EXPONENTS, _POPULARITIES = (0.3, 0.2, 0.4, 0.1, 0.03), (0.03, 0.01, 0.1, 0.25)  # of equals, the first wins
_QUERIES, _TRUTHS, _DRAWS = 2000, 10_000, 8192
_WHOLE = 16  # what an item counts as that is sure to be drawn


@dataclass(frozen=True)
class ScoringRule:
    """The defaults are for a log too small to hold anything out."""

    sharpness: float = SHARPNESSES[0]  # the power of its eigenvalue by which an eigenvector counts among users
    exponent: float = _EXPONENTS[0]
    popularity: float = _POPULARITIES[0]
    content: float = CONTENTS[0]


@dataclass(frozen=True)
class RuleTrial:
    """Held-out items, ranked among a sample of the catalogue that holds the popular items for certain."""

    ranking_set: RankingSet
    items: Array  # the rivals in rising order, and then the held-out items
    edges: Array  # of each of those
    stands_for: Array  # int32 [rivals]: how many of the catalogue, times _WHOLE

    @staticmethod
    def draw(
        reader: Reader, held_out: HeldOutLinks, catalogue: Connected, by_item: Adjacency, rng_key: np.uint64
    ) -> "RuleTrial":
        ranking_set = held_out.draw(reader, _QUERIES, rng_key, _TRUTHS)
        rivals = np.unique(catalogue.draw(reader, _DRAWS, rng_key))
        edges = reader.degrees(by_item, items := np.append(rivals, ranking_set.truth.nodes))
        chances = 1 - (1 - catalogue.chances(edges[: len(rivals)])) ** _DRAWS
        stands_for = np.minimum(_WHOLE / chances, 2**31 // _DRAWS - 1)
        return RuleTrial(ranking_set, items, edges, np.round(stands_for).astype(np.int32))

    def products(self, queries: Array, items: Array) -> tuple[Array, Array]:
        """Of vectors for the queries and for `items`: [queries, rivals], and one for each held-out item."""
        rivals, truths = np.split(items, [len(self.stands_for)])
        return queries @ rivals.T, np.einsum("ij,ij->i", queries[self.ranking_set.truth.targets], truths)

    def best(
        self, rule: ScoringRule, matches: tuple[Array, Array], predicted: tuple[Array, Array] | None = None
    ) -> tuple[float, ScoringRule]:
        """The rule with its best exponent and popularity, and about the sum of the queries' recalls."""
        truth, excluded, count = self.ranking_set.truth, self.ranking_set.excluded, len(self.stands_for)
        grid = list(product(_EXPONENTS, _POPULARITIES))
        exponents, popularities = np.array(grid, np.float32).T[:, :, None]
        rivals, truths = np.split(lengths(self.edges, exponents), [count], axis=1)
        extras = [rule.content * own for own in predicted or np.zeros((2, 1, count), np.float32)]
        bars = (matches[1] + popularities) * truths + (extras[1] if predicted else 0)
        excluded = excluded.where(np.isin(excluded.nodes, self.items[:count]))
        barred = excluded.offsets, np.searchsorted(self.items[:count], excluded.nodes)
        terms = matches[0], popularities[:, 0].copy(), rivals.copy(), extras[0]
        ranks = _ranks(*terms, self.stands_for, *barred, truth.offsets, bars) / _WHOLE
        # A soft cut-off tells settings apart on fewer queries than a hard one.
        recalls = 1 / (1 + (ranks / CUTOFFS[-1]) ** 2) @ (1 / truth.counts[truth.targets])
        exponent, popularity = grid[recalls.argmax()]
        return float(recalls.max()), replace(rule, exponent=exponent, popularity=popularity)


def lengths(edges: Array, exponent: Array | float) -> Array:
    """float32: those of the items' vectors."""
    return edges.astype(np.float32).clip(1) ** exponent


@kernel
def _ranks(
    matches: Array,  # [queries, rivals]
    popularities: Array,  # [settings]
    scales: Array,  # [settings, rivals]
    extras: Array,  # [queries or 1, rivals]
    stands_for: Array,
    excluded_offsets: Array,
    excluded: Array,
    truth_offsets: Array,
    bars: Array,  # [settings, held-out items]: their own scores
) -> Array:
    ranks, scores = np.empty(bars.shape, np.int32), np.empty(len(stands_for), np.float32)
    for query in range(len(matches)):
        own, extra = matches[query], extras[query % len(extras)]
        for setting in range(len(bars)):
            popularity, scale = popularities[setting], scales[setting]
            for j in range(len(scores)):
                scores[j] = (own[j] + popularity) * scale[j] + extra[j]
            for entry in range(excluded_offsets[query], excluded_offsets[query + 1]):
                scores[excluded[entry]] = -np.inf
            for entry in range(truth_offsets[query], truth_offsets[query + 1]):
                bar, above = bars[setting, entry], np.int32(0)
                for j in range(len(scores)):
                    above = np.int32(above + stands_for[j] * np.int32(scores[j] >= bar))
                ranks[setting, entry] = above
    return ranks
