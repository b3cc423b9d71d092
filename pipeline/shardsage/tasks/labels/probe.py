"""A linear model on fixed vectors: logistic regression, or ridge regression for a quantity."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from shardsage.features.labels import NO_CHANCE
from shardsage.job.tables import LabelKind
from shardsage.store.native import Array
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.losses import label_loss
from shardsage.tasks.scoring import merit

_PENALTIES = (100.0, 10.0, 1.0, 0.1)  # 1 / C, strongest first, as each fit starts from the one before
_ITERATIONS = 40
_HISTORY_VALUES = 1 << 24  # L-BFGS keeps two copies of the weights for each step that it remembers
_AMPLE = 50  # rows for each input, with which the penalty hardly matters

Sample = tuple[Array, Array]  # vectors and targets


def fit_probe(metrics: LabelMetrics, train: Sample, val: Sample) -> Callable[[Array], Array]:
    """Returns the function from vectors to logits. `val` chooses the L2 penalty where it matters."""
    labels, center = metrics.labels, train[0].mean(axis=0)
    spread = float(np.sqrt(np.mean(np.square(train[0] - center)))) or 1.0

    def prepared(vectors: Array) -> torch.Tensor:
        return torch.from_numpy((vectors - center) / spread)

    inputs, (outputs, targets) = prepared(train[0]), _occurring(labels.task, train[1])
    weight = torch.zeros(len(outputs), inputs.shape[1], requires_grad=True)
    bias = torch.zeros(len(outputs), requires_grad=True)
    heads = len(outputs) if labels.task == "multilabel" else 1  # the loss is their mean

    def logits(weight: torch.Tensor, bias: torch.Tensor, vectors: Array) -> Array:
        out = np.full((len(vectors), labels.outputs + 1), NO_CHANCE, np.float32)  # the last takes class −1
        out[:, outputs] = torch.nn.functional.linear(prepared(vectors), weight, bias).numpy()
        return out[:, :-1]

    def fit(penalty: float, iterations: int = _ITERATIONS) -> Callable[[Array], Array]:
        history = int(np.clip(_HISTORY_VALUES // weight.numel(), 1, iterations))
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=iterations, history_size=history, line_search_fn="strong_wolfe"
        )

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            data = heads * label_loss(labels.task, torch.addmm(bias, inputs, weight.T), targets)
            total = (data + penalty / 2 * weight.square().sum()) / len(inputs)
            total.backward()
            return total

        optimizer.step(loss)
        return partial(logits, weight.detach().clone(), bias.detach().clone())

    def validated(probe: Callable[[Array], Array]) -> float:
        score = Predictions(metrics, probe(val[0]), val[1]).metric(metrics.main, np.arange(len(val[0])))
        return merit(metrics.main, score)

    if not len(val[0]) or len(inputs) >= _AMPLE * inputs.shape[1]:
        return fit(1.0, 2 * _ITERATIONS)
    return max(map(fit, _PENALTIES), key=validated)


def _occurring(task: LabelKind, targets: Array) -> tuple[Array, Array]:
    """The outputs that some target has, and the targets among those. Of 20,000, a sample shows few."""
    if task == "classes":
        return np.unique(targets, return_inverse=True)
    if task == "regression":
        return np.zeros(1, np.int64), targets
    outputs = np.union1d(0, np.flatnonzero(targets.any(axis=0)))
    return outputs, targets[:, outputs]
