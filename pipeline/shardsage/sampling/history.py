"""A node's history before a time limit: its newest events, and how many it had in several recent windows."""

from dataclasses import dataclass

import numpy as np

from shardsage.store import ids
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.native import Array

WINDOWS = 4.0 ** -np.arange(5)  # in units of the clock
ACTIVITY = 2 + len(WINDOWS)
TEMPERATURE = 0.25  # at which the layer starts with scores that are logs of recent rates


def smooth_width(dim: int) -> int:
    """Of the first of an id vector's two pieces."""
    return dim // 8


@dataclass(frozen=True)
class Clock:
    """Tells time by how much has happened in the whole log, which no night, unit or stray date upsets."""

    ticks: Array  # float64, rising: the times of a fixed share of the events
    unit: int  # the ticks that training saw

    def ages(self, times: Array, limit: float) -> Array:
        """The ticks between each time and the limit, in units. NaN without a time."""
        passed = np.searchsorted(self.ticks, limit) - np.searchsorted(self.ticks, times, side="right")
        return np.where(np.isnan(times), np.nan, passed / self.unit)

    def windows(self, limit: float) -> tuple[Array, Array]:
        """When each window starts, and what scales a count in it if ties or the log's start alter its size."""
        now, sizes = np.searchsorted(self.ticks, limit), np.ceil(self.unit * WINDOWS).astype(np.int64)
        starts = np.array([self.ticks[now - size] if size <= now else -np.inf for size in sizes])
        return starts, sizes / np.maximum(now - np.searchsorted(self.ticks, starts), 1)


@dataclass(frozen=True)
class History:
    clock: Clock
    numbers: Array  # int64 [parts, relations]: as in Block.relations; MISSING if the part's nodes have none
    listed: Array  # bool [parts, relations]: whether the other end has inputs. If not, events are only counted
    roles: Array  # int64 [parts]: 1 for the items, and -1 for any other type
    limit: float = np.inf  # events from this time on are not there

    @property
    def bounds(self) -> Array:
        """The times to search each node's events for."""
        return np.append(self.clock.windows(self.limit)[0], self.limit)

    def activity(self, parts: Array, counts: Array) -> Array:
        """float32 [nodes, 2 · relations, ACTIVITY], from `counts` of all events and of those in each window.

        The logs of the counts follow the node's role, which is spread over the relations that it can have.
        """
        numbers, scales = self.numbers[parts], np.append(1, self.clock.windows(self.limit)[1])
        nodes, relations = np.nonzero(has := numbers != ids.MISSING)
        shares = self.roles[parts] / np.maximum(has.sum(axis=1), 1)
        out = np.zeros((len(parts), 2 * numbers.shape[1], ACTIVITY), np.float32)
        values = np.column_stack([shares[nodes], np.log1p(counts[nodes, relations] * scales)])
        out[nodes, numbers[nodes, relations]] = values
        return out

    def newest(self, parts: Array, places: Array, fanout: int) -> CSR:
        """The rows of up to `fanout` events in each relation. `places` are from the search for `bounds`."""
        stops = places[:, :, -1]
        taken = np.minimum(stops - places[:, :, 0], fanout) * self.listed[parts]
        offsets = offsets_of(taken.ravel())
        rows = np.arange(offsets[-1]) + np.repeat(stops.ravel() - offsets[1:], taken.ravel())
        return CSR(offsets[:: taken.shape[1]].copy(), rows)
