"""The link loss: a query should score its item above negatives."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shardsage.nn.card import TrainConfig
from shardsage.sampling.batch import EdgeSet
from shardsage.store.cache import Artifact
from shardsage.store.hashing import hashed, salt
from shardsage.store.ids import MISSING
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.tasks.examples import Draw, StepIndex

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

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
    config: TrainConfig
    folds: list[Artifact]  # of the training pairs; steps take turns among them
    by_item: Adjacency  # the positive training edges
    trained_items: Artifact  # those that have one
    hard: Adjacency | None  # each query's hard negatives
    unit_queries: bool  # a query's length changes no ranking, so the loss can leave it out

    def draw(self, reader: Reader, at: StepIndex) -> Draw:
        config, folds = self.config, self.folds
        turns, fold = divmod(at.index, len(folds))
        pairs, positions = folds[fold], turns * config.batch_size + np.arange(len(at.everyone))
        rows = pairs.pick(positions % len(pairs), salt(config.seed, "order", at.epoch))
        queries, items, ages = (reader.gather(pairs.column(name), rows) for name in ("query", "item", "age"))
        weights = np.float32(config.recency) ** -ages
        weights /= weights.mean()
        mine, groups = at.mine - at.everyone[0], []
        for index in np.unique(mine // GROUP).tolist() or [0]:
            own = mine[mine // GROUP == index]
            shared, log_rates = self._shared_negatives(reader, items[index * GROUP :][:GROUP], at.step, index)
            clashes = np.searchsorted(shared, items[own])
            clashes[np.append(shared, MISSING)[clashes] != items[own]] = MISSING
            hard = self._hard_negatives(reader, queries[own], at)
            filled = np.where(hard == MISSING, items[own, None], hard).ravel()
            seeds = np.concatenate([queries[own], items[own], shared, filled])
            groups.append(Group(seeds, weights[own], log_rates, clashes, hard != MISSING))
        return Draw(np.concatenate([group.seeds for group in groups]), groups, left_out=EdgeSet(queries, items))

    def _shared_negatives(self, reader: Reader, items: Array, step: int, group: int) -> tuple[Array, Array]:
        """Uniform ones. Softmax corrects for how they were drawn, so half of its own can follow popularity."""
        config, catalogue = self.config, self.trained_items
        popular = items[: config.negatives // 2 if config.loss == "softmax" else 0]
        picked = catalogue.sample(config.negatives - len(popular), salt(config.seed, "negatives", step, group))
        shared = np.union1d(popular, reader.gather(catalogue.column("node"), picked))
        shares = reader.degrees(self.by_item, shared) / sum(map(len, self.folds))
        rates = 1 - (1 - shares) ** len(popular) * (1 - len(picked) / len(catalogue))
        return shared, np.log(rates).astype(np.float32)

    def _hard_negatives(self, reader: Reader, queries: Array, at: StepIndex) -> Array:
        """[pairs, hard]. The curriculum adds one each epoch."""
        config = self.config
        count = min(at.epoch, config.hard_negatives)
        if not (count and self.hard):
            return np.empty((len(queries), 0), np.int64)
        keys = reader.gather(reader.keys, queries)
        bits = np.stack([hashed(keys, salt(config.seed, "hard", at.step, i)) for i in range(count)], axis=1)
        return reader.step(self.hard, np.repeat(queries, count), bits.ravel()).reshape(bits.shape)

    def loss(self, network: "Network", embeddings: "Tensor", extra: list[Group]) -> "Tensor":
        pieces = embeddings.split([size for group in extra for size in group.sizes])
        first, *rest = (self._loss(group, *pieces[4 * i : 4 * i + 4]) for i, group in enumerate(extra))
        return sum(rest, first)

    def _loss(
        self, group: Group, queries: "Tensor", items: "Tensor", shared: "Tensor", hard: "Tensor"
    ) -> "Tensor":
        from shardsage.nn.fused.dense import unit_length
        from shardsage.nn.tensors import beside
        from shardsage.tasks import losses

        config, clashes = self.config, beside(group.clashes, items)
        queries = unit_length(queries) if self.unit_queries else queries
        queries = queries / config.temperature if config.loss == "softmax" else queries
        positive = (queries * items).sum(dim=1)
        hard = (queries[:, None] * hard.view(*group.has_hard.shape, queries.shape[1])).sum(dim=2)
        hard = hard.masked_fill(~beside(group.has_hard, items), -np.inf)
        if config.loss == "softmax":
            each = losses.softmax_losses(
                queries, positive, shared, beside(group.log_rates, items), clashes, hard
            )
        else:
            each = losses.margin_losses(queries, positive, shared, clashes, hard, config.margin)
        return each @ beside(group.weights, items)
