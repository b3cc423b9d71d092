"""The link loss: a query should score its item above negatives."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardsage.nn.network import Network
from shardsage.nn.tensors import beside
from shardsage.sampling.batch import EdgeSet
from shardsage.store.hashing import hashed, salt
from shardsage.store.ids import MISSING
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.tasks import losses
from shardsage.train.link_plan import LinkPlan
from shardsage.train.plan import Plan
from shardsage.train.terms import Draw, Turn

# A negative is pushed away by all who share it at once, which with a whole large batch unsettles its vector.
GROUP = 1024


@dataclass(frozen=True)
class Group:
    """Pairs that share negatives. Its seeds are the queries, their items, those, and the hard negatives."""

    seeds: Array
    weights: Array  # float32 [pairs]
    log_rates: Array  # float32 [shared]: the log of each one's chance to be drawn
    clashes: Array  # int64 [pairs]: the shared negative that is the pair's own item, or MISSING
    has_hard: Array  # bool [pairs, hard]

    @property
    def sizes(self) -> list[int]:
        return [len(self.clashes), len(self.clashes), len(self.log_rates), self.has_hard.size]


@dataclass(frozen=True)
class LinkTerm:
    plan: Plan
    links: LinkPlan

    def draw(self, reader: Reader, turn: Turn) -> Draw:
        train_config, folds = self.plan.config.train, self.links.pairs
        turns, fold = divmod(turn.index, len(folds))
        pairs, places = folds[fold], turns * train_config.batch_size + np.arange(len(turn.everyone))
        rows = pairs.pick(places % len(pairs), salt(train_config.seed, "order", turn.epoch))
        queries, items, ages = (reader.gather(pairs.column(name), rows) for name in ("query", "item", "age"))
        weights = np.float32(train_config.recency) ** -ages
        weights /= weights.mean()
        mine, groups = turn.mine - turn.everyone[0], []
        for index in np.unique(mine // GROUP).tolist() or [0]:
            own = mine[mine // GROUP == index]
            shared, log_rates = self._shared_negatives(reader, items[index * GROUP :][:GROUP], turn.step, index)
            clashes = np.searchsorted(shared, items[own])
            clashes[np.append(shared, MISSING)[clashes] != items[own]] = MISSING
            hard = self._hard_negatives(reader, queries[own], turn)
            filled = np.where(hard == MISSING, items[own, None], hard).ravel()
            seeds = np.concatenate([queries[own], items[own], shared, filled])
            groups.append(Group(seeds, weights[own], log_rates, clashes, hard != MISSING))
        return Draw(np.concatenate([group.seeds for group in groups]), groups, EdgeSet(queries, items))

    def _shared_negatives(self, reader: Reader, items: Array, step: int, group: int) -> tuple[Array, Array]:
        """Uniform ones. Softmax corrects for how they were drawn, so half of its own can follow popularity."""
        train_config, catalogue = self.plan.config.train, self.links.trained_items
        popular = items[: train_config.negatives // 2 if train_config.loss == "softmax" else 0]
        picked = catalogue.sample(
            train_config.negatives - len(popular), salt(train_config.seed, "negatives", step, group)
        )
        shared = np.union1d(popular, reader.gather(catalogue.column("node"), picked))
        shares = reader.degrees(self.links.by_item, shared) / self.links.count
        rates = 1 - (1 - shares) ** len(popular) * (1 - len(picked) / len(catalogue))
        return shared, np.log(rates).astype(np.float32)

    def _hard_negatives(self, reader: Reader, queries: Array, turn: Turn) -> Array:
        """[pairs, hard]. The curriculum adds one each epoch."""
        train_config = self.plan.config.train
        count = min(turn.epoch, train_config.hard_negatives)
        if not (count and self.links.hard):
            return np.empty((len(queries), 0), np.int64)
        keys = reader.gather(reader.keys, queries)
        bits = np.stack(
            [hashed(keys, salt(train_config.seed, "hard", turn.step, i)) for i in range(count)], axis=1
        )
        return reader.step(self.links.hard, np.repeat(queries, count), bits.ravel()).reshape(bits.shape)

    def loss(self, network: Network, embeddings: Tensor, extra: list[Group]) -> Tensor:
        pieces = embeddings.split([size for group in extra for size in group.sizes])
        return torch.stack(
            [self._loss(group, *pieces[4 * i : 4 * i + 4]) for i, group in enumerate(extra)]
        ).sum()

    def _loss(self, group: Group, queries: Tensor, items: Tensor, shared: Tensor, hard: Tensor) -> Tensor:
        train_config, clashes = self.plan.config.train, beside(group.clashes, items)
        queries = queries / train_config.temperature if train_config.loss == "softmax" else queries
        positive = (queries * items).sum(dim=1)
        hard = (queries[:, None] * hard.view(*group.has_hard.shape, queries.shape[1])).sum(dim=2)
        hard = hard.masked_fill(~beside(group.has_hard, items), -torch.inf)
        if train_config.loss == "softmax":
            each = losses.softmax_losses(
                queries, positive, shared, beside(group.log_rates, items), clashes, hard
            )
        else:
            each = losses.margin_losses(queries, positive, shared, clashes, hard, train_config.margin)
        return each @ beside(group.weights, items)
