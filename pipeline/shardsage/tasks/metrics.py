"""The score by which a supervised model is judged, in training and on the published rows alike."""

import numpy as np

from shardsage.features.labels import Labels
from shardsage.store.native import Array

MAIN_METRIC = {"classes": "accuracy", "multilabel": "micro_f1", "regression": "rmse"}


def main_score(labels: Labels, logits: Array, targets: Array) -> float:
    if labels.task == "classes":
        return float(np.mean(logits.argmax(axis=1) == targets))
    if labels.task == "regression":
        return float(labels.std * np.sqrt(np.mean(np.square(logits[:, 0] - targets, dtype=np.float64))))
    chosen = logits > 0
    return float(2 * np.sum(chosen & (targets > 0)) / max(1, int(chosen.sum()) + int(targets.sum())))


def merit(metric: str, score: float) -> float:
    """A score turned so that higher is better."""
    return -score if metric in ("rmse", "loss") else score
