"""Recall of the held-out edges over the whole catalogue, or as much of it as fits a batch."""

from typing import TYPE_CHECKING

import numpy as np

from shardsage.nn.card import ModelConfig
from shardsage.sampling.times import Times
from shardsage.store.cache import Artifact
from shardsage.store.csr import extend_frontier
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.tasks.links.ranking import MAIN_METRIC, HeldOutLinks, query_scores
from shardsage.tasks.scoring import MIN_NODES, Coverage, Scores, Trainers

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

MAX_QUERIES, _FEW_QUERIES = 10_000, 2000
MAX_ITEMS = 200_000


class LinkValidation:
    times: Times | None = None
    selects_by: tuple[str, ...] = (MAIN_METRIC,)
    gates_by: tuple[str, ...] = (MAIN_METRIC, "mrr")  # recall is blind where the catalogue is small

    def __init__(
        self,
        held_out: HeldOutLinks,
        catalogue: Artifact,
        rng_key: np.uint64,
        reader: Reader,
        *,
        brief: bool = False,
    ) -> None:
        """`brief` is for a score that chooses nothing."""
        limit = min(
            MAX_QUERIES if len(catalogue) <= MAX_ITEMS else MIN_NODES, _FEW_QUERIES if brief else MAX_QUERIES
        )
        self._ranking_set = ranking_set = held_out.draw(reader, limit, rng_key, MAX_ITEMS)
        self._of, self._catalogue_size = len(held_out.queries), len(catalogue)
        needed, positions = np.unique(
            np.append(ranking_set.queries, ranking_set.truth.nodes), return_inverse=True
        )
        self._queries, self._truths = np.split(positions, [len(ranking_set.queries)])
        items = reader.gather(
            catalogue.column("node"), catalogue.sample(MAX_ITEMS if len(needed) else 0, rng_key)
        )
        self.nodes, self._items = extend_frontier(needed, items)  # `_items` are positions, in a random order
        self.fewest = len(needed) + MIN_NODES

    def _rivals(self, embedded: int) -> Array:
        """The items before the first that is not embedded: a fair sample of the catalogue."""
        return self._items[np.logical_and.accumulate(self._items < embedded)]

    def coverage(self, embedded: int) -> Coverage:
        return Coverage(len(self._queries), self._of, len(self._rivals(embedded)) == self._catalogue_size)

    def score(
        self, config: ModelConfig, network: "Network", embeddings: "Tensor", trainers: Trainers
    ) -> Scores:
        vectors, ranking_set, rivals = embeddings.numpy(), self._ranking_set, self._rivals(len(embeddings))
        mine, queries = trainers.share(rivals[np.argsort(self.nodes[rivals])]), vectors[self._queries]
        bands = ranking_set.tie_bands(queries, vectors[self._truths])
        counts = ranking_set.count_rivals(queries, bands, vectors[mine], self.nodes[mine])
        ranks = ranking_set.ranks(np.sum(trainers.gather(counts), axis=0), self._catalogue_size / len(rivals))
        each = query_scores(ranking_set.truth, ranks)
        return Scores(len(queries), lambda name, rows: float(each[name][rows].mean()))
