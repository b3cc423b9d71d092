"""Tasks and actors on the hosts of a Ray cluster."""

import gc
import math
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardsage import meter
from shardsage.errors import JobError, RunError, from_system
from shardsage.runtime.connection import WORKER_ENV
from shardsage.runtime.hosts import TASKS_PER_GPU, Host
from shardsage.runtime.mailbox import Mailbox
from shardsage.runtime.metrics import Metrics

_ITEMS_PER_GPU_TASK = 32  # over which it spreads the start of its process
_QUEUED_PER_CPU = 16
_WATCH_SECONDS = 2
_ENDING_SECONDS = 60
_ACTOR_RESTARTS = 20
_GC_ALLOCATIONS = 20_000  # at the usual 700, collections take a fifth of the time that loading torch does


def live_hosts() -> list[Host]:
    hosts = [
        Host(
            node["NodeID"],
            node["NodeManagerAddress"],
            int(has["CPU"]),
            int(has.get("GPU", 0)),
            has.get("memory", 0),
        )
        for node in ray.nodes()
        if node["Alive"] and (has := node["Resources"]).get("CPU", 0) >= 1
    ]
    return sorted(hosts, key=lambda host: (host.address, host.id))


def _check_left(hosts: Sequence[Host], *, needs_gpu: bool) -> None:
    if not any(host.gpus or not needs_gpu for host in hosts):
        raise RunError(
            f"The cluster has lost its last {'GPU' if needs_gpu else 'CPU'}. A rerun goes on from here."
        )


class HostWatch:
    """Ray marks a silent host as dead, but may wait for minutes more on the tasks that ran there."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self.alive = {host.id for host in hosts}
        self._looked_at = time.monotonic()

    def has_lost_one(self, *, needs_gpu: bool) -> bool:
        """Since the last call."""
        if time.monotonic() - self._looked_at < _WATCH_SECONDS:
            return False
        hosts, before, self._looked_at = live_hosts(), self.alive, time.monotonic()
        _check_left(hosts, needs_gpu=needs_gpu)
        self.alive = {host.id for host in hosts}
        return not before <= self.alive


def _attempt[T, R](function: Callable[[T], R], item: T) -> tuple[R | JobError | RunError, Counter[str]]:
    """Errors that users should read come back as values, without Ray's traceback."""
    gc.set_threshold(_GC_ALLOCATIONS)
    try:
        return function(item), meter.drain()
    except (JobError, RunError) as error:
        return error, meter.drain()
    except OSError as error:
        return from_system(error), meter.drain()


attempt: Any = ray.remote(runtime_env={"env_vars": WORKER_ENV})(_attempt)
# CUDA reads CUDA_VISIBLE_DEVICES once, so a process that is given a GPU has run no other task, and runs no
# later one: Ray keeps workers apart by their environment, and ends these after one call.
attempt_on_gpu: Any = ray.remote(max_calls=1, runtime_env={"env_vars": WORKER_ENV | {"SHARDSAGE_GPU": "1"}})(
    _attempt
)


def _each[T, R](mailbox: Mailbox, function: Callable[[T], R], items: list[T]) -> list[R]:
    return [function(item) for item in items if not mailbox.get("called off")]


@dataclass(frozen=True)
class _Task:
    items: Sequence[int]  # their positions
    host: str | None = None
    gpus: float = 0


def kill(tasks: Sequence[Any], *, after: float = 0) -> None:
    """End the processes of the tasks that are not done in `after` seconds.

    Without force, Ray raises KeyboardInterrupt at any point in a process that it then uses again, and a lock
    that stays held there stops later tasks for ever.
    """
    for task in ray.wait(list(tasks), num_returns=len(tasks), timeout=after)[1] if tasks else ():
        ray.cancel(task, force=True)


class RayCluster:
    def __init__(self, metrics: Metrics) -> None:
        self.hosts = live_hosts()
        self.uses_gpus = False
        self._metrics = metrics
        self._actors: dict[Hashable, Any] = {}

    def regroup(self) -> None:
        """If hosts have come or gone, the actors end, to be placed anew."""
        if (hosts := live_hosts()) != self.hosts:
            self.stop_actors()
            self.hosts = hosts
        _check_left(hosts, needs_gpu=self.uses_gpus)

    def actor(self, kind: type, host: str, *arguments: Hashable) -> Any:
        """Started on first use. Ray may restart it at any time, on another host if need be."""
        if (key := (kind, host, arguments)) not in self._actors:
            options: dict[str, Any] = {
                "num_cpus": 0,  # trainers reserve every CPU, and then wait for its answers
                "max_restarts": _ACTOR_RESTARTS,
                "max_task_retries": -1,  # until it has restarted, which takes as long as missing its host
                "scheduling_strategy": NodeAffinitySchedulingStrategy(host, soft=True),
                "runtime_env": {"env_vars": WORKER_ENV},
            }
            self._actors[key] = ray.remote(kind).options(**options).remote(*arguments)
        return self._actors[key]

    def map[T, R](
        self,
        label: str,
        function: Callable[[T], R],
        items: Sequence[T],
        hosts: Sequence[str] = (),
        *,
        gpu: bool = False,
    ) -> list[R]:
        """A task whose process dies is retried, on another host if its own is gone."""
        mailbox, waiting = Mailbox(), deque(self._tasks(hosts or [None] * len(items), gpu))
        shared = ray.put(partial(_each, mailbox, function))
        running: dict[Any, _Task] = {}
        results: dict[int, R] = {}
        watch = HostWatch(live_hosts())
        try:
            with self._metrics.tasks(label, len(items)) as count_item:
                while waiting or running:
                    while waiting and len(running) < _QUEUED_PER_CPU * sum(host.cpus for host in self.hosts):
                        task = waiting.popleft()
                        own = [items[i] for i in task.items]
                        running[self._placed(task, watch.alive).remote(shared, own)] = task
                    for done in ray.wait(list(running), timeout=1)[0]:
                        found, counts = ray.get(done)
                        if isinstance(found, JobError | RunError):
                            raise found
                        meter.merge(counts)
                        for i, result in zip(running.pop(done).items, found, strict=True):
                            results[i] = result
                            count_item()
                    if watch.has_lost_one(needs_gpu=gpu):
                        lost = [pending for pending, task in running.items() if task.host not in watch.alive]
                        kill(lost)
                        waiting.extend(map(running.pop, lost))
        except BaseException as error:
            mailbox.put("called off", b"yes")
            # None may write during the clean-up. A user who interrupts does not wait for them.
            kill(list(running), after=_ENDING_SECONDS if isinstance(error, Exception) else 0)
            mailbox.clear()
            raise
        return [results[i] for i in range(len(items))]

    def _tasks(self, hosts: Sequence[str | None], gpu: bool) -> list[_Task]:
        """One for each item, but on a GPU one for several."""
        with_gpu = {host.id: host for host in self.hosts if gpu and host.gpus}
        tasks = [_Task([i], host) for i, host in enumerate(hosts) if host not in with_gpu]
        for host in with_gpu.values():
            own = [i for i, wanted in enumerate(hosts) if wanted == host.id]
            sharing = min(TASKS_PER_GPU, math.ceil(host.cpus / host.gpus))
            count = min(len(own), host.cpus, sharing * host.gpus)
            count *= math.ceil(len(own) / max(1, count) / _ITEMS_PER_GPU_TASK)
            tasks += [_Task(own[first::count], host.id, 1 / sharing) for first in range(count)]
        return sorted(tasks, key=lambda task: task.items[0])

    def _placed(self, task: _Task, alive: set[str]) -> Any:
        options: dict[str, Any] = {}
        if task.host and len(self.hosts) > 1:
            # A task for a lost host would queue for minutes behind Ray's unanswered request to it.
            wanted = task.host if task.host in alive else random.choice(sorted(alive))
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(wanted, soft=True)
        if task.gpus:
            return attempt_on_gpu.options(num_gpus=task.gpus, **options)
        return attempt.options(**options)

    def stop_actors(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])
