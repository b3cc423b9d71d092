"""The baseline that scores an item by the items that a query has had: history · weights.

The weights are those of EASE (Steck, 2019) among the commonest items, or of each item's nearest neighbours by
the queries that they share, which reaches the long tail. Recent popularity is mixed in.
"""

from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg, sparse

from shardsage.store.csr import CSR, offsets_of
from shardsage.store.native import Array
from shardsage.tasks.links.interactions import HALF_LIVES, Log, ages_of
from shardsage.tasks.links.lists import Lists, among
from shardsage.tasks.links.ranking import CUTOFFS
from shardsage.tasks.scoring import is_clear

LISTED = 100  # for each query
_EASE_ITEMS, _TRIAL_ITEMS = 4_096, 1_024  # the smaller model, 64 times as quick, chooses its penalty and decay
_PROMISING = 0.6  # of the neighbours' recall, below which the smaller model's shows that the tail decides
_COMMON = 5  # pairs, with fewer of which an item is not worth its share of a large inverse
_EASE_WEIGHTS, _NEIGHBORS, _POPULAR = 512, 100, 512  # the entries in a row of weights


@dataclass(frozen=True)
class Settings:
    popularity: int = 0  # the column of `interactions.popularity` that says what is popular now
    ease_items: int = 0  # none for nearest neighbours
    penalty: float = 0.25  # as a share of the commonest item's count
    half_life: float = np.inf
    others: float = 1  # the weight in a history of a pair that is not of the predicted kind
    again: float = 0  # what such a pair adds to the score of its own item, as a view does to a purchase
    trend: float = 1e-6  # what the most popular item gains. This little only fills short lists
    power: float = 0.3  # of popularity, as a factor. Cosines alone favour rare items

    def of_popularity(self) -> dict[str, Any]:
        others, index = divmod(self.popularity, len(HALF_LIVES))
        return {"half_life": HALF_LIVES[index] if index else None, "all_relations": bool(others)}

    def of_weights(self) -> dict[str, Any]:
        own = {name: value for name, value in asdict(self).items() if name not in ("popularity", "ease_items")}
        ease = {"model": "ease"} if self.ease_items else {"model": "neighbors", "penalty": None}
        return own | ease | {"half_life": self.half_life if self.half_life < np.inf else None}


@dataclass(frozen=True)
class Problem:
    log: Log
    items: Array  # the log's, rising
    popularity: Array  # float32 [items, columns]
    queries: Array
    seen: CSR  # what each query must not get
    are_items: bool  # whether the queries are, so that each belongs to its own history


class _Model:
    def __init__(self, problem: Problem) -> None:
        self._problem, log, self._count = problem, problem.log, len(problem.items)
        owners, items, liked, ages = log.owners, log.items, log.liked, ages_of(log.times, log.ticks)
        self.is_dated = bool(len(ages) and np.ptp(ages))
        self._ages = ages * self.is_dated
        if problem.are_items:
            selves = problem.items
            owners, items = np.append(owners, selves), np.append(items, selves)
            liked, self._ages = np.pad(liked, (0, len(selves))), np.pad(self._ages, (0, len(selves)))
        self.has_others = not liked.all()
        rows = np.unique(np.append(owners, problem.queries))
        self._liked, self._asked = liked, np.searchsorted(rows, problem.queries)
        pairs = np.searchsorted(rows, owners), np.searchsorted(problem.items, items)
        self._entries = sparse.csr_array((np.arange(len(owners)), pairs), (len(rows), self._count))
        self._histories = self._entries[self._asked]
        self._degrees = np.bincount(pairs[1], minlength=self._count)
        self._barred = among(problem.seen, problem.items)
        self.weights = cache(self._weights)

    def _decayed(self, entries: sparse.csr_array, half_life: float) -> sparse.csr_array:
        values = np.exp2(-self._ages[entries.data] / half_life).astype(np.float32)
        return sparse.csr_array((values, entries.indices, entries.indptr), entries.shape)

    def _weights(self, ease_items: int, penalty: float, half_life: float) -> CSR:
        pairs = self._decayed(self._entries, half_life)
        return self._ease(pairs, ease_items, penalty) if ease_items else self._neighbors(pairs)

    def _ease(self, pairs: sparse.csr_array, most: int, penalty: float) -> CSR:
        """−P / diag(P) off the diagonal, where P = (XᵀX + λI)⁻¹. Each row keeps its largest entries."""
        size = min(most, max(_TRIAL_ITEMS, int((self._degrees >= _COMMON).sum())))
        common = np.sort(np.argsort(-self._degrees, kind="stable")[:size])
        gram = ((pairs := pairs[:, common]).T @ pairs).toarray()
        np.fill_diagonal(gram, gram.diagonal() + penalty * gram.diagonal().max())
        weights = linalg.inv(gram, overwrite_a=True, check_finite=False, assume_a="pos")
        weights /= -weights.diagonal().copy()
        np.fill_diagonal(weights, 0)
        sizes = np.abs(weights)
        least = np.partition(sizes, place := max(0, len(common) - _EASE_WEIGHTS), axis=1)[:, place, None]
        rows, columns = np.nonzero((sizes >= least) & (sizes > 0))
        offsets = offsets_of(np.bincount(common[rows], minlength=self._count))
        return CSR(offsets, common[columns], weights[rows, columns])

    def _neighbors(self, pairs: sparse.csr_array) -> CSR:
        """Cosines, in which a query counts the less the more items it has."""
        shares = sparse.diags_array(1 / np.maximum(np.diff(pairs.indptr), 1), dtype=np.float32) @ pairs
        scales = (np.maximum(shares.multiply(pairs).sum(axis=0), 1e-12) ** -0.5).astype(np.float32)
        left = (sparse.diags_array(scales) @ shares.T).tocsr()
        itself = CSR(np.arange(self._count + 1), np.arange(self._count))
        return Lists.of_product(_csr(left), _csr(pairs), scales, itself, _NEIGHBORS).as_csr()

    def lists(self, settings: Settings, length: int, *, only_popular: bool = False) -> Lists:
        """The columns of a history: its items, those again that `again` counts, and a 1 for the trend."""
        count, popularity = self._count, self._problem.popularity[:, settings.popularity]
        popularity = popularity / max(popularity.max(), np.float32(1e-30))
        popular = np.argsort(-popularity, kind="stable")[:_POPULAR]
        history, other = self._decayed(self._histories, settings.half_life), ~self._liked[self._histories.data]
        again = history.copy()
        history.data *= np.where(other, settings.others, 1) * (not only_popular)
        again.data *= other * settings.again
        left = sparse.hstack([history, again, np.full((len(self._asked), 1), settings.trend)], "csr")
        left.eliminate_zeros()
        weights = (
            CSR(np.zeros(count + 1, np.int64), popular[:0])
            if only_popular
            else self.weights(settings.ease_items, settings.penalty, settings.half_life)
        )
        right = CSR(
            offsets_of(np.concatenate([weights.counts, np.ones(count, np.int64), [len(popular)]])),
            np.concatenate([weights.nodes, np.arange(count), popular]),
            np.concatenate([weights.kernel_weights, np.ones(count, np.float32), popularity[popular]]),
        )
        scales = (popularity + np.float32(1e-3)) ** np.float32(settings.power)
        return Lists.of_product(_csr(left), right, scales, self._barred, length).named(self._problem.items)


def _csr(matrix: sparse.csr_array) -> CSR:
    return CSR(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data.astype(np.float32))


def recommend(settings: Settings, problem: Problem) -> Lists:
    if not len(problem.items):
        return Lists.empty(len(problem.queries), LISTED)
    return _Model(problem).lists(settings, LISTED)


def choose(truth: CSR, problem: Problem) -> Settings:
    """The settings with the best recall of `truth`, found one at a time."""
    if not len(problem.items):
        return Settings()
    model, owners = _Model(problem), truth.targets

    @cache
    def recalls(settings: Settings, *, only_popular: bool = False) -> Array:
        listed = model.lists(settings, max(CUTOFFS), only_popular=only_popular).items
        return np.bincount(owners, (listed[owners] == truth.nodes[:, None]).any(axis=1)) / truth.counts

    def best_of(*candidates: Settings, **options: bool) -> Settings:
        return max(candidates, key=lambda own: recalls(own, **options).mean())

    def climbed(best: Settings, name: str, values: tuple[Any, ...]) -> Settings:
        """Along the values for as long as that gains, since each takes a fit."""
        for value in values:
            if best_of(best, other := replace(best, **{name: value})) == best:
                break
            best = other
        return best

    def mixed(best: Settings, **tried: tuple[Any, ...]) -> Settings:
        """So many trials would fit the noise, so each has to gain more than that."""
        for name, values in tried.items():
            for value in values:
                other = replace(best, **{name: value})
                best = other if is_clear(recalls(other) - recalls(best)) else best
        return best

    places = np.arange(2 * len(HALF_LIVES)).reshape(2, -1)[
        : 1 + model.has_others, : None if model.is_dated else 1
    ]
    start = best_of(*(Settings(place) for place in places.ravel().tolist()), only_popular=True)
    trial = climbed(
        replace(start, ease_items=_TRIAL_ITEMS, power=0), "half_life", (0.5, 0.25, 0.1, 0.03) * model.is_dated
    )
    trial = best_of(climbed(trial, "penalty", (0.8, 2.5)), climbed(trial, "penalty", (0.08, 0.025)))
    best = replace(start, half_life=trial.half_life)
    if recalls(trial).mean() >= _PROMISING * recalls(best).mean():
        best = best_of(replace(trial, ease_items=_EASE_ITEMS), best)
    if model.has_others:
        best = mixed(best, others=(0.3, 0, 3, 30), again=(0.03, 0.3, 3, 30))
    trends, powers = (0.01, 0.03, 0.1, 0.3, 1, 3, 10), (0, 0.3, 0.6, 1, -0.2)
    return best_of(mixed(best, trend=trends, power=powers), mixed(best, power=powers, trend=trends))
