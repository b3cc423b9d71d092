"""A linear model on fixed vectors: logistic regression, or ridge regression for a quantity."""

import threading
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from shardsage.features.labels import NO_CHANCE
from shardsage.job.tables import LabelKind
from shardsage.store.native import Array
from shardsage.tasks.labels.metrics import LabelMetrics
from shardsage.tasks.labels.samples import MAX_LINEAR, Sample
from shardsage.tasks.losses import label_loss

_PENALTIES = (100.0, 10.0, 1.0, 0.1)  # 1 / C, strongest first, as each fit starts from the one before
_ITERATIONS = 40
_HISTORY_VALUES = 1 << 23  # L-BFGS keeps two copies of the weights for each step that it remembers
_AMPLE = 50  # rows for each input, with which the penalty hardly matters
_limiting = threading.Lock()  # the limit is the whole process's


def fit_probe(
    metrics: LabelMetrics, table: Array, fitted: Sample, tried_table: Array, tried: Sample
) -> Callable[[Array], Array]:
    """Returns the function from a table's rows to logits. `tried` chooses the L2 penalty where it matters."""
    table, fitted = table[:MAX_LINEAR], fitted[:MAX_LINEAR]
    labels, center = metrics.labels, table.mean(axis=0)
    spread, shift = float(np.sqrt(np.mean(np.square(table - center)))) or 1.0, fitted.shift(labels.outputs)

    def prepared(vectors: Array) -> torch.Tensor:
        return torch.from_numpy((vectors - center) / spread)

    inputs, (outputs, targets) = prepared(table), _occurring(labels.task, fitted.targets)
    found = np.zeros((len(outputs), inputs.shape[1] + 1))  # each output's weights, and its bias
    heads = len(outputs) if labels.task == "multilabel" else 1  # the loss is their mean

    def logits(weights: torch.Tensor, vectors: Array) -> Array:
        out = np.full((len(vectors), labels.outputs + 1), NO_CHANCE, np.float32)  # the last takes class −1
        out[:, outputs] = torch.addmm(weights[:, -1], prepared(vectors), weights[:, :-1].T).numpy()
        return out[:, :-1] + shift

    def loss(flat: Array, penalty: float) -> tuple[float, Array]:
        weights = torch.tensor(flat.reshape(found.shape), dtype=torch.float32, requires_grad=True)
        data = label_loss(labels.task, torch.addmm(weights[:, -1], inputs, weights[:, :-1].T), targets)
        total = (heads * data + penalty / 2 * weights[:, :-1].square().sum()) / len(inputs)
        return total.item(), torch.autograd.grad(total, weights)[0].double().numpy().ravel()

    def fit(penalty: float, iterations: int = _ITERATIONS) -> Callable[[Array], Array]:
        options = {"maxiter": iterations, "maxcor": int(np.clip(_HISTORY_VALUES // found.size, 1, iterations))}
        with _limiting, threadpool_limits(1, "blas"):  # whose threads would compete with torch's
            found.flat = minimize(loss, found.ravel(), penalty, "L-BFGS-B", jac=True, options=options).x
        return partial(logits, torch.from_numpy(found).float())

    if not len(tried) or len(inputs) >= _AMPLE * inputs.shape[1]:
        return fit(1.0, 2 * _ITERATIONS)
    scored = ((tried.merit(metrics, probe(tried_table)), probe) for probe in map(fit, _PENALTIES))
    best = next(scored)
    for other in scored:
        if other[0] < best[0]:  # weaker penalties would only overfit more
            break
        best = max(best, other, key=itemgetter(0))
    return best[1]


def _occurring(task: LabelKind, targets: Array) -> tuple[Array, Array]:
    """The outputs that some target has, and the targets among those. Of 20,000, a sample shows few."""
    if task == "classes":
        return np.unique(targets, return_inverse=True)
    if task == "regression":
        return np.zeros(1, np.int64), targets
    outputs = np.union1d(0, np.flatnonzero(targets.any(axis=0)))
    return outputs, targets[:, outputs]
