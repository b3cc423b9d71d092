"""The machines that tasks run on."""

import math
from dataclasses import dataclass

TASKS_PER_GPU = 8  # on Ray, where each has a CUDA context of its own


@dataclass(frozen=True)
class Host:
    id: str  # Ray's node id
    address: str
    cpus: int  # tasks that run side by side
    gpus: int = 0
    memory: float = math.inf  # bytes that Ray has for tasks


THIS_HOST = Host("here", "127.0.0.1", 1)  # without Ray


def cpus_here() -> int:
    """Unlike torch, joblib knows of a container's quota."""
    import joblib

    return joblib.cpu_count()


def current_host_id() -> str:
    """Of a process that is connected to Ray."""
    import ray

    return ray.get_runtime_context().get_node_id()


def current_address() -> str:
    """At which Ray's other hosts reach this one, for a process that is connected to Ray."""
    import ray

    return ray.util.get_node_ip_address()
