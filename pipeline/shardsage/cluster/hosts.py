"""The hosts of a Ray cluster: tasks that run on them, and the shard actors placed on them."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardsage import progress, storage
from shardsage.cluster.actors import CORES_PER_ACTOR, Owner, start_actor
from shardsage.cluster.reader import Reader
from shardsage.cluster.runtime import WORKER_ENV, connect
from shardsage.errors import JobError, RunError
from shardsage.graph.snapshot import Layout
from shardsage.workdir import Workdir

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Host:
    id: str
    address: str
    cpus: int


def _attempt(function: Callable[[T], R], item: T) -> R | JobError | RunError:
    try:
        return function(item)
    except (JobError, RunError) as error:
        return error  # as a value, so that it reaches the user without Ray's traceback


_remote_attempt: Any = ray.remote(runtime_env={"env_vars": WORKER_ENV})(_attempt)


class Cluster:
    def __init__(self, hosts: Sequence[Host], *, remote: bool) -> None:
        self.hosts = hosts
        self._remote = remote
        self._owners: dict[int, tuple[Owner, ...]] = {}

    @property
    def cpus(self) -> int:
        return sum(host.cpus for host in self.hosts)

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
        self, label: str, function: Callable[[Reader, int], R], layout: Layout, parts: Sequence[int]
    ) -> list[R]:
        """Run `function(reader, part)` for each part, on the host that owns it."""
        reader = self.reader(layout)
        hosts = [reader.owners[part % layout.shards % len(reader.owners)].host for part in parts]
        return self.map(label, partial(function, reader), parts, hosts)

    def map(
        self, label: str, function: Callable[[T], R], items: Sequence[T], hosts: Sequence[str] = ()
    ) -> list[R]:
        """Run a task for each item, and stop at the first error. Ray retries a task whose process dies."""
        shared = ray.put(function)
        tasks = []
        for i, item in enumerate(items):
            place: dict[str, Any] = {}
            if hosts and len(self.hosts) > 1:
                place["scheduling_strategy"] = NodeAffinitySchedulingStrategy(hosts[i], soft=True)
            tasks.append(_remote_attempt.options(**place).remote(shared, item))
        results, pending = {}, tasks
        try:
            with progress.bar(label, len(tasks)) as update:
                while pending:
                    (done,), pending = ray.wait(pending)
                    results[done] = result = ray.get(done)
                    if isinstance(result, JobError | RunError):
                        raise result
                    update(len(results), "")
        except Exception:
            for task in pending:
                ray.cancel(task)
            ray.wait(pending, num_returns=len(pending), timeout=60)  # none may write during the clean-up
            raise
        return [results[task] for task in tasks]

    def stop_actors(self) -> None:
        for owners in self._owners.values():
            for owner in owners:
                if owner.actor is not None:
                    ray.kill(owner.actor)


@contextmanager
def open_cluster(workdir: Workdir, *, remote: bool) -> Iterator[Cluster]:
    with connect():
        hosts = [
            Host(node["NodeID"], node["NodeManagerAddress"], int(node["Resources"]["CPU"]))
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
        ]
        if not hosts:
            raise JobError("No host of this Ray cluster has a CPU to run tasks on. Start a worker first.")
        cluster = Cluster(sorted(hosts, key=lambda host: (host.address, host.id)), remote=remote)
        try:
            _check_reach(cluster, workdir)
            yield cluster
        finally:
            cluster.stop_actors()


def _check_reach(cluster: Cluster, workdir: Workdir) -> None:
    """Refuse a workdir in which some host does not see what the driver wrote."""
    probe = f"{workdir.scratch}/probe-{uuid.uuid4().hex}"
    storage.write_bytes(probe, b"")
    try:
        hosts = [host.id for host in cluster.hosts]
        seen = cluster.map("reaching the workdir", storage.exists, [probe] * len(hosts), hosts)
    finally:
        storage.remove(probe)
    if blind := [host.address for host, found in zip(cluster.hosts, seen, strict=True) if not found]:
        raise JobError(
            f"Ray's workers on {', '.join(blind)} cannot reach the workdir {workdir.url}. "
            "Use a URL or a mount that every host shares."
        )
