"""A node's date, such as the day that an account was opened, as its age at a question's time.

The date itself would mostly tell which era a question is from, and later questions lie beyond all those.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardsage.sampling.times import Frontier
from shardsage.store.ids import parts_of
from shardsage.store.native import BFLOAT, Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column

_FINEST = 1e-3  # of the training period: ages beyond this count by their logarithm
_TYPICAL = 0.1


def age_input(ages: Array) -> Array:
    """float32, from ages in training periods. Zero for a typical age, and for a missing one."""
    return np.nan_to_num((np.arcsinh(ages / _FINEST) - np.arcsinh(_TYPICAL / _FINEST)) / 3).astype(np.float32)


@dataclass(frozen=True)
class DateColumn:
    """A feature of one node type. The stored input rows hold its age at the graph's last time."""

    dates: Column
    position: int  # in the rows that the model gets
    period: float

    def put_ages(self, reader: Reader, frontier: Frontier, rows: Any) -> None:
        """Into the rows that have a time of their own. They are an array, or a tensor on a GPU."""
        assert frontier.times
        before = frontier.times.before
        own = np.flatnonzero(np.isin(parts_of(frontier.nodes), self.dates.table.parts) & np.isfinite(before))
        if not len(own):
            return
        values = age_input((before[own] - reader.gather(self.dates, frontier.nodes[own])[:, 0]) / self.period)
        if not isinstance(rows, np.ndarray):
            values = rows.new_tensor(values)
        elif rows.dtype == BFLOAT:
            values = values.view(np.int32) + (1 << 15) >> 16
        rows[own, self.position] = values
