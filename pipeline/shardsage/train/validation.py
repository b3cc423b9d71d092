"""The score of the held-out nodes, computed as inference would compute their rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardsage.nn.card import Model
from shardsage.nn.files import load_network
from shardsage.nn.network import Network
from shardsage.nn.tensors import beside
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.store.csr import extend_frontier
from shardsage.store.hashing import salt
from shardsage.store.ids import ROW_BITS
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.tasks import losses
from shardsage.tasks.metrics import MAIN_METRIC, main_score
from shardsage.tasks.ranking import MAIN_RANKING_METRIC, MAX_QUERIES, ranking_scores
from shardsage.train.link_plan import LinkPlan
from shardsage.train.objectives import Objective
from shardsage.train.plan import Plan
from shardsage.train.process_group import ProcessGroup

MAX_NODES = 50_000
MIN_NODES = 1_000
_MAX_ITEMS = 200_000
_MAX_LOGITS = 1 << 24
_UNSEEN_EPOCH, _LOSS_STEPS = 1 << 30, 8


class FixedBatch:
    """A batch that is drawn once and embedded after every epoch.

    On a large graph a few nodes' full neighbourhoods reach most of it. The nodes are then halved until the
    batch fits its budget, and if even the `fewest` do not fit, they get one fixed draw of the training fanouts.
    """

    def __init__(
        self, plan: Plan, dtype: type, reader: Reader, process_group: ProcessGroup, nodes: Array, fewest: int
    ) -> None:
        assert plan.validation
        architecture, limits = plan.config.architecture, plan.config.batch_limits
        features = StoredFeatures(plan.validation.inputs, dtype)
        sampler = Sampler(plan.validation.hops, features, architecture.linear, plan.config.train.seed)
        while not (fits := sampler.cost(reader, nodes, limits) is not None) and len(nodes) > fewest:
            nodes = nodes[: max(fewest, len(nodes) // 2)]
        if not fits:
            sampler = replace(sampler, hops=plan.validation.sampled_hops)
        self.count, self.exact = len(nodes), fits
        self._batch, self._process_group = sampler.batch(reader, process_group.share(nodes), -1), process_group

    def embed(self, network: Network) -> torch.Tensor:
        return torch.cat(self._process_group.gather(network.in_eval_mode(self._batch).cpu()))


class LabelValidation:
    def __init__(self, plan: Plan, dtype: type, reader: Reader, process_group: ProcessGroup) -> None:
        table, labels = plan.held_out, plan.config.labels
        assert table and labels
        rows = table.sample(min(MAX_NODES, _MAX_LOGITS // labels.outputs), salt(plan.config.train.seed, "val"))
        self._batch = FixedBatch(
            plan, dtype, reader, process_group, reader.gather(table.column("node"), rows), MIN_NODES
        )
        self._targets = np.array(reader.gather(table.column("target"), rows[: self._batch.count]))
        self._labels = labels
        self.metric = MAIN_METRIC[labels.task]
        self.facts: dict[str, Any] = {
            "nodes": self._batch.count,
            "of": len(table),
            "exact": self._batch.exact,
        }

    @torch.no_grad()
    def scores(self, network: Network) -> dict[str, float]:
        logits = network.logits(self._batch.embed(network).to(network.device)).cpu()
        loss = losses.label_loss(self._labels.task, logits, beside(self._targets, logits)) / len(logits)
        return {self.metric: main_score(self._labels, logits.numpy(), self._targets), "loss": loss.item()}


class LinkValidation:
    """Recall of the held-out edges over the whole catalogue, or as much of it as fits the batch."""

    def __init__(
        self, plan: Plan, links: LinkPlan, dtype: type, reader: Reader, process_group: ProcessGroup
    ) -> None:
        assert links.held_out
        rng_key = salt(plan.config.train.seed, "val")
        everything = len(links.items) <= _MAX_ITEMS
        ranking_set = links.held_out.draw(reader, MAX_QUERIES if everything else MIN_NODES, rng_key, _MAX_ITEMS)
        items = reader.gather(links.items.column("node"), links.items.sample(_MAX_ITEMS, rng_key))
        needed = np.unique(np.concatenate([ranking_set.queries, ranking_set.truth.nodes]))
        nodes, _ = extend_frontier(needed, items)
        self._batch = FixedBatch(plan, dtype, reader, process_group, nodes, len(needed) + MIN_NODES)
        self._order = np.argsort(nodes := nodes[: self._batch.count])
        self._nodes, self._ranking_set, self._process_group = nodes[self._order], ranking_set, process_group
        self._is_item = np.isin(self._nodes >> ROW_BITS, links.items.table.parts)
        whole = self._batch.exact and int(self._is_item.sum()) == len(links.items)
        self.facts: dict[str, Any] = {
            "nodes": len(ranking_set.queries),
            "of": len(links.held_out.queries),
            "exact": whole,
        }

    def scores(self, network: Network) -> dict[str, float]:
        embeddings, ranking_set = self._batch.embed(network).numpy()[self._order], self._ranking_set
        queries, truths = (
            embeddings[np.searchsorted(self._nodes, n)] for n in (ranking_set.queries, ranking_set.truth.nodes)
        )
        items = self._process_group.share(np.flatnonzero(self._is_item))
        above = ranking_set.count_rivals(
            queries, ranking_set.tie_bands(queries, truths), embeddings[items], self._nodes[items]
        )
        scores = ranking_scores(
            ranking_set.truth, ranking_set.ranks(np.sum(self._process_group.gather(above), axis=0))
        )
        return {MAIN_RANKING_METRIC: scores[MAIN_RANKING_METRIC]}


def validation_for(
    plan: Plan, dtype: type, reader: Reader, process_group: ProcessGroup
) -> LabelValidation | LinkValidation | None:
    if not plan.validation:
        return None
    if plan.links:
        return LinkValidation(plan, plan.links, dtype, reader, process_group)
    return LabelValidation(plan, dtype, reader, process_group)


@torch.no_grad()
def score_model(model: Model, plan: Plan, reader: Reader) -> tuple[str, float]:
    """The validation metric or, where nothing is held out, the loss on batches that no training has drawn."""
    network = load_network(model.folder, model.card)
    if validation := validation_for(plan, np.float32, reader, ProcessGroup()):
        return next(iter(validation.scores(network).items()))
    objective = Objective(plan, network, StoredFeatures(plan.training[0].inputs, np.float32))
    steps = (
        objective.prepare(reader, ProcessGroup(), (_UNSEEN_EPOCH + i) * plan.steps_per_epoch)
        for i in range(_LOSS_STEPS)
    )
    return "loss", sum(objective(step).item() / step.examples for step in steps) / _LOSS_STEPS
