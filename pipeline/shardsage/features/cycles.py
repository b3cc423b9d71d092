"""A question's time of day, week and year, as inputs of its head."""

import math

import numpy as np

from shardsage.features.encoders import PERIODS
from shardsage.features.spans import Span
from shardsage.store.native import Array

_FEWEST_TURNS = 2  # within fewer, a season cannot be told from a trend
_ALL_ALIKE = 0.99  # the length of the phases' mean, as points on a circle


def fit_cycles(times: Array) -> list[float]:
    """The periods, in the times' own unit, that these go round repeatedly."""
    span = Span.of("", times := times[np.isfinite(times)])
    if not span:
        return []
    periods = (PERIODS * 1000 ** (span.unit or 0)).tolist()
    return [
        period
        for period in periods
        if span.last - span.first >= _FEWEST_TURNS * period
        and np.hypot(*phases([period], times).mean(axis=0)) < _ALL_ALIKE
    ]


def phases(periods: list[float], times: Array) -> Array:
    """float32 [times, 2 · periods]: a point on a circle for each, or without a time its centre."""
    known = np.isfinite(times)[:, None]
    angles = 2 * math.pi * np.where(known, times[:, None], 0) / np.array(periods)
    return (known * np.hstack([np.sin(angles), np.cos(angles)])).astype(np.float32)
