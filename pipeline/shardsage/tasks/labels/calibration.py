"""Platt scaling: the factor and offset under which a head's log-odds match how often the label is true."""

import numpy as np

from shardsage.store.native import Array

_FACTOR_SPREAD, _OFFSET_SPREAD = 0.5, 2.0  # of a prior around no change, which a few rows do not outweigh
_LEAST_FACTOR = 0.01  # above zero, so that the ranking stays
_STEPS = 25
_DOUBT = 2  # how many variances of the rows' base rate its squared distance from training's has to exceed


def platt(odds: Array, truth: Array, weights: Array, usual: float | None = None) -> tuple[float, float]:
    """Logistic regression of `truth` on the log-odds by Newton's method, from the base rate.

    `usual` is the log-odds of a rare label's base rate in training. A few rare rows tell a rate poorly, so
    theirs counts only as far as it differs from that by more than chance (James and Stein's shrinkage).
    """
    if truth.all() or not truth.any():
        return 1.0, 0.0
    center, rate = np.average(odds, weights=weights), np.average(truth, weights=weights)
    inputs = np.column_stack([odds - center, np.ones(len(odds))]).astype(np.float64)
    unchanged, precision = np.array([1, center]), np.diag([_FACTOR_SPREAD**-2, _OFFSET_SPREAD**-2])

    def cost(line: Array) -> float:
        losses = np.logaddexp(0, np.where(truth, -1, 1) * (inputs @ line))
        return float(weights @ losses + (line - unchanged) @ precision @ (line - unchanged) / 2)

    line = flat = np.array([_LEAST_FACTOR, np.log(rate / (1 - rate))])
    for _ in range(_STEPS):
        chances = (1 + np.tanh(inputs @ line / 2)) / 2
        slope = (weights * (chances - truth)) @ inputs + precision @ (line - unchanged)
        step = np.linalg.solve((inputs.T * (weights * chances * (1 - chances))) @ inputs + precision, slope)
        before = cost(line)
        while np.abs(step).max() > 1e-6 and cost(line - step) > before:
            step /= 2
        line = line - step
        if np.abs(step).max() <= 1e-6:
            break
    factor, middle = line if line[0] > _LEAST_FACTOR else flat
    if usual is not None and (gap := flat[1] - usual):
        middle -= gap * min(1, _DOUBT * (1 / truth.sum() + 1 / (~truth).sum()) / gap**2)
    return float(factor), float(middle - factor * center)
