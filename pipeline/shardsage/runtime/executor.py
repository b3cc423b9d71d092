"""Tasks that run on a cluster's hosts, near the shards that they read."""

import gc
import random
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardsage import meter, progress
from shardsage.errors import JobError, RunError, from_system
from shardsage.runtime.connection import WORKER_ENV
from shardsage.runtime.mailbox import Mailbox
from shardsage.runtime.metrics import Metrics
from shardsage.storage.workdir import Workdir
from shardsage.store.actors import CORES_PER_ACTOR, Owner, start_actor
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Layout

T = TypeVar("T")
R = TypeVar("R")

_TASKS_PER_GPU = 8  # each has a CUDA context of its own
_QUEUED_PER_CPU = 16
_WATCH_SECONDS = 2
_ENDING_SECONDS = 60
_GC_ALLOCATIONS = 20_000  # at the usual 700, collections take a fifth of the time that loading torch does


@dataclass(frozen=True)
class Host:
    id: str
    address: str
    cpus: int
    gpus: int = 0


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


class Cluster:
    def __init__(self, workdir: Workdir, hosts: Sequence[Host], *, remote: bool) -> None:
        self.hosts = hosts
        self.uses_gpus = False
        self.metrics = Metrics(workdir)
        self._remote = remote
        self._owners: dict[int, tuple[Owner, ...]] = {}

    @property
    def cpus(self) -> int:
        return sum(host.cpus for host in self.hosts)

    @property
    def gpus(self) -> int:
        return sum(host.gpus for host in self.hosts) * self.uses_gpus

    def regroup(self) -> None:
        """After a host is lost, spread the shards over those that are left."""
        if (hosts := live_hosts()) != self.hosts:
            self.stop_actors()
            self.hosts = hosts
        if not hosts:
            raise RunError("The cluster has lost its last CPU. A rerun goes on from here.")

    def owners(self, shards: int) -> tuple[Owner, ...]:
        """Shard s belongs to owners[s % len(owners)]. Actors start on first use, and only if needed."""
        if shards not in self._owners:
            most = max(host.cpus for host in self.hosts)
            places = [h.id for used in range(0, most, CORES_PER_ACTOR) for h in self.hosts if used < h.cpus]
            places = places[:shards]
            owner_of = np.arange(shards) % len(places)
            served = self._remote or set(places) != {ray.get_runtime_context().get_node_id()}
            self._owners[shards] = tuple(
                Owner(host, start_actor(host, (owner_of == i).tobytes()) if served else None)
                for i, host in enumerate(places)
            )
        return self._owners[shards]

    def reader(self, layout: Layout) -> Reader:
        return Reader(layout, self.owners(layout.shards), self._remote, uuid.uuid4().hex)

    def map_parts(
        self,
        label: str,
        function: Callable[[Reader, int], R],
        layout: Layout,
        parts: Sequence[int],
        *,
        gpu: bool = False,
    ) -> list[R]:
        """Run `function(reader, part)` for each part, on the host that owns it."""
        reader = self.reader(layout)
        return self.map(label, partial(function, reader), parts, list(map(reader.host_of, parts)), gpu=gpu)

    def map(
        self,
        label: str,
        function: Callable[[T], R],
        items: Sequence[T],
        hosts: Sequence[str] = (),
        *,
        gpu: bool = False,
    ) -> list[R]:
        """Run a task for each item, and stop at the first error.

        A task whose process dies is retried, on another host if its own is gone. With `gpu`, a task gets a
        share of a GPU if its host has one.
        """
        mailbox, waiting, started = Mailbox(), deque(range(len(items))), time.monotonic()
        shared = ray.put(partial(_unless_called_off, mailbox, function))
        running: dict[Any, int] = {}
        results: dict[int, R] = {}
        watch = HostWatch(live_hosts())
        try:
            with progress.bar(label, len(items)) as update:
                while len(results) < len(items):
                    while waiting and len(running) < _QUEUED_PER_CPU * self.cpus:
                        i = waiting.popleft()
                        options = self._placed(hosts[i], watch.alive, gpu) if hosts else {}
                        running[attempt.options(**options).remote(shared, items[i])] = i
                    for done in ray.wait(list(running), timeout=1)[0]:
                        result, counts = ray.get(done)
                        if isinstance(result, JobError | RunError):
                            raise result
                        results[running.pop(done)] = result
                        update(len(results), f"{len(results) / (time.monotonic() - started):,.1f} parts/s")
                        self.metrics.record(
                            label, len(results), {"parts_done": len(results), "parts": len(items)}, counts
                        )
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
        while self._owners:
            for owner in self._owners.popitem()[1]:
                if owner.actor is not None:
                    ray.kill(owner.actor)


def _recalled(running: dict[Any, int], hosts: Sequence[str], alive: set[str]) -> list[int]:
    """Cancel the tasks that may have been on a lost host, and return their items."""
    tasks = [task for task, i in running.items() if not hosts or hosts[i] not in alive]
    kill(tasks)
    return [running.pop(task) for task in tasks]


class OneProcess(Cluster):
    """The same tasks without Ray, one after another in this process."""

    def __init__(self, workdir: Workdir) -> None:
        super().__init__(workdir, [Host("here", "127.0.0.1", 1)], remote=False)

    def regroup(self) -> None:
        pass

    def owners(self, shards: int) -> tuple[Owner, ...]:
        return (Owner("here", None),)

    def map(
        self,
        label: str,
        function: Callable[[T], R],
        items: Sequence[T],
        hosts: Sequence[str] = (),
        *,
        gpu: bool = False,
    ) -> list[R]:
        return [function(item) for item in items]
