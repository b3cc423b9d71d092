"""Start the trainers on Ray, follow them, and start them again when one dies.

Trainers are plain tasks in a placement group. They run in the processes that ingested and will embed, which
saves the ten seconds that Ray Train takes to start its own.
"""

import json
import time
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import NodeDiedError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardsage import progress
from shardsage.errors import JobError, RunError
from shardsage.runtime.cluster import HostWatch, attempt, attempt_on_gpu, kill
from shardsage.runtime.executor import Executor
from shardsage.runtime.mailbox import Mailbox
from shardsage.runtime.stalls import StallDetector, heartbeat
from shardsage.store.cache import Store
from shardsage.store.reader import Reader
from shardsage.train.monitor import Monitor
from shardsage.train.plan import Plan
from shardsage.train.scaling import ScalingConfig, choose_scaling

RESTARTS = 3  # in a row without a new checkpoint
STALL_SECONDS = 120  # in which no trainer computes; four times as long after each stall
_PLACING_SECONDS = 600


class StallError(RayError):
    """The trainers are alive, but none of them does anything."""


def train_on_ray(plan: Plan, store: Store, workers: int | None) -> dict[str, Any]:
    """Returns the last attempt's Throughput as a dict. The model does not depend on how many are left."""
    executor, failures, reached, patience = store.executor, 0, -1, STALL_SECONDS
    while True:
        scaling, supervisor = (
            choose_scaling(executor, workers, plan),
            _Supervisor(executor, plan.steps, patience),
        )
        progress.say(f"Training: {plan.examples:,} examples, {plan.steps:,} steps, {scaling}")
        try:
            return _run(plan, store.reader(), scaling, supervisor) | {"workers": scaling.workers}
        except RayError as error:
            resumed_at = supervisor.monitor.latest.get("first_step", reached)
            failures, reached = 1 if resumed_at > reached else failures + 1, resumed_at
            patience *= 4 if isinstance(error, StallError) else 1  # they may have waited for slow storage
            if failures > RESTARTS:
                raise
            progress.say(f"Training was cut off ({type(error).__name__}). Going on from the last checkpoint")
            executor.regroup()
        finally:
            supervisor.mailbox.clear()


def _run(plan: Plan, reader: Reader, scaling: ScalingConfig, supervisor: "_Supervisor") -> dict[str, Any]:
    strategy = "SPREAD" if plan.learned_ids else "PACK"  # id vectors need the memory of every host
    group = placement_group([{"CPU": scaling.cpus, "GPU": int(scaling.gpu)}] * scaling.workers, strategy)
    trainer = attempt_on_gpu if scaling.gpu else attempt
    options = {"num_cpus": scaling.cpus, "num_gpus": int(scaling.gpu), "max_retries": 0}
    work, tasks = partial(_work, plan, reader, supervisor.mailbox, scaling), []
    try:
        _await_places(group, scaling, supervisor)
        for rank in range(scaling.workers):
            place = PlacementGroupSchedulingStrategy(group, rank)
            tasks.append(trainer.options(scheduling_strategy=place, **options).remote(work, rank))
        return supervisor.follow(tasks)
    finally:
        kill(tasks)
        remove_placement_group(group)


def _await_places(group: Any, scaling: ScalingConfig, supervisor: "_Supervisor") -> None:
    deadline = time.monotonic() + _PLACING_SECONDS
    while not group.wait(2):
        supervisor.check_hosts()
        if time.monotonic() > deadline:
            raise RunError(f"Other jobs have held the trainers' {scaling} for {_PLACING_SECONDS} s.")


def _work(plan: Plan, reader: Reader, mailbox: Mailbox, scaling: ScalingConfig, rank: int) -> None:
    with heartbeat(mailbox, waits_by_spinning=scaling.gpu):
        from shardsage.train.worker import work

        work(plan, reader, mailbox, rank, scaling.workers, threads=scaling.threads, gpu=scaling.gpu)


class _Supervisor:
    """Waits for the trainers of one attempt, and raises what stops them."""

    def __init__(self, executor: Executor, steps: int, patience: float) -> None:
        self.mailbox, self._patience = Mailbox(), patience
        self._watch = HostWatch(executor.hosts)
        self.monitor, self._steps = Monitor(executor.metrics), steps

    def follow(self, tasks: list[Any]) -> dict[str, Any]:
        with progress.bar("training", self._steps) as update:
            pending, stalls = tasks, StallDetector(self.mailbox)
            while pending:
                done, pending = ray.wait(pending, timeout=0.5)
                if message := self.mailbox.get("throughput"):
                    self.monitor.show(update, json.loads(message))
                self.check_hosts()
                try:
                    _raise_first(done)
                except RayError:  # the others' connections break when one stops with a message
                    for task in ray.wait(pending, num_returns=len(pending), timeout=2)[0] if pending else ():
                        with suppress(RayError):
                            _raise_first([task])
                    raise
                if pending and stalls.stalled_seconds(message) > self._patience:
                    raise StallError(f"No trainer has done anything for {self._patience} s.")
        return self.monitor.latest

    def check_hosts(self) -> None:
        if self._watch.has_lost_one(needs_gpu=False):
            raise NodeDiedError("A host has left the cluster.")


def _raise_first(tasks: list[Any]) -> None:
    for result, _ in ray.get(tasks):
        if isinstance(result, JobError | RunError):
            raise result
