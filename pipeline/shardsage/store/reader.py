"""The client that routes a request to the owners of its nodes: one call to each, all at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from shardsage import meter
from shardsage.errors import RunError
from shardsage.runtime.hosts import current_host_id
from shardsage.store import ids
from shardsage.store.actors import Owner, mapped_shards
from shardsage.store.csr import CSR, group_order, interleave
from shardsage.store.draws import ALL
from shardsage.store.native import Array
from shardsage.store.shard import Adjacency, Column, EventLists, Reducer, Shards
from shardsage.store.snapshot import Layout

T = TypeVar("T")


@dataclass(frozen=True)
class _Routes:
    local: Shards
    by_shard: Array  # int64 [shards]: an owner's index, or len(owners) for a shard mapped here
    only: int | None  # the route of all shards, if they share one


@dataclass(frozen=True)
class Reader:
    """Reads any node's data from any process. Small enough to send with every task."""

    layout: Layout
    owners: tuple[Owner, ...]  # shard s belongs to owners[s % len(owners)]
    remote: bool
    wave: str | None  # copies of this reader share their maps under this name. None where it is not copied

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.layout, self.owners, self.remote, self.wave)  # routes differ by host

    @cached_property
    def _routes(self) -> _Routes:
        by_shard = np.arange(self.layout.shards) % len(self.owners)
        held = np.array([self._maps(owner) for owner in self.owners])[by_shard]
        by_shard[held] = len(self.owners)
        only = int(by_shard[0]) if (by_shard == by_shard[0]).all() else None
        return _Routes(mapped_shards(held.tobytes(), self.wave) if self.wave else Shards(held), by_shard, only)

    def _maps(self, owner: Owner) -> bool:
        if owner.actor is None:
            return True
        return not self.remote and owner.host == current_host_id()

    def host_of(self, part: int) -> str:
        return self.owners[part % self.layout.shards % len(self.owners)].host

    @property
    def threads(self) -> int:
        """How many threads should read at once: more than one only hides the wait for actors."""
        return 1 if self._routes.only == len(self.owners) else 3

    @property
    def keys(self) -> Column:
        return Column(self.layout.nodes, "key")

    def near_shards(self, function: "Callable[[Reader], T]") -> T:
        """If one actor holds every shard, it runs the function: one call, in place of one for each read."""
        if self._routes.only in (None, len(self.owners)):
            return function(self)
        (owner,) = self.owners
        meter.add("remote_calls")
        there = Reader(self.layout, (Owner(owner.host, None),), False, self.wave)
        return _answers([owner.actor.run.remote(function, there)])[0]

    def look_up(self, node_type: str, keys: Array) -> Array:
        """Node numbers for keys; MISSING where there is no such node."""
        parts = ids.shards_of(keys, self.layout.shards) + self.layout.parts_of(node_type).start
        return self._rows("look_up", (parts, keys), self.keys, Column(self.layout.index, "start"), shift=0)

    def gather(self, column: Column, nodes: Array, dtype: type | None = None) -> Array:
        """The nodes' rows, as stored or in another float type."""
        return self._rows("gather", (nodes,), column, dtype)

    def degrees(self, adjacency: Adjacency, nodes: Array) -> Array:
        return self._rows("degrees", (nodes,), adjacency)

    def step(self, adjacency: Adjacency, nodes: Array, bits: Array) -> Array:
        """One step of a random walk from each node, decided by its 64 random bits."""
        return self._rows("step", (nodes, bits), adjacency)

    def search_events(
        self, lists: Adjacency, relation: Column, time: Column, nodes: Array, relations: int, bounds: Array
    ) -> Array:
        """Where each node's events of each relation start, and where they reach each of the times."""
        return self._rows("search_events", (nodes,), lists, relation, time, relations, bounds)

    def locate(self, cumulative: Column, parts: Array, values: Array) -> Array:
        return self._rows("locate", (parts, values), cumulative, shift=0)

    def sample(
        self, adjacency: Adjacency, nodes: Array, fanout: int = ALL, replace: bool = False, rng_key: Any = 0
    ) -> CSR:
        """Up to `fanout` neighbours of each node, a function of its key and the RNG key alone."""
        return self._lists("sample", (nodes,), adjacency, fanout, replace, int(rng_key))

    def sample_past(self, events: EventLists, nodes: Array, limits: Array, fanout: int, rng_key: Any) -> CSR:
        """Up to `fanout` of each relation's events before each node's limit. See `strata` for the weights."""
        return self._lists("sample_past", (nodes, limits), events, fanout, int(rng_key))

    def _lists(self, request: str, each: tuple[Array, ...], *shared: Any) -> CSR:
        pieces = self._scatter(request, each, shared, ids.ROW_BITS)
        return pieces[0][1] if len(pieces) == 1 else interleave(pieces, len(each[0]))

    def reduce(self, column: Column, lists: CSR, reducer: Reducer, dtype: type = np.float32) -> Array:
        """The mean or maximum of each list's rows. Owners reduce what they hold and send one row a target.

        Answers from several owners are joined in float32, whatever `dtype` asks for.
        """
        scales = lists.mean_scales()
        if self._routes.only is not None or not len(lists.nodes):
            return self._call([(self._any_route, (lists, scales, column, reducer, dtype))], "reduce")[0]
        routes = self._route(lists.nodes >> ids.ROW_BITS)
        calls, targets = [], []
        for route in np.flatnonzero(np.bincount(routes)):
            held = lists.where(routes == route)
            targets.append(present := np.flatnonzero(held.counts))
            held = held.take(np.append(held.offsets[present], len(held.nodes)), slice(None))
            calls.append((int(route), (held, scales[present], column, reducer, np.float32)))
        answers = self._call(calls, "reduce")
        out = np.zeros((len(lists), answers[0].shape[1]), np.float32)
        join = np.maximum if reducer == "max" else np.add
        for present, answer in zip(targets, answers, strict=True):
            out[present] = join(out[present], answer)
        return out

    @property
    def _any_route(self) -> int:
        return int(self._routes.by_shard.max())

    def _route(self, parts: Array) -> Array:
        return self._routes.by_shard[parts % self.layout.shards]

    def _rows(self, request: str, each: tuple[Array, ...], *shared: Any, shift: int = ids.ROW_BITS) -> Array:
        pieces = self._scatter(request, each, shared, shift)
        first = pieces[0][1]
        if len(pieces) == 1:
            return first
        out = np.empty((len(each[0]), *first.shape[1:]), first.dtype)
        for positions, answer in pieces:
            out[positions] = answer
        return out

    def _scatter(
        self, request: str, each: tuple[Array, ...], shared: tuple[Any, ...], shift: int
    ) -> list[tuple[Any, Any]]:
        """Split the arrays in `each` by the owner of part `each[0] >> shift`; give (positions, answer)s."""
        if self._routes.only is not None or not len(each[0]):
            return [(None, self._call([(self._any_route, (*each, *shared))], request)[0])]
        order, bounds = group_order(self._route(each[0] >> shift), len(self.owners) + 1)
        groups = {
            int(route): order[bounds[route] : bounds[route + 1]] for route in np.flatnonzero(np.diff(bounds))
        }
        calls = [(route, (*(array[group] for array in each), *shared)) for route, group in groups.items()]
        return list(zip(groups.values(), self._call(calls, request), strict=True))

    def _call(self, calls: Sequence[tuple[int, tuple[Any, ...]]], request: str) -> list[Any]:
        """Routes rise, so the local share comes last and runs while the actors work."""
        pending, local = [], []
        for route, arguments in calls:
            if route < len(self.owners):
                pending.append(self.owners[route].actor.answer.remote(self.wave, request, *arguments))
                meter.add("remote_calls")
                meter.add("remote_bytes", _bytes(arguments))
            else:
                local.append(getattr(self._routes.local, request)(*arguments))
        return (_answers(pending) if pending else []) + local


def _answers(pending: list[Any]) -> list[Any]:
    from ray.exceptions import RayTaskError

    try:
        # In `ray.get` a task gives up its CPU, and Ray would start another worker on it, and another.
        replies = [future.result() for future in [reply.future() for reply in pending]]
    except RayTaskError as error:
        raise error.cause if isinstance(error.cause, RunError | OSError) else error from None
    for answer, counts in replies:
        meter.add("remote_bytes", _bytes(answer))
        meter.merge(counts)
    return [answer for answer, _ in replies]


def _bytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    inner = vars(value).values() if is_dataclass(value) and not isinstance(value, type) else value
    return sum(map(_bytes, inner)) if inner is not value or isinstance(value, tuple | list) else 0
