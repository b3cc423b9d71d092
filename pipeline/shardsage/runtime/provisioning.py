"""The hosts of a Ray cluster: finding them, asking for more, and checking that they can do the job."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError, RayTaskError

from shardsage import progress, storage
from shardsage.errors import JobError, RunError
from shardsage.job.schema import ClusterSettings
from shardsage.runtime.cluster import RayCluster
from shardsage.runtime.connection import connect
from shardsage.runtime.metrics import Metrics
from shardsage.storage.workdir import Workdir


@contextmanager
def open_cluster(wanted: ClusterSettings, workdir: Workdir, metrics: Metrics) -> Iterator[RayCluster]:
    with connect(), _requested(wanted):
        cluster = RayCluster(metrics)
        if not cluster.hosts:
            raise JobError(
                "No host of this Ray cluster has a CPU for tasks. Start a worker, or set cluster.cpus."
            )
        try:
            _check_reach(cluster, workdir)
            cluster.uses_gpus = wanted.gpus != 0 and _has_cuda(cluster)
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


@contextmanager
def _requested(wanted: ClusterSettings) -> Iterator[None]:
    """Shards are spread over the hosts that are there at the start, so the autoscaler has to go first."""
    if not (wanted.cpus or wanted.gpus):
        yield
        return
    request_resources(num_cpus=wanted.cpus, bundles=[{"GPU": 1}] * (wanted.gpus or 0))
    try:
        deadline = time.monotonic() + wanted.wait_seconds
        with progress.bar("waiting for hosts", (wanted.cpus or 0) + (wanted.gpus or 0)) as update:
            while True:
                cpus, gpus = (int(ray.cluster_resources().get(name, 0)) for name in ("CPU", "GPU"))
                if cpus >= (wanted.cpus or 0) and gpus >= (wanted.gpus or 0):
                    break
                if time.monotonic() > deadline:
                    raise RunError(
                        f"The job asks for {wanted.cpus or 0} CPUs and {wanted.gpus or 0} GPUs, but after "
                        f"{wanted.wait_seconds:g} s the cluster has {cpus} and {gpus}."
                    )
                update(min(cpus, wanted.cpus or 0) + min(gpus, wanted.gpus or 0), "")
                time.sleep(1)
        yield
    finally:
        request_resources(bundles=[])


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


def _has_cuda(cluster: RayCluster) -> bool:
    if not (hosts := [host.id for host in cluster.hosts if host.gpus]):
        return False
    if not (usable := all(cluster.map("checking the GPUs", _sees_cuda, hosts, hosts, gpu=True))):
        progress.say("Ray has GPUs, but this build of torch cannot use them. Running on the CPUs")
    return usable


def _sees_cuda(_: str) -> bool:
    import torch

    return torch.cuda.is_available()
