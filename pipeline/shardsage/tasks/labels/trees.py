"""Boosted trees on a flat table, within a fixed amount of work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardsage.features.labels import NO_CHANCE, Labels
from shardsage.store.native import Array
from shardsage.tasks.labels.metrics import LabelMetrics
from shardsage.tasks.labels.samples import Sample

MAX_OUTPUTS = 16  # each takes its own tree in every round, and more would leave too little work for any
_WORK, _TREE_ROWS = (
    5e8,
    2_000,
)  # trees · columns · rows, of all fits; a tree itself takes as long as so many rows
_TREES, _ROUNDS, _COLUMNS = (100, 300), (20, 150), (64, 512)  # the bounds of one fit
_ROWS = 100_000  # of one round's trees together
_DEPTHS, _FEWEST_TUNED = (4, 2, 7), 1_000
_FEWEST = 25  # rows for each output
_SHRINKAGE = 9  # rounds · learning rate


@dataclass(frozen=True)
class Trees:
    logits: Callable[[Array], Array]
    settings: dict[str, Any]


def telling_columns(labels: Labels, table: Array, targets: Array, most: int) -> Array:
    """Rising: the `most` that correlate best with the commonest labels, of those that vary."""
    varying = np.flatnonzero(np.ptp(table, axis=0))
    if len(varying) <= most:
        return varying
    wanted = targets.reshape(len(targets), -1)
    if labels.task == "classes":
        values, counts = np.unique(targets, return_counts=True)
        wanted = wanted == values[np.argsort(-counts, kind="stable")[:MAX_OUTPUTS]]
    elif labels.task == "multilabel":
        wanted = wanted[:, np.argsort(-wanted.sum(axis=0, dtype=int), kind="stable")[:MAX_OUTPUTS]]
    wanted = ((wanted - wanted.mean(axis=0)) / np.maximum(wanted.std(axis=0), 1e-12)).astype(np.float32)
    shares = np.square(wanted.T @ table).sum(axis=0)[varying] / np.maximum(table.var(axis=0)[varying], 1e-30)
    return np.sort(varying[np.argsort(-shares, kind="stable")[:most]])


def fit_trees(
    metrics: LabelMetrics, table: Array, fitted: Sample, tried_table: Array, tried: Sample
) -> Trees | None:
    """`tried` chooses the rounds, and the depth if work is left.

    None where trees are no rival: with too many outputs, no column that varies, or a few examples of each class
    among more columns than rows.
    """
    labels = metrics.labels
    outputs = 1 if labels.is_binary else labels.outputs
    if outputs > MAX_OUTPUTS or len(table) < min(_FEWEST * outputs, table.shape[1]):
        return None
    table, fitted = table[: _ROWS // outputs], fitted[: _ROWS // outputs]
    rounds = int(np.clip(np.clip(len(table), *_TREES) // outputs, *_ROUNDS))
    work = rounds * outputs * (len(table) + _TREE_ROWS)
    most = int(np.clip(min(_WORK // work, len(table)), *_COLUMNS))
    if not len(columns := telling_columns(labels, table, fitted.targets, most)):
        return None
    train, val = (table[:, columns], fitted), (tried_table[:, columns], tried)

    def fit(depth: int) -> Trees:
        options = {
            "max_depth": depth,
            "max_iter": rounds,
            "learning_rate": min(0.3, _SHRINKAGE / rounds),
            "min_samples_leaf": int(np.clip(len(table) // (_FEWEST * outputs), 2, 20)),
        }
        logits, taken = _boosted(labels, train, val, options)
        settings = {"rows": len(table), "columns": len(columns), "depth": depth, "rounds": taken}
        return Trees(lambda rows: logits(rows[:, columns]), settings)

    fits = int(_WORK // (work * len(columns)))
    if fits < 2 or outputs > 1 or len(table) < _FEWEST_TUNED or not len(tried):
        return fit(_DEPTHS[0])
    return max(map(fit, _DEPTHS[:fits]), key=lambda own: tried.merit(metrics, own.logits(tried_table)))


def _boosted(
    labels: Labels, train: tuple[Array, Sample], val: tuple[Array, Sample], options: dict[str, Any]
) -> tuple[Callable[[Array], Array], int]:
    """The function from rows to logits, and the most rounds that an output took."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    (table, fitted), (tried_table, tried) = train, val
    is_quantity, shift = labels.task == "regression", fitted.shift(labels.outputs)
    weights = np.ones(len(tried)) if tried.weights is None else tried.weights
    if labels.task == "classes":
        weights = weights / np.exp(shift[tried.targets])  # as if thinned like the training rows

    def fit(targets: Array, tried_targets: Array) -> Any:
        kind = HistGradientBoostingRegressor if is_quantity else HistGradientBoostingClassifier
        known = np.isin(tried_targets, targets) | is_quantity
        held_out = {
            "X_val": tried_table[known],
            "y_val": tried_targets[known],
            "sample_weight_val": weights[known],
        }
        shared = {"max_bins": 63, "max_features": 0.3, "l2_regularization": 1.0, "tol": 1e-4, "random_state": 0}
        model = kind(early_stopping=bool(known.any()), n_iter_no_change=15, **shared, **options)
        return model.fit(table, targets, **(held_out if known.any() else {}))

    each = zip(np.atleast_2d(fitted.targets.T), np.atleast_2d(tried.targets.T), strict=True)
    models = [fit(*targets) for targets in each]  # one, but for several labels

    def logits(rows: Array) -> Array:
        if is_quantity:
            return models[0].predict(rows)[:, None].astype(np.float32)
        if labels.task == "multilabel":
            return np.stack([own.decision_function(rows) for own in models], axis=1, dtype=np.float32)
        out = np.full((len(rows), labels.outputs + 1), NO_CHANCE, np.float32)  # the last takes class −1
        found, classes = models[0].decision_function(rows), models[0].classes_
        out[:, classes] = found if len(classes) > 2 else np.stack([0 * found, found], axis=1)[:, : len(classes)]
        return out[:, :-1] + shift

    return logits, max(own.n_iter_ for own in models)
