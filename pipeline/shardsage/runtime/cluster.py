"""Tasks and actors on the hosts of a Ray cluster."""

import gc
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardsage import meter
from shardsage.errors import JobError, RunError, from_system
from shardsage.runtime.connection import WORKER_ENV
from shardsage.runtime.hosts import Host
from shardsage.runtime.mailbox import Mailbox
from shardsage.runtime.metrics import Metrics

T = TypeVar("T")
R = TypeVar("R")

_TASKS_PER_GPU = 8  # each has a CUDA context of its own
_QUEUED_PER_CPU = 16
_WATCH_SECONDS = 2
_ENDING_SECONDS = 60
_ACTOR_RESTARTS = 20
_GC_ALLOCATIONS = 20_000  # at the usual 700, collections take a fifth of the time that loading torch does


def live_hosts() -> list[Host]:
    hosts = [
        Host(node["NodeID"], node["NodeManagerAddress"], int(has["CPU"]), int(has.get("GPU", 0)))
        for node in ray.nodes()
        if node["Alive"] and (has := node["Resources"]).get("CPU", 0) >= 1
    ]
    return sorted(hosts, key=lambda host: (host.address, host.id))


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
        if not any(host.gpus or not needs_gpu for host in hosts):
            raise RunError(
                f"The cluster has lost its last {'GPU' if needs_gpu else 'CPU'}. A rerun goes on from here."
            )
        self.alive = {host.id for host in hosts}
        return not before <= self.alive


def _attempt(function: Callable[[T], R], item: T) -> tuple[R | JobError | RunError, Counter[str]]:
    """Errors that users should read come back as values, without Ray's traceback."""
    gc.set_threshold(_GC_ALLOCATIONS)
    try:
        return function(item), meter.drain()
    except (JobError, RunError) as error:
        return error, meter.drain()
    except OSError as error:
        return from_system(error), meter.drain()


attempt: Any = ray.remote(runtime_env={"env_vars": WORKER_ENV})(_attempt)


def _unless_called_off(mailbox: Mailbox, function: Callable[[T], R], item: T) -> R | None:
    return None if mailbox.get("called off") else function(item)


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
        if not hosts:
            raise RunError("The cluster has lost its last CPU. A rerun goes on from here.")

    def actor(self, kind: type, host: str, *arguments: Hashable, threads: int) -> Any:
        """Started on first use. Ray may restart it at any time, on another host if need be."""
        if (key := (kind, host, arguments)) not in self._actors:
            options: dict[str, Any] = {
                "num_cpus": 0,  # trainers reserve every CPU, and then wait for its answers
                "max_concurrency": threads,
                "enable_task_events": False,  # they cost a fifth of a call
                "max_restarts": _ACTOR_RESTARTS,
                "max_task_retries": -1,  # until it has restarted, which takes as long as missing its host
                "scheduling_strategy": NodeAffinitySchedulingStrategy(host, soft=True),
                "runtime_env": {"env_vars": WORKER_ENV},
            }
            self._actors[key] = ray.remote(kind).options(**options).remote(*arguments)
        return self._actors[key]

    def map(
        self,
        label: str,
        function: Callable[[T], R],
        items: Sequence[T],
        hosts: Sequence[str] = (),
        *,
        gpu: bool = False,
    ) -> list[R]:
        """A task whose process dies is retried, on another host if its own is gone."""
        mailbox, waiting = Mailbox(), deque(range(len(items)))
        shared = ray.put(partial(_unless_called_off, mailbox, function))
        running: dict[Any, int] = {}
        results: dict[int, R] = {}
        watch = HostWatch(live_hosts())
        try:
            with self._metrics.tasks(label, len(items)) as count_task:
                while len(results) < len(items):
                    while waiting and len(running) < _QUEUED_PER_CPU * sum(host.cpus for host in self.hosts):
                        i = waiting.popleft()
                        options = self._placed(hosts[i], watch.alive, gpu) if hosts else {}
                        running[attempt.options(**options).remote(shared, items[i])] = i
                    for done in ray.wait(list(running), timeout=1)[0]:
                        result, counts = ray.get(done)
                        if isinstance(result, JobError | RunError):
                            raise result
                        results[running.pop(done)] = result
                        count_task(counts)
                    if watch.has_lost_one(needs_gpu=gpu):
                        waiting.extend(_recalled(running, hosts, watch.alive))
        except Exception:
            mailbox.put("called off", b"yes")
            kill(list(running), after=_ENDING_SECONDS)  # none may write during the clean-up
            mailbox.clear()
            raise
        return [results[i] for i in range(len(items))]

    def _placed(self, host_id: str, alive: set[str], gpu: bool) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if len(self.hosts) > 1:
            # A task for a lost host would queue for minutes behind Ray's unanswered request to it.
            wanted = host_id if host_id in alive else random.choice(sorted(alive))
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(wanted, soft=True)
        for host in self.hosts:
            if gpu and host.id == host_id and host.gpus:
                options["num_gpus"] = 1 / min(_TASKS_PER_GPU, -(-host.cpus // host.gpus))
        return options

    def stop_actors(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])


def _recalled(running: dict[Any, int], hosts: Sequence[str], alive: set[str]) -> list[int]:
    """Cancel the tasks that may have been on a lost host, and return their items."""
    tasks = [task for task, i in running.items() if not hosts or hosts[i] not in alive]
    kill(tasks)
    return [running.pop(task) for task in tasks]
