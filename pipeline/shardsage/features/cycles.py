"""A question's time of day, week and year, as inputs of its head."""

import numpy as np

from shardsage.features.encoders import PERIODS, phases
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
