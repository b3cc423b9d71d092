"""How one feature column becomes part of the input row. Each is fitted once, and saved with the model."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.sentences import Sentences
from shardsage.features.words import MAX_TERMS, Terms, WordKind, Words, guess_kind
from shardsage.storage.records import Record
from shardsage.store.files import as_numpy
from shardsage.store.native import HALF, Array, kernel, narrow, widen
from shardsage.store.snapshot import Holds, LabelSet, NodeType, Relation

MAX_QUANTILED = 100  # elements of a column; a longer vector is an embedding or a bag of words
_FIT_ROWS, _FIT_VALUES = 20_000, 1 << 24
_LINEAR_RANGE = 3.0  # beyond this many scales from the centre, values grow as a logarithm
PERIODS = 86_400 * np.array([1, 7, 365.2425])


class Scaling(Record):
    """(value − center) / scale for each element of a column of numbers or times. A missing value gives 0."""

    center: list[float]
    scale: list[float]
    flags_missing: bool = False
    """Whether one more input says that the value is missing."""
    is_time: bool = False
    """Whether six more give the time of day, week and year as points on circles."""
    knots: list[list[float]] = []
    """If given, each element's rising quantiles. In place of its scaled value, it then has an input for each
    interval between two, which rises across that interval and is flat elsewhere (Gorishniy et al., 2022)."""

    @staticmethod
    def fit(column: pa.Array, *, is_time: bool = False, quantiles: int | None = None) -> "Scaling":
        """Median and spread, which outliers do not move. Flags and mostly-zero elements keep their zeros.

        With `quantiles`, an element gets up to so many intervals, which hold fewer rows towards the tails.
        """
        sample = as_numpy(column)
        sample = sample[~np.isnan(sample[:, 0])].astype(np.float64).clip(-1e300, 1e300)  # spreads stay finite
        facts = {"flags_missing": len(sample) < len(column), "is_time": is_time}
        if not len(sample):  # nothing can be learned of its values, so later ones count as zero
            return Scaling(center=[0.0] * sample.shape[1], scale=[1e300] * sample.shape[1], is_time=is_time)
        low, median, high = np.percentile(sample, [25, 50, 75], axis=0)
        flags = ((sample == 0) | (sample == sample.max(axis=0))).all(axis=0) & (sample == 0).any(axis=0)
        center = np.where(((sample != 0).mean(axis=0) > 0.5) & ~flags, median, 0)
        distances = np.sort(np.abs(sample - center), axis=0)
        moved = (distances > 0).sum(axis=0)
        typical = distances[len(sample) - 1 - moved // 2, np.arange(sample.shape[1])]  # median of the nonzero
        scale = np.where((center != 0) & (high > low), (high - low) / 1.349, typical)
        # An element that never varied in training is given the scale of its neighbours in the vector.
        scale[scale == 0] = np.median(scale[scale > 0]) if scale.any() else 1
        knots = []
        if quantiles and not is_time and len(center) <= MAX_QUANTILED:
            levels = np.sin(np.linspace(0, math.pi / 2, quantiles + 1)) ** 2
            knots = [np.unique(own).tolist() for own in np.quantile(sample, levels, axis=0, method="nearest").T]
        return Scaling(center=center.tolist(), scale=scale.tolist(), knots=knots, **facts)

    @property
    def _value_width(self) -> int:
        return sum(max(1, len(own) - 1) for own in self.knots) or len(self.center)

    @property
    def width(self) -> int:
        return self._value_width + self.flags_missing + 2 * len(PERIODS) * self.is_time

    def reads(self, holds: Holds) -> bool:
        return holds == ("time" if self.is_time else "numbers")

    def encode(self, column: pa.Array, out: Array, start: int) -> None:
        """Fill `width` columns of the float16 matrix `out`."""
        values = as_numpy(column)
        stored = values.view(HALF) if values.dtype == np.float16 else values
        if self.knots:
            _intervals_into(stored, self._intervals(), out.view(HALF), start)
        else:
            _scale_into(stored, np.array(self.center), 1 / np.array(self.scale), out.view(HALF), start)
        start += self._value_width
        if self.flags_missing:
            out[:, start] = np.isnan(values[:, 0])
        if self.is_time:
            circles = phases(PERIODS, values[:, 0])
            out[:, start + self.flags_missing :][:, : circles.shape[1]] = circles / 2

    def _intervals(self) -> tuple[Array, ...]:
        """For each input: its element, its interval's ends, and the origin and factor of a value within those.

        The element's centre gives zeros, and all its inputs together vary about as much as one scaled value.
        """
        knots = [own if len(own) > 1 else own * 2 for own in self.knots]
        counts = np.array([len(own) - 1 for own in knots])
        elements, gains = np.repeat(np.arange(len(knots)), counts), np.minimum(1, 2 / np.sqrt(counts))
        low, high = (np.concatenate([own[part] for own in knots]) for part in (slice(-1), slice(1, None)))
        factor = gains[elements] / np.maximum(high - low, 1e-300)
        return elements, low, high, np.clip(np.array(self.center)[elements], low, high), factor


def phases(periods: list[float] | Array, times: Array) -> Array:
    """[times, 2 · periods]: a point on a circle for each, or without a time its centre."""
    known = np.isfinite(times)[:, None]
    angles = 2 * math.pi * np.where(known, times[:, None], 0) / np.array(periods)
    return known * np.hstack([np.sin(angles), np.cos(angles)])


@kernel
def _intervals_into(values: Array, intervals: tuple[Array, ...], out: Array, start: int) -> None:
    elements, low, high, origin, factor = intervals
    for i in range(len(values)):
        source, row = values[i], out[i, start:]
        for j in range(len(elements)):
            value = widen(source[elements[j]])
            z = 0.0 if np.isnan(value) else (min(max(value, low[j]), high[j]) - origin[j]) * factor[j]
            row[j] = narrow(np.float32(z), out)


@kernel
def _scale_into(values: Array, center: Array, factor: Array, out: Array, start: int) -> None:
    for i in range(len(values)):
        source, row, beyond = values[i], out[i, start:], False
        for j in range(len(center)):  # without branches, so that it vectorises
            z = (widen(source[j]) - center[j]) * factor[j]
            row[j] = narrow(np.float32(z), out)
            beyond |= not abs(z) <= _LINEAR_RANGE
        for j in range(len(center) if beyond else 0):
            z = (widen(source[j]) - center[j]) * factor[j]
            if np.isnan(z):
                row[j] = 0
            elif abs(z) > _LINEAR_RANGE:
                z = np.sign(z) * (_LINEAR_RANGE + np.log1p(min(abs(z), 1e300) - _LINEAR_RANGE))
                row[j] = narrow(np.float32(z), out)


Dense = Scaling | Sentences  # these `encode`; the others give `entries`
Encoder = Dense | Terms | Words


def entries_of(encoder: Encoder, column: pa.Array) -> tuple[Array, Array, Array]:
    """The row, position and value of each input that is not zero."""
    if not isinstance(encoder, Dense):
        return encoder.entries(column)
    encoder.encode(column, dense := np.zeros((len(column), encoder.width), np.float16), 0)
    cells = np.flatnonzero(dense.view(HALF) << 1 != 0)  # NumPy compares float16 slowly
    return *np.divmod(cells, encoder.width), dense.ravel()[cells]


def rows_to_fit(stored: NodeType | Relation | LabelSet) -> int:
    """The size of the sample that a table's encoders are fitted on."""
    return min(_FIT_ROWS, _FIT_VALUES // sum(stored.features.values()))


def fit_encoder(
    sample: pa.Array,
    holds: Holds | None,
    kind: str | None,
    terms: int = MAX_TERMS,
    *,
    quantiles: int | None = None,
) -> Encoder:
    """`kind` is the job's, if it names one. A text gets at most `terms` inputs, and a number `quantiles`."""
    if holds != "words":
        return Scaling.fit(sample, is_time=holds == "time", quantiles=quantiles)
    kind = kind or guess_kind(sample)
    return Terms.commonest(sample, terms) if kind == "text" else Words.fit(sample, cast(WordKind, kind))


def check_columns(key: str, trained: Mapping[str, Encoder], stored: NodeType | Relation | LabelSet) -> None:
    """Refuse feature columns that differ from those that the encoders were fitted on."""
    widths, forms = stored.features, stored.forms
    problems = [f"'{name}' is missing" for name in trained if name not in widths]
    for name, width in widths.items():
        if name not in trained:
            problems.append(f"the model was trained without '{name}'")
        elif not (encoder := trained[name]).reads(holds := forms.get(name, "numbers")):
            problems.append(f"'{name}' holds {holds}, unlike in training (`kinds` settles how text is read)")
        elif isinstance(encoder, Scaling) and width != len(encoder.center):
            problems.append(f"'{name}' has {width} values where the model expects {len(encoder.center)}")
    if problems:
        raise JobError(
            f"{key}.features do not match the model: {'; '.join(problems)}. "
            "Supply the model's features, or train a new model."
        )
