"""The labelled examples, and the two losses on the head's predictions."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from shardsage.features.labels import Labels
from shardsage.nn.card import TrainConfig
from shardsage.store.cache import Artifact
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.tasks.examples import Draw, Examples, StepIndex

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

_TARGETS_AHEAD = 1 << 15
_PAIRS_PER_LABEL = 2
_RAMP_STEPS = 30  # early predictions are not worth keeping


@dataclass(frozen=True)
class LabelExamples(Examples):
    labels: Labels = field(kw_only=True)

    def targets(self, reader: Reader, rows: Array) -> Array:
        return self.labels.targets(reader, self.table, rows)


@dataclass(frozen=True)
class _ReadAhead:
    """The examples at a run of positions in an epoch's order."""

    epoch: int
    first: int
    nodes: Array
    targets: Array

    def holds(self, epoch: int, first: int, count: int) -> bool:
        return epoch == self.epoch and 0 <= first - self.first <= len(self.nodes) - count


class LabelTerm:
    """Reads the examples of many steps at once, which spares each step two rounds of requests."""

    def __init__(self, examples: LabelExamples, seed: int) -> None:
        self._examples, self._seed, labels = examples, seed, examples.labels
        self._ahead = _TARGETS_AHEAD // (labels.outputs if labels.task == "multilabel" else 1)
        self._read: _ReadAhead | None = None  # replaced whole, as threads share it

    def draw(self, reader: Reader, at: StepIndex) -> Draw:
        examples, read, count = self._examples, self._read, len(at.mine)
        first = int(at.mine[0] if count else at.everyone[0])
        if not (read and read.holds(at.epoch, first, count)):
            positions = np.arange(first, min(first + max(count, self._ahead), len(examples)))
            rows = examples.table.pick(positions, salt(self._seed, "order", at.epoch))
            (nodes,) = examples.seeds(reader, rows)
            self._read = read = _ReadAhead(at.epoch, first, nodes, examples.targets(reader, rows))
        mine = at.mine - read.first
        return Draw(read.nodes[mine], read.targets[mine])

    def loss(self, network: "Network", embeddings: "Tensor", extra: Array) -> "Tensor":
        from shardsage.tasks.losses import label_loss

        return label_loss(self._examples.labels.task, network.logits(embeddings), extra)


@dataclass(frozen=True)
class SmoothnessTerm:
    """With few labels, unlabelled nodes help: each learns a little from a neighbour's prediction."""

    config: TrainConfig
    edges: Adjacency
    nodes: Artifact  # those with a neighbour

    def draw(self, reader: Reader, at: StepIndex) -> Draw:
        rng_key = salt(self.config.seed, "smoothness", at.step)
        positions = (at.mine - at.everyone[0])[:, None] * _PAIRS_PER_LABEL + np.arange(_PAIRS_PER_LABEL)
        rows = self.nodes.pick(positions.ravel() % len(self.nodes), rng_key)
        nodes = reader.gather(self.nodes.column("node"), rows)
        near = reader.step(self.edges, nodes, hashed(reader.gather(reader.keys, nodes), rng_key))
        weight = self.config.smoothness * min(1, (at.step + 1) / _RAMP_STEPS) / _PAIRS_PER_LABEL / 2
        return Draw(np.concatenate([nodes, near]), weight, eval_mode=True)

    def loss(self, network: "Network", embeddings: "Tensor", extra: "tuple[float, Tensor]") -> "Tensor":
        from shardsage.tasks.losses import smoothness_loss

        weight, eval_mode = extra
        partners = network.logits(eval_mode.roll(len(eval_mode) // 2, 0)).detach()
        return weight * smoothness_loss(network.logits(embeddings), partners)
