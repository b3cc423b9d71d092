"""The metrics of a head's logits, and which of them fits the labels.

They are plain NumPy because validation runs them after every epoch, in trainers that load no scikit-learn, on
up to 20,000 classes. The tests hold them to scikit-learn's.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from shardsage.features.labels import Labels
from shardsage.store.native import Array

_RARE_CLASS = 0.25  # of an even share
_RUN_VALUES, _CURVE_VALUES = 1 << 21, 1 << 19
_FEW = 0.1
_UNEVEN = 1 / 3  # the share of the smallest class
_RARE_LABEL = 0.1  # of the nodes, where each may have several


@dataclass(frozen=True)
class LabelMetrics:
    labels: Labels
    main: str  # what models, probes and baselines are compared by
    selection: str  # what chooses the epoch
    positive: int = 1  # with two classes, the one whose average precision counts

    @staticmethod
    def fitting(labels: Labels, shares: Array) -> "LabelMetrics":
        """A count of right answers cannot see a class that is never the likeliest, so those get a ranking's.

        An early epoch can rank well before it has learned how uneven the classes are. The loss sees both.
        """
        if labels.task == "regression":
            return LabelMetrics(labels, "rmse", "rmse")
        if labels.task == "multilabel":
            # Among a hundred labels, a few rare ones weigh little in any metric.
            counted, is_blind = "micro_f1", int((shares < _RARE_LABEL).sum()) >= max(1, _FEW * len(shares))
        else:
            is_rare = shares.min(initial=1) < _RARE_CLASS / labels.outputs
            counted, is_blind = "accuracy", labels.outputs == 2 or is_rare or shares.max(initial=0) > 0.5
        if not is_blind:
            return LabelMetrics(labels, counted, counted)
        selection = "loss" if shares.min(initial=1) < _UNEVEN else "average_precision"
        return LabelMetrics(
            labels, "average_precision", selection, int(not (shares[:1] < _RARE_CLASS / 2).any())
        )

    @property
    def reported(self) -> tuple[str, ...]:
        ranking = ("micro_f1", "macro_f1", "roc_auc", "average_precision")
        kinds = {"classes": ("accuracy", *ranking), "multilabel": ranking, "regression": ("rmse", "mae")}
        return kinds[self.labels.task]


@dataclass(frozen=True)
class Predictions:
    metrics: LabelMetrics
    logits: Array  # float32 [rows, outputs]
    targets: Array  # as Labels.targets gives them
    weights: Array | None = None  # how many rows each stands for, where one class was sampled more thinly

    def __len__(self) -> int:
        return len(self.targets)

    def _weights(self, rows: Array) -> Array:
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def metric(self, name: str, rows: Array) -> float:
        """Over the rows at these positions."""
        return float(getattr(self, f"_{name}")(rows))

    def report(self) -> dict[str, float]:
        """Without the ranking metrics if no class has rows both in and out of it."""
        rows = np.arange(len(self.targets))
        ranks = next(self._one_against_rest(rows), None) is not None
        names = (n for n in self.metrics.reported if ranks or n not in ("roc_auc", "average_precision"))
        return {name: self.metric(name, rows) for name in names}

    @cached_property
    def chosen(self) -> Array:
        """int64 [rows] for classes, bool [rows, outputs] for several labels."""
        labels = self.metrics.labels
        return self.logits.argmax(axis=1) if labels.task == "classes" else labels.chosen(self.logits)

    def exceptions(self) -> int | None:
        """If all rows get one prediction, but for a few beside the many whose labels differ: those few."""
        if self.metrics.labels.task == "regression":
            return None
        chosen, targets = (own.reshape(len(own), -1) for own in (self.chosen, self.targets))
        usual = np.sort(chosen, axis=0)[len(chosen) // 2]
        predicted, true = (int((own != usual).any(axis=1).sum()) for own in (chosen, targets))
        return predicted if predicted < _FEW * min(true, len(chosen) / 10) else None

    def precisions(self, recalls: Array) -> list[float]:
        """At the highest threshold that reaches each recall, with all classes pooled. Empty for a quantity."""
        rows = np.arange(min(len(self), max(256, _CURVE_VALUES // self.logits.shape[1])))
        if self.metrics.labels.task == "regression" or not (pairs := list(self._one_against_rest(rows))):
            return []
        scores, truth = map(np.concatenate, zip(*pairs, strict=True))
        everything, true = np.sort(scores), np.sort(scores[truth])
        thresholds = true[-np.ceil(np.round(recalls * len(true), 6)).astype(int)]
        hits, chosen = (len(own) - np.searchsorted(own, thresholds) for own in (true, everything))
        return (hits / chosen).round(4).tolist()

    def _accuracy(self, rows: Array) -> float:
        return float(np.average(self.chosen[rows] == self.targets[rows], weights=self._weights(rows)))

    def _f1_counts(self, rows: Array) -> tuple[Array, Array]:
        """For each class: twice the hits, and the predictions plus the true rows."""
        chosen, targets = self.chosen[rows], self.targets[rows]
        if targets.ndim == 2:
            return 2 * (chosen & (targets > 0)).sum(axis=0), chosen.sum(axis=0) + targets.sum(axis=0, dtype=int)
        totals = np.bincount(np.concatenate([chosen, targets]) + 1)  # a class unknown to the head is −1
        return 2 * np.bincount(chosen[chosen == targets] + 1, minlength=len(totals))[totals > 0], totals[
            totals > 0
        ]

    def _micro_f1(self, rows: Array) -> float:
        hits, totals = self._f1_counts(rows)
        return float(hits.sum() / max(1, totals.sum()))

    def _macro_f1(self, rows: Array) -> float:
        hits, totals = self._f1_counts(rows)
        return float(np.mean(hits / np.maximum(totals, 1)))

    def _errors(self, rows: Array) -> Array:
        return self.logits[rows, 0].astype(np.float64) - self.targets[rows]

    def _rmse(self, rows: Array) -> float:
        return self.metrics.labels.std * float(np.sqrt(np.mean(self._errors(rows) ** 2)))

    def _mae(self, rows: Array) -> float:
        return self.metrics.labels.std * float(np.mean(np.abs(self._errors(rows))))

    def _loss(self, rows: Array) -> float:
        from shardsage.nn.tensors import to_tensor
        from shardsage.tasks.losses import label_loss

        task, weights, total = self.metrics.labels.task, self._weights(rows), 0.0
        for weight in np.unique(weights):
            for run in np.array_split(rows[weights == weight], 1 + self.logits.size // _RUN_VALUES):
                total += weight * label_loss(task, to_tensor(self.logits[run]), self.targets[run]).item()
        return float(total / weights.sum())

    def _roc_auc(self, rows: Array) -> float:
        return self._mean_over_classes(roc_auc, rows, 0.5)

    def _average_precision(self, rows: Array) -> float:
        weights = None if self.weights is None else self.weights[rows]
        return self._mean_over_classes(partial(average_precision, weights=weights), rows, 0)

    def _mean_over_classes(self, metric: Callable[[Array, Array], float], rows: Array, if_none: float) -> float:
        return float(np.mean([metric(*pair) for pair in self._one_against_rest(rows)] or if_none))

    def _one_against_rest(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Scores and truths for each class that only some rows have. A quantity is cut at its median."""
        labels, logits, targets = self.metrics.labels, self.logits, self.targets[rows]
        pairs: Iterator[tuple[Array, Array]]
        if labels.task == "regression":
            pairs = iter([(logits[rows, 0], targets > np.median(self.targets))])
        elif labels.task == "multilabel":
            pairs = ((logits[rows, i], targets[:, i] > 0) for i in np.flatnonzero(targets.any(axis=0)))
        elif labels.outputs == 2:
            own = self.metrics.positive
            pairs = iter([(logits[rows, own] - logits[rows, 1 - own], targets == own)])
        else:
            totals = self._log_totals[rows]
            pairs = ((logits[rows, i] - totals, targets == i) for i in np.unique(targets[targets >= 0]))
        return ((scores, truth) for scores, truth in pairs if truth.any() and not truth.all())

    @cached_property
    def _log_totals(self) -> Array:
        top = self.logits.max(axis=1)
        odds = self.logits - top[:, None]
        return top + np.log(np.exp(odds, out=odds).sum(axis=1, dtype=np.float64))


def roc_auc(scores: Array, truth: Array) -> float:
    """The chance that a true row scores above a false one. A tie counts half."""
    others, own = np.sort(scores[~truth]), np.sort(scores[truth])
    below = np.searchsorted(others, own, side="left") + np.searchsorted(others, own, side="right")
    return float(below.mean() / 2 / len(others))


def average_precision(scores: Array, truth: Array, weights: Array | None = None) -> float:
    """The mean, over the true rows, of the share of true rows among those that score at least as high."""

    def at_least(among: Array | slice) -> Array:
        places = np.searchsorted(np.sort(scores[among]), scores[truth])
        if weights is None:
            return len(scores[among]) - places
        return np.cumsum(weights[among][np.argsort(-scores[among])])[::-1][places]

    precisions = at_least(truth) / at_least(slice(None))
    return float(np.average(precisions, weights=None if weights is None else weights[truth]))
