"""Shard actors, and calls to them. They hold no state that the store lacks, so Ray may restart one at any time.

Ray places an actor, restarts it and tells where it listens. Requests go there directly, since Ray's own calls
cost several times the work that they ask for.
"""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from shardsage import meter
from shardsage.errors import RunError
from shardsage.runtime import channels
from shardsage.runtime.channels import Channel, Endpoint
from shardsage.runtime.hosts import current_address
from shardsage.runtime.threads import run_in_background
from shardsage.store.routing import REDUCERS
from shardsage.store.shard import Copies, Shards

CORES_PER_ACTOR = 8  # kernels release the GIL, so an actor's threads can use this many
_TRIES = 3  # at one endpoint, which Ray holds to be alive


@lru_cache(maxsize=1)
def mapped_shards(held: bytes, wave: str, copies: Copies | None) -> Shards:
    """A Ray worker's maps, shared by a wave of tasks. The next wave drops them, freeing deleted files."""
    return Shards(np.frombuffer(held, np.bool_), copies)


class ShardActor:
    def __init__(self, held: bytes, number: int = 0) -> None:
        """A host's actors all hold its shards, and differ only in `number`."""
        self._held = held
        self._listener = channels.Listener(current_address(), self._reply, REDUCERS)

    def endpoint(self) -> Endpoint:
        return self._listener.endpoint

    def answer(self, requests: list[tuple[Any, ...]]) -> list[Any]:
        """Each is a wave, the name of a method of `Shards`, and its arguments."""
        return [getattr(mapped_shards(self._held, wave, None), name)(*rest) for wave, name, *rest in requests]

    def run(self, function: Callable[[Any], Any], reader: Any) -> Any:
        run_in_background()
        return function(reader)

    def _reply(self, message: tuple[Any, ...]) -> tuple[Any, dict[str, int]]:
        try:
            answer = getattr(self, message[0])(*message[1:])
        except (RunError, OSError) as error:
            answer = error
        except Exception:  # a fault in the code, which keeps its traceback
            answer = RuntimeError(f"A shard actor failed.\n{traceback.format_exc()}")
        return answer, dict(meter.drain())


@dataclass(frozen=True)
class Owner:
    host: str  # Ray's node id
    actor: Any  # None where every reader maps the shards itself


class Pool:
    """This process's open channels to one actor. It keeps no handle, as it may outlast Ray."""

    def __init__(self) -> None:
        self.known: tuple[Endpoint, list[Channel]] | None = None  # where it listens, and the idle channels


@lru_cache(maxsize=1)
def _pools(actor_ids: tuple[bytes, ...]) -> list[Pool]:
    """Those of a later command take their place, which closes the channels."""
    return [Pool() for _ in actor_ids]


@dataclass(frozen=True, eq=False)
class Line:
    """The way from this process to one actor."""

    actor: Any
    pool: Pool

    def locate(self) -> tuple[Endpoint, list[Channel]]:
        """Waits while Ray is restarting the actor."""
        if not (known := self.pool.known):
            # In `ray.get` a task gives up its CPU, and Ray would start another worker on it, and another.
            known = self.pool.known = self.actor.endpoint.remote().future().result(), []
        return known


def lines_to(actors: list[Any]) -> list[Line]:
    pools = _pools(tuple(actor._actor_id.binary() for actor in actors)) if actors else []
    return list(map(Line, actors, pools))


class Call:
    """A request under way. It changes nothing at the actor, so after a break it is simply sent again."""

    def __init__(self, line: Line, *message: Any) -> None:
        self._line, self._message, self.bytes = line, message, 0
        self._broken: list[Endpoint] = []
        meter.add("remote_calls")
        self._send()

    def _send(self) -> None:
        while True:
            self._endpoint, self._idle = self._line.locate()
            try:
                self._channel = self._idle_or_new()
                return self._channel.send(self._message)
            except channels.BROKEN as error:
                self._note(error)

    def _idle_or_new(self) -> Channel:
        with suppress(IndexError):
            return self._idle.pop()
        return channels.connect(self._endpoint, REDUCERS)

    def _note(self, error: Exception) -> None:
        self._line.pool.known = None
        self._broken.append(endpoint := self._endpoint)
        if self._broken.count(endpoint) == _TRIES:
            raise RunError(
                f"The shard actor on {endpoint.address} is alive, but does not answer on port {endpoint.port} "
                f"({error}). Let the cluster's hosts reach each other on all TCP ports."
            ) from None

    def result(self) -> Any:
        while True:
            try:
                answer, counts = self._channel.receive()
                break
            except channels.BROKEN as error:
                self._note(error)
                self._send()
        self.bytes = self._channel.drain_bytes()
        meter.merge(counts | {"remote_bytes": self.bytes})
        self._idle.append(self._channel)
        if isinstance(answer, Exception):
            raise answer
        return answer
