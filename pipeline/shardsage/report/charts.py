"""Values as positions in a chart. The template draws them, and escapes every label."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shardsage.store.native import Array

WIDTH, HEIGHT = 460, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 14, 12, 42

Points = tuple[Sequence[float] | Array, Sequence[float] | Array]


@dataclass(frozen=True)
class Chart:
    title: str
    style: Literal["lines", "dots"]
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: dict[str, list[tuple[float, float]]]


def chart(
    title: str,
    series: Mapping[str, Points],
    x_label: str = "",
    *,
    style: Literal["lines", "dots"] = "lines",
    log: bool = False,
) -> Chart:
    """With `log`, the values are logarithms to base 10. Dots get no ticks."""
    xs, ys = (
        np.concatenate([np.asarray(points[axis], float) for points in series.values()]) for axis in (0, 1)
    )

    def across(values: Array) -> Array:
        return _scaled(values, xs, _LEFT if style == "lines" else _RIGHT, WIDTH - _RIGHT)

    def up(values: Array) -> Array:
        return _scaled(values, ys, HEIGHT - (_BOTTOM if style == "lines" else _TOP), _TOP)

    def ticks(along: Array) -> list[tuple[float, str]]:
        marks = _round_values(along, whole=log or bool((along == along.round()).all() and along is xs))
        places = (across if along is xs else up)(marks)
        return [(p, f"{10**m:,.0f}" if log else f"{m:g}") for p, m in zip(places.tolist(), marks, strict=True)]

    placed = {
        name: list(zip(across(np.asarray(x)).tolist(), up(np.asarray(y)).tolist(), strict=True))
        for name, (x, y) in series.items()
    }
    lined = style == "lines"
    return Chart(title, style, x_label, ticks(xs) * lined, ticks(ys) * lined, placed)


def _scaled(values: Array, everything: Array, start: float, stop: float) -> Array:
    share = (values - everything.min()) / span if (span := np.ptp(everything)) else np.full(len(values), 0.5)
    return np.round(start + share * (stop - start), 1)


def _round_values(values: Array, *, whole: bool) -> Array:
    if not (span := np.ptp(values)):
        return np.round(values[:1], 4)
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = max(next(unit * k for k in (1, 2, 5, 10) if span / (unit * k) <= 6), whole)
    return np.round(np.arange(math.ceil(values.min() / step), math.floor(values.max() / step) + 1) * step, 10)
