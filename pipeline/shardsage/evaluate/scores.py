"""The metrics that fit a task."""

import numpy as np
from sklearn import metrics

from shardsage.features.labels import Labels
from shardsage.store.native import Array
from shardsage.tasks.metrics import MAIN_METRIC, main_score


def label_scores(labels: Labels, logits: Array, targets: Array) -> dict[str, float]:
    scores = {MAIN_METRIC[labels.task]: main_score(labels, logits, targets)}
    if labels.task == "regression":
        scores["mae"] = labels.std * metrics.mean_absolute_error(targets, logits[:, 0])
        return scores
    if labels.task == "classes":
        chosen = logits.argmax(axis=1)
        scores["micro_f1"] = scores["accuracy"]
        truth = targets[:, None] == np.arange(labels.outputs)
        odds = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    else:
        chosen, truth, odds = logits > 0, targets > 0, logits
    scores["macro_f1"] = float(metrics.f1_score(targets, chosen, average="macro", zero_division=0))
    if (mixed := truth.any(axis=0) & ~truth.all(axis=0)).any():  # one against the rest, averaged
        scores["roc_auc"] = float(metrics.roc_auc_score(truth[:, mixed].squeeze(), odds[:, mixed].squeeze()))
    return scores


def neighbor_auc(nodes: Array, neighbors: Array, strangers: Array) -> float:
    """How often a node's cosine with a neighbour is above its cosine with a random node."""
    near, far = (1 - metrics.pairwise.paired_cosine_distances(nodes, other) for other in (neighbors, strangers))
    return float(metrics.roc_auc_score(np.repeat([1, 0], len(nodes)), np.concatenate([near, far])))
