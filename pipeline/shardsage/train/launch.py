"""Start the trainers, follow them, and start them again when one dies. The driver never imports torch.

Trainers are plain tasks in a placement group. They run in the processes that ingested and will embed, which
saves the ten seconds that Ray Train takes to start its own.
"""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import ray
from ray.exceptions import NodeDiedError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardsage import progress
from shardsage.errors import JobError, RunError
from shardsage.runtime.connection import WORKER_ENV
from shardsage.runtime.executor import Cluster, HostWatch, attempt, kill
from shardsage.runtime.mailbox import Mailbox
from shardsage.runtime.stalls import StallDetector, beating
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Layout
from shardsage.train.plan import Plan

MIN_SHARE = 128  # examples of a batch that are worth a worker of their own
SHORT_JOB = 200_000  # examples in all, which one worker finishes before several have started
MAX_THREADS = 8
RESTARTS = 3  # in a row without a new checkpoint
STALL_SECONDS = 120  # in which no trainer computes; four times as long after each stall
_PLACING_SECONDS = 600
_SAVING_SECONDS = 60


class StallError(RayError):
    """The trainers are alive, but none of them does anything."""


@dataclass(frozen=True)
class ScalingConfig:
    workers: int
    threads: int  # CPUs for each
    gpu: bool  # one for each

    def __str__(self) -> str:
        return f"{self.workers} × {'1 GPU and ' * self.gpu}{self.threads} CPUs"


def check_fit(cluster: Cluster, workers: int | None) -> None:
    if workers and workers > _places(cluster, 1):
        raise JobError(
            f"train.workers is {workers} and each needs a {'GPU' if cluster.gpus else 'CPU'}, but the cluster "
            f"has {_places(cluster, 1)}. Lower train.workers, or add hosts."
        )


def _places(cluster: Cluster, threads: int) -> int:
    return sum(min(h.cpus // threads, h.gpus if cluster.gpus else h.cpus) for h in cluster.hosts)


def share_out(cluster: Cluster, workers: int | None, plan: Plan) -> ScalingConfig:
    """The workers that the hosts have room for, with the most CPUs each at which all find a place."""
    batch_size = min(plan.config.train.batch_size, plan.examples)
    if not workers:
        workers = 1 if plan.steps * batch_size <= SHORT_JOB else max(1, batch_size // MIN_SHARE)
        if plan.learned_ids:  # each would read most of the table and exchange it, so a host gets one
            workers = min(workers, len(cluster.hosts))
    workers = min(workers, _places(cluster, 1))
    threads = next(n for n in range(MAX_THREADS, 0, -1) if _places(cluster, n) >= workers)
    return ScalingConfig(workers, threads, cluster.gpus > 0)


def launch(plan: Plan, cluster: Cluster, layout: Layout, workers: int | None) -> dict[str, Any]:
    """Returns the last attempt's Throughput as a dict. The model does not depend on how many are left."""
    if not cluster.gpus:  # side by side this is free, and embedding needs it in every worker
        cluster.map("loading torch", _load_torch, range(cluster.cpus))
    failures, reached, patience = 0, -1, STALL_SECONDS
    while True:
        scaling, follower = share_out(cluster, workers, plan), _Follower(cluster, plan.steps, patience)
        progress.say(f"Training: {plan.examples:,} examples, {plan.steps:,} steps, {scaling}")
        try:
            return _run(plan, cluster.reader(layout), scaling, follower) | {"workers": scaling.workers}
        except RayError as error:
            resumed_at = follower.seen.get("first_step", reached)
            failures, reached = 1 if resumed_at > reached else failures + 1, resumed_at
            patience *= 4 if isinstance(error, StallError) else 1  # they may have waited for slow storage
            if failures > RESTARTS:
                raise
            progress.say(f"Training was cut off ({type(error).__name__}). Going on from the last checkpoint")
            cluster.regroup()
        finally:
            follower.mailbox.clear()


def _run(plan: Plan, reader: Reader, scaling: ScalingConfig, follower: "_Follower") -> dict[str, Any]:
    group = placement_group([{"CPU": scaling.threads, "GPU": int(scaling.gpu)}] * scaling.workers)
    # A process that has used CUDA stays on its GPU, so a new environment gives GPU trainers new ones.
    env = WORKER_ENV | ({"SHARDSAGE_TRAINERS": follower.mailbox.namespace} if scaling.gpu else {})
    work, tasks = partial(_work, plan, reader, follower.mailbox, scaling), []
    try:
        _await_places(group, scaling, follower)
        for rank in range(scaling.workers):
            options = {
                "num_cpus": scaling.threads,
                "num_gpus": int(scaling.gpu),
                "runtime_env": {"env_vars": env},
            }
            place = PlacementGroupSchedulingStrategy(group, rank)
            tasks.append(
                attempt.options(scheduling_strategy=place, max_retries=0, **options).remote(work, rank)
            )
        return follower.follow(tasks)
    finally:
        kill(tasks)
        remove_placement_group(group)


def _await_places(group: Any, scaling: ScalingConfig, follower: "_Follower") -> None:
    deadline = time.monotonic() + _PLACING_SECONDS
    while not group.wait(2):
        follower.check_hosts()
        if time.monotonic() > deadline:
            raise RunError(f"Other jobs have held the trainers' {scaling} for {_PLACING_SECONDS} s.")


def _load_torch(_: int) -> None:
    import_module("shardsage.train.worker")


def _work(plan: Plan, reader: Reader, mailbox: Mailbox, scaling: ScalingConfig, rank: int) -> None:
    with beating(mailbox):
        from shardsage.train.worker import work

        work(plan, reader, mailbox, rank, scaling.workers, threads=scaling.threads, gpu=scaling.gpu)


class _Follower:
    """Shows and records what the first trainer reports."""

    def __init__(self, cluster: Cluster, steps: int, patience: float) -> None:
        self.mailbox, self._patience = Mailbox(), patience
        self.seen: dict[str, Any] = {}
        self._watch = HostWatch(cluster.hosts)
        self._metrics, self._steps, self._saved_at = cluster.metrics, steps, time.monotonic()

    def follow(self, tasks: list[Any]) -> dict[str, Any]:
        with progress.bar("training", self._steps) as update:
            pending, pulse = tasks, StallDetector(self.mailbox)
            while pending:
                done, pending = ray.wait(pending, timeout=0.5)
                self._look(update)
                self.check_hosts()
                try:
                    _raise_first(done)
                except RayError:  # the others' connections break when one stops with a message
                    for task in ray.wait(pending, num_returns=len(pending), timeout=2)[0] if pending else ():
                        with suppress(RayError):
                            _raise_first([task])
                    raise
                if pending and pulse.still_seconds() > self._patience:
                    raise StallError(f"No trainer has done anything for {self._patience} s.")
        return self.seen

    def check_hosts(self) -> None:
        if self._watch.has_lost_one(needs_gpu=False):
            raise NodeDiedError("A host has left the cluster.")

    def _look(self, update: progress.Update) -> None:
        message = self.mailbox.get("throughput")
        if not message or (now := json.loads(message)) == self.seen:
            return
        before, self.seen = self.seen, now
        rate = now["examples"] / max(now["seconds"], 1e-9)
        values = {"examples_per_second": rate, "seconds_waiting": now["waiting"], "step": now["step"]}
        counts = {name: count - before.get("counts", {}).get(name, 0) for name, count in now["counts"].items()}
        self._metrics.record("train", now["step"], values | now["scores"], counts)
        scores = "".join(f", {name} {value:.4f}" for name, value in now["scores"].items() if name != "val_loss")
        update(now["step"], f"{rate:,.0f} examples/s{scores}")
        if time.monotonic() - self._saved_at > _SAVING_SECONDS:
            self._metrics.save()
            self._saved_at = time.monotonic()


def _raise_first(tasks: list[Any]) -> None:
    for result, _ in ray.get(tasks):
        if isinstance(result, JobError | RunError):
            raise result
