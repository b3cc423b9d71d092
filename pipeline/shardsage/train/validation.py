"""The score of the held-out nodes, computed as inference would compute their rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardsage.cluster.reader import Reader
from shardsage.graph.hashing import salt
from shardsage.graph.ids import ROW_BITS
from shardsage.graph.lists import extend_frontier
from shardsage.graph.native import Array
from shardsage.model import losses
from shardsage.model.card import Model
from shardsage.model.files import load_network
from shardsage.model.metrics import MAIN_METRIC, main_score
from shardsage.model.network import Network
from shardsage.model.ranking import MAIN_RANKING_METRIC, MAX_QUERIES, ranking_scores
from shardsage.model.tensors import beside
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.train.link_plan import LinkPlan
from shardsage.train.objectives import Objective
from shardsage.train.plan import Plan
from shardsage.train.team import Team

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

    def __init__(self, plan: Plan, dtype: type, reader: Reader, team: Team, nodes: Array, fewest: int) -> None:
        assert plan.validation
        architecture, limits = plan.design.architecture, plan.design.batch_limits
        features = StoredFeatures(plan.validation.inputs, dtype)
        sampler = Sampler(plan.validation.hops, features, architecture.linear, plan.design.recipe.seed)
        while not (fits := sampler.cost(reader, nodes, limits) is not None) and len(nodes) > fewest:
            nodes = nodes[: max(fewest, len(nodes) // 2)]
        if not fits:
            sampler = replace(sampler, hops=plan.validation.sampled_hops)
        self.count, self.exact = len(nodes), fits
        self._batch, self._team = sampler.batch(reader, team.share(nodes), -1), team

    def embed(self, network: Network) -> torch.Tensor:
        return torch.cat(self._team.gather(network.calmly(self._batch).cpu()))


class LabelValidation:
    def __init__(self, plan: Plan, dtype: type, reader: Reader, team: Team) -> None:
        table, labels = plan.held_out, plan.design.labels
        assert table and labels
        rows = table.sample(min(MAX_NODES, _MAX_LOGITS // labels.outputs), salt(plan.design.recipe.seed, "val"))
        self._batch = FixedBatch(
            plan, dtype, reader, team, reader.gather(table.column("node"), rows), MIN_NODES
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

    def __init__(self, plan: Plan, links: LinkPlan, dtype: type, reader: Reader, team: Team) -> None:
        assert links.held_out
        purpose = salt(plan.design.recipe.seed, "val")
        everything = len(links.items) <= _MAX_ITEMS
        quiz = links.held_out.draw(reader, MAX_QUERIES if everything else MIN_NODES, purpose, _MAX_ITEMS)
        items = reader.gather(links.items.column("node"), links.items.sample(_MAX_ITEMS, purpose))
        needed = np.unique(np.concatenate([quiz.queries, quiz.truth.nodes]))
        nodes, _ = extend_frontier(needed, items)
        self._batch = FixedBatch(plan, dtype, reader, team, nodes, len(needed) + MIN_NODES)
        self._order = np.argsort(nodes := nodes[: self._batch.count])
        self._nodes, self._quiz, self._team = nodes[self._order], quiz, team
        self._is_item = np.isin(self._nodes >> ROW_BITS, links.items.table.parts)
        whole = self._batch.exact and int(self._is_item.sum()) == len(links.items)
        self.facts: dict[str, Any] = {
            "nodes": len(quiz.queries),
            "of": len(links.held_out.queries),
            "exact": whole,
        }

    def scores(self, network: Network) -> dict[str, float]:
        embeddings, quiz = self._batch.embed(network).numpy()[self._order], self._quiz
        queries, truths = (
            embeddings[np.searchsorted(self._nodes, n)] for n in (quiz.queries, quiz.truth.nodes)
        )
        items = self._team.share(np.flatnonzero(self._is_item))
        above = quiz.count_above(
            queries, quiz.truth_scores(queries, truths), embeddings[items], self._nodes[items]
        )
        scores = ranking_scores(quiz.truth, np.sum(self._team.gather(above), axis=0))
        return {MAIN_RANKING_METRIC: scores[MAIN_RANKING_METRIC]}


def validation_for(
    plan: Plan, dtype: type, reader: Reader, team: Team
) -> LabelValidation | LinkValidation | None:
    if not plan.validation:
        return None
    if plan.links:
        return LinkValidation(plan, plan.links, dtype, reader, team)
    return LabelValidation(plan, dtype, reader, team)


@torch.no_grad()
def score_model(model: Model, plan: Plan, reader: Reader) -> tuple[str, float]:
    """The validation metric or, where nothing is held out, the loss on batches that no training has drawn."""
    network = load_network(model.folder, model.card)
    if validation := validation_for(plan, np.float32, reader, Team()):
        return next(iter(validation.scores(network).items()))
    objective = Objective(plan, network, StoredFeatures(plan.training[0].inputs, np.float32))
    steps = (
        objective.prepare(reader, Team(), (_UNSEEN_EPOCH + i) * plan.steps_per_epoch)
        for i in range(_LOSS_STEPS)
    )
    return "loss", sum(objective(step).item() / step.examples for step in steps) / _LOSS_STEPS
