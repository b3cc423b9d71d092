"""What a step is made of and what it costs. The batch at a step is the same for any number of trainers."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from shardsage.cluster.reader import Reader
from shardsage.graph.hashing import hashed, salt
from shardsage.graph.native import Array
from shardsage.model import losses
from shardsage.model.network import Network
from shardsage.model.ops import to_tensor
from shardsage.sampling.batch import Batch, Sampler
from shardsage.sampling.walks import walk
from shardsage.train.plan import Plan
from shardsage.train.team import Team


@dataclass(frozen=True)
class Turn:
    step: int
    epoch: int
    mine: Array  # this trainer's places in the epoch's random order
    everyone: Array  # all trainers' places


@dataclass(frozen=True)
class Draw:
    seeds: Array  # the nodes to embed
    extra: Any = None  # what else the loss needs


class Term(Protocol):
    """One summand of the loss."""

    def draw(self, reader: Reader, turn: Turn) -> Draw: ...

    def loss(self, network: Network, embeddings: Tensor, extra: Any) -> Tensor: ...


@dataclass(frozen=True)
class LabelTerm:
    plan: Plan

    def draw(self, reader: Reader, turn: Turn) -> Draw:
        table = self.plan.labelled
        assert table
        rows = table.pick(turn.mine, salt(self.plan.design.recipe.seed, "order", turn.epoch))
        return Draw(reader.gather(table.column("node"), rows), reader.gather(table.column("target"), rows))

    def loss(self, network: Network, embeddings: Tensor, extra: Array) -> Tensor:
        assert self.plan.design.labels
        return losses.label_loss(self.plan.design.labels.task, network.logits(embeddings), to_tensor(extra))


@dataclass(frozen=True)
class WalkTerm:
    plan: Plan
    weight: float

    def draw(self, reader: Reader, turn: Turn) -> Draw:
        recipe, connected = self.plan.design.recipe, self.plan.connected
        assert connected
        rows = connected.nodes.pick(turn.mine % len(connected.nodes), salt(recipe.seed, "starts", turn.epoch))
        starts = reader.gather(connected.nodes.column("node"), rows)
        walkers = hashed(reader.gather(reader.keys, starts), salt(recipe.seed, "walk", turn.step))
        near = walk(reader, self.plan.training.edges, starts, walkers, recipe.walk_length)
        negatives = connected.draw(reader, recipe.negatives, salt(recipe.seed, "negatives", turn.step))
        return Draw(np.concatenate([starts, near, negatives]))

    def loss(self, network: Network, embeddings: Tensor, extra: None) -> Tensor:
        recipe = self.plan.design.recipe
        pairs = (len(embeddings) - recipe.negatives) // 2
        anchors, near, negatives = embeddings.split([pairs, pairs, recipe.negatives])
        return self.weight * losses.walk_loss(anchors, near, negatives, recipe.temperature)


@dataclass(frozen=True)
class Step:
    batch: Batch
    draws: list[Draw]  # one for each term; their seeds, in order, are the batch's
    examples: int  # over all trainers


class Objective(nn.Module):
    """The network with its loss, as the one module that DDP wraps."""

    def __init__(self, plan: Plan, network: Network, sampler: Sampler) -> None:
        super().__init__()
        self.plan, self.network, self.sampler = plan, network, sampler
        self.terms: list[Term] = []
        if plan.labelled:
            self.terms.append(LabelTerm(plan))
        if plan.connected:
            self.terms.append(WalkTerm(plan, plan.design.recipe.walk_weight if plan.labelled else 1))

    def prepare(self, reader: Reader, team: Team, step: int) -> Step:
        epoch, index = divmod(step, self.plan.steps_per_epoch)
        size = self.plan.design.recipe.batch_size
        places = np.arange(index * size, min((index + 1) * size, self.plan.examples))
        draws = [term.draw(reader, Turn(step, epoch, team.share(places), places)) for term in self.terms]
        batch = self.sampler.batch(reader, np.concatenate([draw.seeds for draw in draws]), step)
        return Step(batch, draws, len(places))

    def forward(self, step: Step) -> Tensor:
        """The loss, summed over this trainer's examples."""
        embeddings = self.network(step.batch).split([len(draw.seeds) for draw in step.draws])
        parts = zip(self.terms, embeddings, step.draws, strict=True)
        first, *rest = (term.loss(self.network, own, draw.extra) for term, own, draw in parts)
        return sum(rest, first)
