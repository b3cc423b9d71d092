"""Popularity, recent popularity and the item-to-item model, as they stand before one split."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsage.store.cache import Store
from shardsage.store.csr import CSR
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.shard import Column
from shardsage.store.snapshot import Split
from shardsage.tasks.links.interactions import Interactions, Log, popularity
from shardsage.tasks.links.item_to_item import Problem, Settings, choose, recommend
from shardsage.tasks.links.lists import Lists
from shardsage.tasks.links.ranking import HeldOutLinks

if TYPE_CHECKING:
    from shardsage.tasks.links.task import LinkTask

_TRIAL_QUERIES, _TRIAL_ITEMS = 2_000, 200_000  # of the validation split


@dataclass(frozen=True)
class Baselines:
    store: Store
    popularity: Column
    problem: Problem

    @staticmethod
    def before(task: "LinkTask", held_out: HeldOutLinks, queries: Array) -> "Baselines":
        store, reader, links, split = task.store, task.store.reader(), task.links, held_out.split
        known = partial(Interactions.before, store, links, split, task.view(split))
        log = Log.draw(store, known(by_item=False), queries)
        counts, seen = popularity(store, known(by_item=True), log.ticks), reader.sample(held_out.seen, queries)
        are_items, items = links.relation.src_type == links.relation.dst_type, np.unique(log.items)
        if are_items:
            items = np.union1d(items, queries)
            seen = CSR(
                seen.offsets + np.arange(len(seen) + 1), np.insert(seen.nodes, seen.offsets[1:], queries)
            )
        return Baselines(
            store, counts, Problem(log, items, reader.gather(counts, items), queries, seen, are_items)
        )

    def counts(self, settings: Settings) -> dict[str, int]:
        """Each method's place in `popularity`."""
        is_dated = len(np.unique(self.problem.log.ticks)) > 1
        return {"popularity": 0} | ({"recent_popularity": settings.popularity} if is_dated else {})

    def item_to_item(self, settings: Settings) -> Lists:
        return self.store.executor.map("item to item", partial(recommend, settings), [self.problem])[0]

    def described(self, settings: Settings) -> dict[str, dict[str, Any]]:
        """What validation chose, by method."""
        recent = {"recent_popularity": settings.of_popularity()} if len(self.counts(settings)) > 1 else {}
        return recent | {"item_to_item": settings.of_weights() | {"share": self.problem.log.share}}


def chosen_settings(task: "LinkTask") -> Settings:
    """By the validation split, from what came before it."""
    store, reader = task.store, task.store.reader()
    held_out = HeldOutLinks.find(store, task.links, Split.VAL, task.rosters)
    asked = held_out and held_out.draw(reader, _TRIAL_QUERIES, salt(task.job.seed, "val"), _TRIAL_ITEMS)
    if not (held_out and asked and len(asked.queries)):
        return Settings()
    problem = Baselines.before(task, held_out, asked.queries).problem
    return store.executor.map("tuning baselines", partial(choose, asked.truth), [problem])[0]
