"""The range of a column of times, and what that says of their unit."""

from dataclasses import dataclass

import numpy as np

from shardsage.store.native import Array

_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_FIRST_DATE, _LAST_DATE = 1e8, 1e10  # in seconds since 1970: the years 1973 and 2286
_NEAR = 3 * 365 * 86_400
_FAR = 30  # as a factor; dates such as 20240131 are 85 times below their seconds


@dataclass(frozen=True)
class Span:
    """Most of a column's times, as they are stored."""

    where: str
    first: float
    last: float
    holds_dates: bool  # by the column's type

    @staticmethod
    def of(where: str, times: Array, holds_dates: bool = False) -> "Span | None":
        """Without the extremes, where 0 or 9999-12-31 may stand for an unknown time."""
        if not len(times := times[np.isfinite(times)]):
            return None
        first, last = np.quantile(times, [0.1, 0.9], method="nearest").tolist()
        return Span(where, first, last, holds_dates)

    @property
    def unit(self) -> int | None:
        """The place in _UNITS under which the times are dates of our age."""
        fitting = (i for i in range(len(_UNITS)) if _FIRST_DATE <= self.last / 1000**i < _LAST_DATE)
        return 0 if self.holds_dates else next(fitting, None)

    def meets(self, other: "Span", scale: float = 1, margin: float = 0) -> bool:
        return other.first / scale <= self.last + margin and self.first <= other.last / scale + margin

    def contradicts(self, other: "Span") -> bool:
        """Beyond doubt: questions may well lie long after the last edge."""
        if self.unit is None or self.unit == other.unit or self.meets(other):
            return False
        if self.holds_dates:
            return True
        if other.unit is None:  # a single value may stand for "always" or "never"
            return self.last > self.first > _FAR * other.last > _FAR * other.first
        return self.meets(other, 1000 ** (other.unit - self.unit), _NEAR * 1000**self.unit)

    def __str__(self) -> str:
        if self.holds_dates:
            return f"{self.where} holds dates"
        unit = "numbers" if self.unit is None else f"{_UNITS[self.unit]} since 1970"
        return f"{self.where} holds {unit}, such as {self.last:.15g}"
