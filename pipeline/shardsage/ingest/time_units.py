"""Questions and graph need one unit of time, or a question would see all of its future or none of its past."""

from dataclasses import dataclass
from functools import partial
from itertools import permutations

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.ingest.plan import Plan
from shardsage.job import Job
from shardsage.runtime.executor import Executor
from shardsage.store.files import Table, as_numpy
from shardsage.store.native import Array
from shardsage.store.placement import map_parts
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Layout

_SAMPLED = 64  # times of one table in one part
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


def check_spans(*spans: Span | None) -> None:
    for one, other in permutations(filter(None, spans), 2):
        if one.contradicts(other):
            raise JobError(
                f"The times cannot be compared: {other}, but {one}. Give all one unit. "
                "Beside dates, a number counts seconds since 1970."
            )


def check_time_units(job: Job, plan: Plan, layout: Layout, executor: Executor) -> None:
    """Of the tables that `layout` holds by now."""
    if not job.has_dated_questions:
        return
    stored = {f"nodes.{name}": (layout.nodes, name) for name in job.nodes}
    stored |= {own.key: (layout.edges(own.name), own.dst.name) for own, _ in plan.edges}
    stored |= {own.key: (layout.labels(own.name), own.ends[0][1].name) for own, _ in plan.labels}
    dated = {key: own for key, own in stored.items() if job.tables[key].timestamp}
    found = map_parts(executor, "checking times", partial(_sample, dated), layout, layout.parts)
    check_spans(
        *(
            Span.of(
                f"{key}: column '{(column := str(job.tables[key].timestamp))}'",
                np.concatenate([own[key] for own in found if key in own]),
                pa.types.is_temporal(plan.surveys[key].types[column]),
            )
            for key in dated
        )
    )


def _sample(tables: dict[str, tuple[Table, str]], reader: Reader, part: int) -> dict[str, Array]:
    here = (key for key, (_, node_type) in tables.items() if node_type == reader.layout.type_of(part))
    columns = {key: as_numpy(tables[key][0].read(part)["time"]) for key in here}
    return {key: times[:: 1 + len(times) // _SAMPLED].copy() for key, times in columns.items()}
