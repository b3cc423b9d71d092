"""The link loss: a query should score its item above negatives."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardsage.cluster.reader import Reader
from shardsage.graph.hashing import hashed, salt
from shardsage.graph.ids import MISSING
from shardsage.graph.native import Array
from shardsage.model import losses
from shardsage.model.network import Network
from shardsage.model.ops import to_tensor
from shardsage.sampling.batch import EdgeSet
from shardsage.train.link_plan import LinkPlan
from shardsage.train.plan import Plan
from shardsage.train.terms import Draw, Turn


@dataclass(frozen=True)
class Contrast:
    """The seeds are the queries, their items, the shared negatives, and each query's hard negatives."""

    log_rates: Array  # float32 [shared]: the log of each one's chance to be drawn
    clashes: Array  # int64 [pairs]: the shared negative that is the pair's own item, or MISSING
    has_hard: Array  # bool [pairs, hard]


@dataclass(frozen=True)
class LinkTerm:
    plan: Plan
    links: LinkPlan

    def draw(self, reader: Reader, turn: Turn) -> Draw:
        recipe, folds = self.plan.design.recipe, self.links.pairs
        turns, fold = divmod(turn.index, len(folds))
        pairs, places = folds[fold], turns * recipe.batch_size + turn.everyone - turn.everyone[0]
        rows = pairs.pick(places % len(pairs), salt(recipe.seed, "order", turn.epoch))
        all_queries, all_items = (reader.gather(pairs.column(name), rows) for name in ("query", "item"))
        queries, items = (ends[turn.mine - turn.everyone[0]] for ends in (all_queries, all_items))

        # Half the negatives are the batch's own items, which follow popularity; the rest are uniform.
        popular, catalogue = all_items[: recipe.negatives // 2], self.links.trained_items
        picked = catalogue.sample(recipe.negatives - len(popular), salt(recipe.seed, "negatives", turn.step))
        shared = np.union1d(popular, reader.gather(catalogue.column("node"), picked))
        shares = reader.degrees(self.links.by_item, shared) / self.links.count
        rates = 1 - (1 - shares) ** len(popular) * (1 - len(picked) / len(catalogue))
        clashes = np.searchsorted(shared, items)
        clashes[np.append(shared, MISSING)[clashes] != items] = MISSING

        hard = self._hard_negatives(reader, queries, turn)
        contrast = Contrast(np.log(rates).astype(np.float32), clashes, hard != MISSING)
        seeds = np.concatenate(
            [queries, items, shared, np.where(contrast.has_hard, hard, items[:, None]).ravel()]
        )
        return Draw(seeds, contrast, EdgeSet(all_queries, all_items))

    def _hard_negatives(self, reader: Reader, queries: Array, turn: Turn) -> Array:
        """[pairs, hard]. The curriculum adds one each epoch."""
        recipe = self.plan.design.recipe
        count = min(turn.epoch, recipe.hard_negatives)
        if not (count and self.links.hard):
            return np.empty((len(queries), 0), np.int64)
        keys = reader.gather(reader.keys, queries)
        bits = np.stack([hashed(keys, salt(recipe.seed, "hard", turn.step, i)) for i in range(count)], axis=1)
        return reader.step(self.links.hard, np.repeat(queries, count), bits.ravel()).reshape(bits.shape)

    def loss(self, network: Network, embeddings: Tensor, extra: Contrast) -> Tensor:
        recipe, (pairs, hard_count) = self.plan.design.recipe, extra.has_hard.shape
        sizes = [pairs, pairs, len(extra.log_rates), pairs * hard_count]
        queries, items, shared, hard = embeddings.split(sizes)
        softmax = recipe.loss == "softmax"
        queries = queries / recipe.temperature if softmax else queries
        positive = (queries * items).sum(dim=1)
        hard_scores = (queries[:, None] * hard.view(pairs, hard_count, queries.shape[1])).sum(dim=2)
        hard_scores = hard_scores.masked_fill(~to_tensor(extra.has_hard), -torch.inf)
        clashes = to_tensor(extra.clashes)
        if softmax:
            log_rates = to_tensor(extra.log_rates)
            return losses.softmax_loss(queries, positive, shared, log_rates, clashes, hard_scores)
        return losses.margin_loss(queries, positive, shared, clashes, hard_scores, recipe.margin)
