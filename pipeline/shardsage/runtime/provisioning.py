"""The hosts of a Ray cluster: finding them, asking for more, and checking that they can do the job."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group

from shardsage import progress, storage
from shardsage.errors import JobError, RunError
from shardsage.job.schema import ClusterSettings
from shardsage.runtime.cluster import RayCluster
from shardsage.runtime.connection import connect
from shardsage.runtime.discovery import is_connected, running_address
from shardsage.runtime.metrics import Metrics
from shardsage.runtime.torch_state import GPU_ADVICE, sees_cuda
from shardsage.storage.workdir import Workdir


@contextmanager
def open_cluster(wanted: ClusterSettings, workdir: Workdir, metrics: Metrics) -> Iterator[RayCluster]:
    may_grow = is_connected() or running_address()
    with connect():
        _await_hosts(wanted, wanted.wait_seconds if may_grow else 0)
        cluster = RayCluster(metrics)
        if not cluster.hosts:
            raise JobError(
                "No host of this Ray cluster has a CPU for tasks. Start a worker, or set cluster.cpus."
            )
        try:
            _check_reach(cluster, workdir)
            cluster.uses_gpus = wanted.gpus != 0 and _can_use_gpus(cluster, required=bool(wanted.gpus))
            yield cluster
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if not isinstance(cause, RayError):  # a fault in the code, which keeps its traceback
                raise
            raise RunError(
                f"Ray's processes kept dying, perhaps for lack of memory ({type(cause).__name__}: "
                f"{str(cause).splitlines()[0]}). The same command goes on where this one stopped."
            ) from None
        finally:
            cluster.stop_actors()


def _await_hosts(wanted: ClusterSettings, seconds: float) -> None:
    """Shards are spread over the hosts that are there at the start, so the autoscaler has to go first.

    It is asked through a placement group, which belongs to this job and ends with it. From then on the job's
    tasks and actors keep their hosts.
    """
    needed = Counter(CPU=wanted.cpus or 0, GPU=wanted.gpus or 0)

    def present() -> Counter[str]:
        resources = ray.cluster_resources()
        return Counter({name: int(resources.get(name, 0)) for name in needed})

    if not needed.total() or present() >= needed:
        return
    deadline, demand = time.monotonic() + seconds, placement_group([{name: 1} for name in needed.elements()])
    try:
        with progress.bar("waiting for hosts", needed.total()) as update:
            while not (has := present()) >= needed:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"The job asks for {needed['CPU']} CPUs and {needed['GPU']} GPUs, but after "
                        f"{seconds:g} s the cluster has {has['CPU']} and {has['GPU']}. "
                        "Lower cluster.cpus or cluster.gpus, or submit the job to a cluster that has them."
                    )
                update((has & needed).total(), "")
                time.sleep(1)
    finally:
        remove_placement_group(demand)


def _check_reach(cluster: RayCluster, workdir: Workdir) -> None:
    """Refuse a workdir in which some host does not see what the driver wrote."""
    probe = f"{workdir.scratch}/probe-{uuid.uuid4().hex}"
    storage.write_bytes(probe, b"")
    try:
        hosts = [host for host in cluster.hosts for _ in range(host.cpus)]  # so that workers start side by side
        seen = cluster.map(
            "reaching the workdir", storage.exists, [probe] * len(hosts), [host.id for host in hosts]
        )
    finally:
        storage.remove(probe)
    if blind := sorted({host.address for host, found in zip(hosts, seen, strict=True) if not found}):
        raise JobError(
            f"Ray's workers on {', '.join(blind)} cannot reach the workdir {workdir.url}. "
            "Use a URL or a mount that every host shares."
        )


def _can_use_gpus(cluster: RayCluster, *, required: bool) -> bool:
    hosts = [host for host in cluster.hosts if host.gpus]
    ids = [host.id for host in hosts]
    seen = cluster.map("checking the GPUs", _sees_cuda, ids, ids, gpu=True) if hosts else []
    if blind := [host.address for host, sees in zip(hosts, seen, strict=True) if not sees]:
        problem = f"torch cannot use the GPUs that Ray lists on {', '.join(blind)}"
        if required:
            raise RunError(f"cluster.gpus asks for GPUs, but {problem}. {GPU_ADVICE}")
        progress.say(f"Running on the CPUs, since {problem}")
    elif required and not hosts:
        raise RunError(
            "cluster.gpus asks for GPUs, but no host that has one has a CPU for tasks. Give them CPUs."
        )
    return bool(hosts and not blind)


def _sees_cuda(_: str) -> bool:
    return sees_cuda()
