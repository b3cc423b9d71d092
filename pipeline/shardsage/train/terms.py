"""The summands of the loss: which nodes each needs at a step, and what it makes of their embeddings."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from shardsage.features.labels import Labels
from shardsage.nn.network import Network
from shardsage.nn.tensors import beside
from shardsage.sampling.batch import EdgeSet
from shardsage.sampling.walks import walk
from shardsage.store.cache import Artifact
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.tasks import losses
from shardsage.train.plan import Plan

_TARGETS_AHEAD = 1 << 15
_PAIRS_PER_LABEL = 2
_RAMP_STEPS = 30  # early predictions are not worth keeping


@dataclass(frozen=True)
class Turn:
    step: int
    epoch: int
    index: int  # of the step in its epoch
    mine: Array  # this trainer's places in the epoch's random order
    everyone: Array  # all trainers' places


@dataclass(frozen=True)
class Draw:
    seeds: Array  # the nodes to embed
    extra: Any = None  # what else the loss needs
    left_out: EdgeSet | None = None  # edges that must carry no message in this step
    eval_mode: bool = False  # if set, `extra` becomes (extra, the seeds' embeddings without dropout)


class Term(Protocol):
    """One summand of the loss."""

    def draw(self, reader: Reader, turn: Turn) -> Draw: ...

    def loss(self, network: Network, embeddings: Tensor, extra: Any) -> Tensor: ...


@dataclass(frozen=True)
class _Examples:
    """Those at a run of places in an epoch's order."""

    epoch: int
    first: int
    nodes: Array
    targets: Array

    def hold(self, epoch: int, first: int, count: int) -> bool:
        return epoch == self.epoch and 0 <= first - self.first <= len(self.nodes) - count


class LabelTerm:
    """Reads the examples of many steps at once, which spares each step two rounds of requests."""

    def __init__(self, plan: Plan, table: Artifact, labels: Labels) -> None:
        self._table, self._task, self._seed = table, labels.task, plan.config.train.seed
        self._ahead = _TARGETS_AHEAD // (labels.outputs if labels.task == "multilabel" else 1)
        self._read: _Examples | None = None  # replaced whole, as threads share it

    def draw(self, reader: Reader, turn: Turn) -> Draw:
        read, count = self._read, len(turn.mine)
        first = int(turn.mine[0] if count else turn.everyone[0])
        if not (read and read.hold(turn.epoch, first, count)):
            places = np.arange(first, min(first + max(count, self._ahead), len(self._table)))
            rows = self._table.pick(places, salt(self._seed, "order", turn.epoch))
            nodes, targets = (reader.gather(self._table.column(name), rows) for name in ("node", "target"))
            self._read = read = _Examples(turn.epoch, first, nodes, targets)
        mine = turn.mine - read.first
        return Draw(read.nodes[mine], read.targets[mine])

    def loss(self, network: Network, embeddings: Tensor, extra: Array) -> Tensor:
        return losses.label_loss(self._task, network.logits(embeddings), beside(extra, embeddings))


@dataclass(frozen=True)
class WalkTerm:
    plan: Plan
    weight: float

    def draw(self, reader: Reader, turn: Turn) -> Draw:
        train_config, connected = self.plan.config.train, self.plan.connected
        assert connected
        rows = connected.nodes.pick(
            turn.mine % len(connected.nodes), salt(train_config.seed, "starts", turn.epoch)
        )
        starts = reader.gather(connected.nodes.column("node"), rows)
        walkers = hashed(reader.gather(reader.keys, starts), salt(train_config.seed, "walk", turn.step))
        near = walk(reader, self.plan.training[0].edges, starts, walkers, train_config.walk_length)
        negatives = connected.draw(
            reader, train_config.negatives, salt(train_config.seed, "negatives", turn.step)
        )
        return Draw(np.concatenate([starts, near, negatives]))

    def loss(self, network: Network, embeddings: Tensor, extra: None) -> Tensor:
        train_config = self.plan.config.train
        pairs = (len(embeddings) - train_config.negatives) // 2
        anchors, near, negatives = embeddings.split([pairs, pairs, train_config.negatives])
        return self.weight * losses.walk_loss(
            anchors, near, negatives, train_config.negative_weight, train_config.temperature
        )


@dataclass(frozen=True)
class SmoothnessTerm:
    """With few labels, unlabelled nodes help: each learns a little from a neighbour's prediction."""

    plan: Plan
    nodes: Artifact

    def draw(self, reader: Reader, turn: Turn) -> Draw:
        train_config, rng_key = (
            self.plan.config.train,
            salt(self.plan.config.train.seed, "smoothness", turn.step),
        )
        turns = (
            (turn.mine - turn.everyone[0])[:, None] * _PAIRS_PER_LABEL + np.arange(_PAIRS_PER_LABEL)
        ).ravel()
        nodes = reader.gather(self.nodes.column("node"), self.nodes.pick(turns % len(self.nodes), rng_key))
        near = reader.step(
            self.plan.training[0].edges, nodes, hashed(reader.gather(reader.keys, nodes), rng_key)
        )
        weight = train_config.smoothness * min(1, (turn.step + 1) / _RAMP_STEPS) / _PAIRS_PER_LABEL / 2
        return Draw(np.concatenate([nodes, near]), weight, eval_mode=True)

    def loss(self, network: Network, embeddings: Tensor, extra: tuple[float, Tensor]) -> Tensor:
        weight, eval_mode = extra
        partners = network.logits(eval_mode.roll(len(eval_mode) // 2, 0)).detach()
        return weight * losses.smoothness_loss(network.logits(embeddings), partners)
