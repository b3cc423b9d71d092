"""Shard actors. They hold no state that the store lacks, so Ray may restart one at any time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardsage import meter
from shardsage.runtime.connection import WORKER_ENV, give_way
from shardsage.store.shard import Shards

CORES_PER_ACTOR = 8  # kernels release the GIL, so an actor's threads can use this many
_RESTARTS = 20


@lru_cache(maxsize=1)
def mapped_shards(held: bytes, wave: str) -> Shards:
    """This process's maps, shared by a wave of tasks. The next wave drops them, freeing deleted files."""
    return Shards(np.frombuffer(held, np.bool_))


class ShardActor:
    def __init__(self, held: bytes) -> None:
        self._held = held

    def answer(self, wave: str, request: str, *arguments: Any) -> tuple[Any, Counter[str]]:
        return getattr(mapped_shards(self._held, wave), request)(*arguments), meter.drain()

    def run(self, function: Callable[[Any], Any], reader: Any) -> tuple[Any, Counter[str]]:
        give_way()
        return function(reader), meter.drain()


@dataclass(frozen=True)
class Owner:
    host: str  # Ray's node id
    actor: Any  # None where every reader maps the shards itself


def start_actor(host: str, held: bytes) -> Any:
    return (
        ray.remote(ShardActor)
        .options(
            num_cpus=0,  # trainers reserve every CPU, and then wait for these answers
            max_concurrency=CORES_PER_ACTOR,
            enable_task_events=False,  # they cost a fifth of a call
            max_restarts=_RESTARTS,
            max_task_retries=-1,  # until it has restarted, which takes as long as Ray needs to miss its host
            scheduling_strategy=NodeAffinitySchedulingStrategy(host, soft=True),
            runtime_env={"env_vars": WORKER_ENV},
        )
        .remote(held)
    )
