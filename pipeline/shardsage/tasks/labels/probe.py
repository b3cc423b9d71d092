"""A linear model on fixed vectors: logistic regression, or ridge regression for a quantity."""

from collections.abc import Callable

import numpy as np
import torch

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

    inputs, targets = prepared(train[0]), train[1]
    weight = torch.zeros(labels.outputs, inputs.shape[1], requires_grad=True)
    bias = torch.zeros(labels.outputs, requires_grad=True)
    heads = labels.outputs if labels.task == "multilabel" else 1  # the loss is their mean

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
        fitted = weight.detach().clone(), bias.detach().clone()
        return lambda vectors: torch.nn.functional.linear(prepared(vectors), *fitted).numpy()

    def validated(probe: Callable[[Array], Array]) -> float:
        score = Predictions(metrics, probe(val[0]), val[1]).metric(metrics.main, np.arange(len(val[0])))
        return merit(metrics.main, score)

    if not len(val[0]) or len(inputs) >= _AMPLE * inputs.shape[1]:
        return fit(1.0, 2 * _ITERATIONS)
    return max(map(fit, _PENALTIES), key=validated)
