"""Shard actors. They hold no state that the store lacks, so Ray may restart one at any time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from shardsage import meter
from shardsage.runtime.threads import run_in_background
from shardsage.store.shard import Shards

CORES_PER_ACTOR = 8  # kernels release the GIL, so an actor's threads can use this many


@lru_cache(maxsize=1)
def mapped_shards(held: bytes, wave: str) -> Shards:
    """A Ray worker's maps, shared by a wave of tasks. The next wave drops them, freeing deleted files."""
    return Shards(np.frombuffer(held, np.bool_))


class ShardActor:
    def __init__(self, held: bytes) -> None:
        self._held = held

    def answer(self, wave: str, request: str, *arguments: Any) -> tuple[Any, Counter[str]]:
        return getattr(mapped_shards(self._held, wave), request)(*arguments), meter.drain()

    def run(self, function: Callable[[Any], Any], reader: Any) -> tuple[Any, Counter[str]]:
        run_in_background()
        return function(reader), meter.drain()


@dataclass(frozen=True)
class Owner:
    host: str  # Ray's node id
    actor: Any  # None where every reader maps the shards itself
