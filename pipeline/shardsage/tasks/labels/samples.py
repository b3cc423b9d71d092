"""The bounded samples of a label's questions that `evaluate` works on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shardsage.features.questions import Asked
from shardsage.nn.answers import head_for
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.labels.subtask import Subtask
from shardsage.tasks.roster import is_held_out
from shardsage.tasks.scoring import merit

if TYPE_CHECKING:
    from shardsage.tasks.labels.task import LabelTask

MAX_SCORED, MAX_TRIED = 100_000, 10_000
MAX_FITTED, MAX_LINEAR = 50_000, 20_000  # only trees for one output or two have the time for the former
MAX_VALUES = 1 << 25  # of one sample's features, embeddings and logits


@dataclass(frozen=True)
class Sample:
    """Labelled questions of one split, in a random order."""

    asked: Asked
    targets: Array
    of: int
    weights: Array | None = None  # where the common class was drawn more thinly: how much more thinly

    @staticmethod
    def draw(
        task: "LabelTask", subtask: Subtask, split: Split, limit: int, *, thinned: bool = False
    ) -> "Sample":
        """With `thinned`, rare classes get up to half of the rows."""
        assert task.model
        card, labels, reader, pieces = task.model.card, subtask.labels, task.store.reader(), []
        width = (
            len(labels.types) * (card.transforms.width + card.architecture.dim) + labels.width + labels.outputs
        )
        limit, rosters = (
            min(limit, MAX_VALUES // width),
            [] if head_for(card, subtask.questions) is None else task.rosters,
        )
        first, *rare = strata = subtask.strata(split) if thinned else (subtask.examples(split),)
        quotas = [min(len(own), limit // 2) for own in rare]
        quotas.insert(0, min(len(first), limit - sum(quotas)))
        for examples, quota in zip(strata, quotas, strict=True):
            rows = examples.table.sample(quota, salt(task.job.seed, "evaluate"))
            rows = rows[
                is_held_out(rosters, reader, examples.seeds(reader, rows), split, examples.tags(reader, rows))
            ]
            weights = np.full(len(rows), len(examples) / max(1, quota))
            pieces.append((examples.asked(reader, rows), examples.targets(reader, rows), weights))
        each_asked, each_targets, each_weights = zip(*pieces, strict=True)
        asked, targets, weights = (
            Asked.joined(each_asked),
            np.concatenate(each_targets),
            np.concatenate(each_weights),
        )
        is_even = weights.max(initial=0) <= weights.min(initial=np.inf)
        sample = Sample(asked, targets, sum(map(len, strata)), None if is_even else weights / weights[-1])
        return sample[np.random.default_rng(0).permutation(len(sample))] if rare else sample

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Array | slice) -> "Sample":
        weights = None if self.weights is None else self.weights[rows]
        return Sample(self.asked[rows], self.targets[rows], self.of, weights)

    def shift(self, outputs: int) -> Array:
        """float32 [outputs]: what the logits of a model that is fitted on these rows lack."""
        shift = np.zeros(outputs, np.float32)
        if self.weights is not None:
            shift[self.targets[self.targets >= 0]] = np.log(self.weights[self.targets >= 0])
        return shift

    def merit(self, metrics: LabelMetrics, logits: Array) -> float:
        """The main metric, turned so that higher is better."""
        found = Predictions(metrics, logits, self.targets, self.weights)
        return merit(metrics.main, found.metric(metrics.main, np.arange(len(self))))


@dataclass(frozen=True)
class Samples:
    fitted: Sample  # of the training split
    tried: Sample  # of the validation split: it chooses a fitted model's settings
    scored: dict[Split, Sample]  # those that have rows

    @staticmethod
    def draw(task: "LabelTask", subtask: Subtask) -> "Samples":
        scored = {split: Sample.draw(task, subtask, split, MAX_SCORED) for split in (Split.VAL, Split.TEST)}
        return Samples(
            Sample.draw(
                task,
                subtask,
                Split.TRAIN,
                MAX_FITTED if subtask.labels.outputs <= 2 else MAX_LINEAR,
                thinned=True,
            ),
            Sample.draw(task, subtask, Split.VAL, MAX_TRIED, thinned=True),
            {split: own for split, own in scored.items() if len(own)},
        )
