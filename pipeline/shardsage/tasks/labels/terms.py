"""The two losses on the heads' predictions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shardsage.features.questions import Asked
from shardsage.nn.card import TrainConfig
from shardsage.store.cache import Artifact
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.tasks.examples import Draw, StepIndex
from shardsage.tasks.labels.examples import LabelExamples

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

_VALUES_AHEAD = 1 << 15
_PAIRS_PER_LABEL = 2
_RAMP_STEPS = 30  # early predictions are not worth keeping


@dataclass(frozen=True)
class _ReadAhead:
    """The examples at a run of positions in an epoch's order."""

    epoch: int
    first: int
    asked: Asked
    targets: Array

    def holds(self, epoch: int, first: int, count: int) -> bool:
        return epoch == self.epoch and 0 <= first - self.first <= len(self.asked) - count


@dataclass
class LabelTerm:
    """Reads the examples of many steps at once, which spares each step two rounds of requests."""

    examples: LabelExamples
    head: int
    share: tuple[int, int]  # this many of an epoch's so many examples are its own, spread evenly over the steps
    weight: float
    shift: Array | None  # float32 [outputs]: the log of the share of each class's examples that an epoch takes
    seed: int
    _read: _ReadAhead | None = None  # replaced whole, as threads share it

    def draw(self, reader: Reader, at: StepIndex) -> Draw:
        examples, read, (quota, total) = self.examples, self._read, self.share
        start = int(at.mine[0] if len(at.mine) else at.everyone[0])
        first, stop = (position * quota // total for position in (start, start + len(at.mine)))
        if not (read and read.holds(at.epoch, first, stop - first)):
            labels = examples.labels
            ahead = _VALUES_AHEAD // (
                labels.width // 32 + (labels.outputs if labels.task == "multilabel" else 1)
            )
            positions = np.arange(first, min(max(stop, first + ahead), quota))
            rows = examples.table.pick(positions, salt(self.seed, "order", at.epoch))
            asked, targets = examples.asked(reader, rows), examples.targets(reader, rows)
            self._read = read = _ReadAhead(at.epoch, first, asked, targets)
        asked = read.asked[mine := slice(first - read.first, stop - read.first)]
        extra = asked.inputs, read.targets[mine], self.shift
        return Draw(asked.seeds, extra, times=asked.seed_times, replayable=not asked.times)

    def loss(
        self, network: "Network", embeddings: "Tensor", extra: tuple[Array | None, Array, Array | None]
    ) -> "Tensor":
        """The shift leaves the head with the odds of all rows, though it learns from a thinned sample."""
        from shardsage.nn.tensors import beside
        from shardsage.tasks.losses import label_loss

        inputs, targets, shift = extra
        logits = network.heads[self.head](embeddings, inputs)
        logits = logits if shift is None else logits + beside(shift, logits)
        return self.weight * label_loss(self.examples.labels.task, logits, targets)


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
        return Draw(
            np.concatenate([nodes, near]), np.array(weight, np.float32), eval_mode=True, replayable=True
        )

    def loss(self, network: "Network", embeddings: "Tensor", extra: "tuple[Array, Tensor]") -> "Tensor":
        from shardsage.nn.tensors import beside
        from shardsage.tasks.losses import smoothness_loss

        weight, eval_mode = extra
        partners = network.heads[0](eval_mode.roll(len(eval_mode) // 2, 0)).detach()
        return beside(weight, partners) * smoothness_loss(network.heads[0](embeddings), partners)
