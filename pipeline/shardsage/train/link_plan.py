"""The tables that link training reads."""

from dataclasses import dataclass, replace

from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.sampling.links import Fold, Links, find_links, link_lists, training_pairs
from shardsage.sampling.neighborhoods import hard_negatives
from shardsage.sampling.splits import every_node
from shardsage.sampling.walks import Connected
from shardsage.store.cache import Artifact, Store
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Split
from shardsage.tasks.ranking import HeldOutLinks

# Walks that were computed beforehand have crossed the edge being predicted, and no filter undoes that.
# So PinSage's steps take turns among folds of the edges, each with neighbourhoods computed without it.
PINSAGE_FOLDS = 4


@dataclass(frozen=True)
class LinkPlan:
    links: Links
    folds: list[Fold | None]
    pairs: list[Artifact]  # for each fold
    by_query: Adjacency  # the positive training edges
    by_item: Adjacency
    items: Artifact  # the catalogue
    trained_items: Artifact  # those with a positive training edge
    held_out: HeldOutLinks | None
    hard: Adjacency | None = None

    @property
    def count(self) -> int:
        return sum(map(len, self.pairs))

    def with_hard_negatives(self, store: Store, edges: Adjacency, seed: int) -> "LinkPlan":
        relation, seen = self.links.relation, link_lists(store, self.links, [Split.TRAIN], positive=False)
        return replace(
            self, hard=hard_negatives(store, edges, seen, relation.src_type, relation.dst_type, seed)
        )

    @staticmethod
    def make(job: Job, store: Store) -> "LinkPlan":
        assert job.target_relation
        links = find_links(store, job.target_relation, job.seed)
        relation = links.relation
        pairs = [training_pairs(store, links, None)]
        if not pairs[0]:
            least = f"of weight {relation.min_weight} or more" if relation.min_weight else "of positive weight"
            raise JobError(f"edges.{relation.name} has no training edges {least} to learn from.")
        folds: list[Fold | None] = [None]
        if job.model.kind == "pinsage" and relation.messages:
            folds = [Fold(index, PINSAGE_FOLDS) for index in range(PINSAGE_FOLDS)]
            filled = [(fold, own) for fold in folds if (own := training_pairs(store, links, fold))]
            folds, pairs = [fold for fold, _ in filled], [own for _, own in filled]
        by_item = link_lists(store, links, [Split.TRAIN], positive=True, by_item=True)
        return LinkPlan(
            links=links,
            folds=folds,
            pairs=pairs,
            by_query=link_lists(store, links, [Split.TRAIN], positive=True),
            by_item=by_item,
            items=every_node(store, relation.dst_type),
            trained_items=Connected.find(store, by_item, store.layout.parts_of(relation.dst_type)).nodes,
            held_out=HeldOutLinks.find(store, links, Split.VAL),
        )
