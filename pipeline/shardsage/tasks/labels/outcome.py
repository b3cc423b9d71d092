"""What `evaluate` keeps of one method's answers to a label's questions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardsage.store.native import Array
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.labels.samples import Sample

RECALLS = np.arange(1, 51) / 50
_FOLDS = 10


@dataclass(frozen=True)
class Outcome:
    """All but the scores is of the last split."""

    scores: dict[str, dict[str, Any]]  # by split
    roc_auc: float
    exceptions: int | None  # see Predictions.exceptions
    folds: Array  # the main metric on each share of the rows, which shows its noise
    precisions: list[float]  # at RECALLS, if the label has classes
    settings: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(metrics: LabelMetrics, samples: dict[Split, Sample], logits: dict[Split, Array]) -> "Outcome":
        scores = {}
        for split, sample in samples.items():
            last = Predictions(metrics, logits[split], sample.targets)
            scores[split.name.lower()] = last.report() | {"nodes": len(last), "of": sample.of}
        rows = np.arange(len(last))
        folds = np.array(
            [last.metric(metrics.main, own) for own in np.array_split(rows, min(_FOLDS, len(rows)))]
        )
        return Outcome(scores, last.metric("roc_auc", rows), last.exceptions(), folds, last.precisions(RECALLS))
