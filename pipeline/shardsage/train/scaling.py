"""How many trainers there are, and what each gets."""

import math
from dataclasses import dataclass

from shardsage.errors import JobError
from shardsage.runtime.executor import Executor
from shardsage.runtime.threads import MAX_THREADS
from shardsage.train.plan import Plan

MIN_SHARE = 128  # examples of a batch that are worth a worker of their own
SHORT_JOB = 200_000  # examples in all, which one worker finishes before several have started
_SMALL_ID_BYTES = 256 << 20  # of id vectors, which any one process may hold
_HISTORY_COST = 0.2  # of an example: one hop, and a step reads each of its queries once


@dataclass(frozen=True)
class ScalingConfig:
    workers: int
    cpus: float  # for each
    gpu: bool  # one for each

    @property
    def threads(self) -> int:
        return math.ceil(self.cpus)

    def __str__(self) -> str:
        return f"{self.workers} × {'1 GPU and ' * self.gpu}{self.cpus:g} CPUs"


def check_fit(executor: Executor, workers: int | None) -> None:
    if workers and workers > _places(executor, 1) and not _share_a_cpu(executor, workers):
        raise JobError(
            f"train.workers is {workers} and each needs a {'GPU' if executor.gpus else 'CPU'}, but the cluster "
            f"has {_places(executor, 1)}. Lower train.workers, or add hosts."
        )


def fits_one_process(plan: Plan) -> bool:
    """Linear and history models sum the outer hop before any product. Others work on each of its rows."""
    architecture = plan.config.architecture
    cost = (
        _HISTORY_COST if architecture.reads_history else 1 if architecture.linear else architecture.fanouts[-1]
    )
    if plan.training.hops[0][0].past:  # whose default fanouts keep to a budget
        cost = 1
    return plan.steps * _batch_size(plan) * cost <= SHORT_JOB and plan.id_bytes <= _SMALL_ID_BYTES


def choose_scaling(executor: Executor, workers: int | None, plan: Plan) -> ScalingConfig:
    """The workers that the hosts have room for, with the most CPUs each at which all find a place."""
    if _share_a_cpu(executor, workers):
        return ScalingConfig(2, 0.5, gpu=False)
    if not workers:
        workers = 1 if plan.steps * _batch_size(plan) <= SHORT_JOB else max(1, _batch_size(plan) // MIN_SHARE)
        if (
            plan.learned_ids
        ):  # each exchanges its batch's rows, so a host gets one. Large tables need many hosts
            workers = min(max(workers, -(-plan.id_bytes // _SMALL_ID_BYTES)), len(executor.hosts))
    workers = min(workers, _places(executor, 1))
    threads = next(n for n in range(MAX_THREADS, 0, -1) if _places(executor, n) >= workers)
    return ScalingConfig(workers, threads, executor.gpus > 0)


def _share_a_cpu(executor: Executor, workers: int | None) -> bool:
    """So that any machine can try distributed training."""
    return (workers, executor.cpus, executor.gpus) == (2, 1, 0)


def _batch_size(plan: Plan) -> int:
    return min(plan.config.train.batch_size, plan.examples)


def _places(executor: Executor, threads: int) -> int:
    return sum(min(h.cpus // threads, h.gpus if executor.gpus else h.cpus) for h in executor.hosts)
