"""The client that routes a request to the owners of its nodes: one call to each, all at once."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardsage.runtime.hosts import current_host_id
from shardsage.store import coalescing, ids, routing
from shardsage.store.actors import Call, Line, Owner, lines_to, mapped_shards
from shardsage.store.csr import CSR
from shardsage.store.draws import ALL
from shardsage.store.native import Array
from shardsage.store.shard import (
    NO_BASES,
    Adjacency,
    Column,
    Copies,
    EventLists,
    Mapped,
    PackedColumn,
    Reducer,
    ScaledColumn,
    Shards,
)
from shardsage.store.snapshot import Layout

_LOCAL_COST = 0.25  # of copying a row here, against fetching it


@dataclass(frozen=True)
class _Routes:
    """A route is the index of an actor in `far`, or `local` for the shards that are mapped here."""

    here: Shards
    far: list[Line]  # to one actor of each other host
    by_part: Array  # int64 [parts]
    only: int | None  # the route of all parts, if they share one
    value_bytes: dict[Column, int]  # of the columns for which it has been asked

    @property
    def local(self) -> int:
        return len(self.far)


@dataclass(frozen=True)
class Reader:
    """Reads any node's data from any process. Small enough to send with every task."""

    layout: Layout
    owners: tuple[
        Owner, ...
    ]  # shard s belongs to the host of owners[s % len(owners)], and all its actors hold it
    remote: bool
    wave: str | None  # copies of this reader share their maps under this name. None where it is not copied
    mirrors: frozenset[str] = frozenset()  # the hosts that have every shard
    copies: Copies | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, tuple(getattr(self, field.name) for field in fields(self))  # routes differ by host

    @cached_property
    def _routes(self) -> _Routes:
        actors: dict[str, list[Any]] = {}
        for owner in self.owners:
            if not self._maps(owner):
                actors.setdefault(owner.host, []).append(owner.actor)
        far = [own[os.getpid() % len(own)] for own in actors.values()]
        route_of = {host: route for route, host in enumerate(actors)}
        by_owner = np.array([route_of.get(owner.host, len(far)) for owner in self.owners])
        by_shard = by_owner[np.arange(self.layout.shards) % len(self.owners)]
        held = by_shard == len(far)
        return _Routes(
            here=mapped_shards(held.tobytes(), self.wave, self.copies)
            if self.wave
            else Shards(held, self.copies),
            far=lines_to(far),
            by_part=np.tile(by_shard, len(self.layout.types)),
            only=int(by_shard[0]) if (by_shard == by_shard[0]).all() else None,
            value_bytes={},
        )

    def _maps(self, owner: Owner) -> bool:
        if owner.actor is None:
            return True
        return not self.remote and current_host_id() in (owner.host, *self.mirrors)

    def host_of(self, part: int) -> str:
        return self.owners[part % self.layout.shards % len(self.owners)].host

    @property
    def is_local(self) -> bool:
        """Whether this process maps every shard."""
        return not self._routes.far

    @property
    def threads(self) -> int:
        """How many threads should read at once: more than one only hides the wait for actors."""
        return 3 if self._routes.far else 1

    @property
    def keys(self) -> Column:
        return Column(self.layout.nodes, "key")

    def near_shards[T](self, function: "Callable[[Reader], T]") -> T:
        """If one actor holds every shard, it runs the function: one call, in place of one for each read."""
        if self._routes.only is None or not self._routes.far:
            return function(self)
        there = Reader(self.layout, (Owner(self.owners[0].host, None),), False, self.wave)
        return Call(self._routes.far[0], "run", function, there).result()

    def look_up(self, node_type: str, keys: Array) -> Array:
        """Node numbers for keys; MISSING where there is no such node."""
        parts = ids.shards_of(keys, self.layout.shards) + self.layout.parts_of(node_type).start
        return self._rows("look_up", (parts, keys), self.keys, Column(self.layout.index, "start"), shift=0)

    def gather(self, column: Column, nodes: Array, dtype: type | None = None) -> Array:
        """The nodes' rows, as stored or in another float type."""
        if (route := self._one_route(nodes)) is not None:
            return self._call("gather", {route: (nodes, column, dtype)})[route]
        sent = None if dtype is np.float32 else dtype  # rows are widened only where they arrive
        answers, places = self._scatter("gather", (nodes,), (column, sent), copied=column)
        return _joined(answers, places, dtype)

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

    def reduce(self, column: Column, lists: CSR, reducer: Reducer, dtype: type = np.float32) -> Array:
        """The mean or maximum of each list's rows. Owners reduce what they hold and send one row a target.

        They send it in `dtype`, or in fewer bits where the column's own rows have 8.
        Where each holds so few of a list's rows that those take less than a float32 sum, they send the rows.
        """
        if (route := self._one_route(lists.nodes)) is not None:
            plain = CSR(lists.offsets, lists.nodes, lists.weights)
            return self._call("reduce", {route: (plain, column, reducer, dtype)})[route]
        nodes, bounds, places = self._split(lists.nodes, ids.ROW_BITS, column)
        offsets, lengths, pieces = routing.split_lists(
            lists.offsets, places, lists.kernel_weights, len(bounds) - 1
        )
        if dtype is np.float32 and self._rows_take_less(column, bounds, sums=lengths[:-1].sum()):
            rows = self._call("gather", {route: (nodes[run], column) for route, run in _runs(bounds).items()})
            placed = CSR(lists.offsets, places, lists.weights)
            return Mapped.of(rows).reduce(placed, lists.mean_scales(), reducer, dtype)
        weights = None if lists.weights is None else routing.grouped_like(lists.weights, bounds, places)
        calls = {}
        for route, run in _runs(bounds).items():
            own = CSR(
                offsets[route, : lengths[route] + 1], nodes[run], None if weights is None else weights[run]
            )
            calls[route] = own, column, reducer, dtype
        answers = self._call("reduce_piece", calls)
        return Mapped.of(answers).reduce(CSR(*pieces), lists.mean_scales(), reducer, dtype)

    def _rows_take_less(self, column: Column, bounds: Array, sums: int) -> bool:
        if isinstance(column, PackedColumn | ScaledColumn):  # whose rows would be rounded as they are unpacked
            return False
        if column not in (sizes := self._routes.value_bytes):
            sizes[column] = self.gather(column, np.empty(0, np.int64)).itemsize
        far, local = bounds[-2], bounds[-1] - bounds[-2]
        is_exact = sizes[column] > 1  # sums of 8-bit rows have 8 bits
        return is_exact and (far + _LOCAL_COST * local) * sizes[column] < sums * np.float32().itemsize

    def _rows(self, request: str, each: tuple[Array, ...], *shared: Any, shift: int = ids.ROW_BITS) -> Array:
        return _joined(*self._scatter(request, each, shared, shift))

    def _lists(self, request: str, each: tuple[Array, ...], *shared: Any) -> CSR:
        answers, places = self._scatter(request, each, shared)
        return answers.popitem()[1] if len(answers) == 1 else routing.joined_lists(answers, places)

    def _one_route(self, items: Array) -> int | None:
        """If it is plain without a look at the items that one route takes them all."""
        routes = self._routes
        return routes.only if routes.only is not None or len(items) else int(routes.by_part.max())

    def _split(self, items: Array, shift: int, copied: Column | None) -> tuple[Array, Array, Array]:
        routes = self._routes
        index = routes.here.index_for(copied) if copied else NO_BASES
        return routing.split(np.ascontiguousarray(items, np.int64), shift, routes.by_part, routes.local, index)

    def _scatter(
        self,
        request: str,
        each: tuple[Array, ...],
        shared: tuple[Any, ...],
        shift: int = ids.ROW_BITS,
        copied: Column | None = None,
    ) -> tuple[dict[int, Any], Array]:
        """Split `each` by the owner of part `each[0] >> shift`. Gives the answers by route, and the places."""
        if (route := self._one_route(each[0])) is not None:
            return self._call(request, {route: (*each, *shared)}), each[0]
        items, bounds, places = self._split(each[0], shift, copied)
        grouped = items, *(routing.grouped_like(values, bounds, places) for values in each[1:])
        calls = {route: (*(own[run] for own in grouped), *shared) for route, run in _runs(bounds).items()}
        return self._call(request, calls), places

    def _call(self, request: str, calls: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """The local share runs while the actors work."""
        routes = self._routes
        if list(calls) == [routes.local]:
            return {routes.local: getattr(routes.here, request)(*calls[routes.local])}
        far = {route: routes.far[route] for route in calls if route != routes.local}
        pending = coalescing.start({line: (self.wave, request, *calls[route]) for route, line in far.items()})
        local = self._call(request, {routes.local: calls[routes.local]}) if routes.local in calls else {}
        answers = pending()
        return local | {route: answers[line] for route, line in far.items()}


def _runs(bounds: Array) -> dict[int, slice]:
    """Each route's items, for the routes that have any."""
    return {route: slice(*run) for route, run in enumerate(pairwise(bounds.tolist())) if run[0] < run[1]}


def _joined(answers: dict[int, Array], places: Array, dtype: type | None = None) -> Array:
    first = next(iter(answers.values()))
    return (
        first
        if len(answers) == 1 and dtype in (None, first.dtype)
        else Mapped.of(answers).gather(places, dtype)
    )
