"""Start the trainers and follow them. The driver never imports torch."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray

from shardsage import progress, storage
from shardsage.cluster.hosts import Cluster
from shardsage.cluster.mailbox import Mailbox
from shardsage.cluster.reader import Reader
from shardsage.cluster.runtime import WORKER_ENV
from shardsage.errors import JobError, RunError
from shardsage.train.plan import Plan

MIN_SHARE = 128  # examples of a batch that are worth a worker of their own
SHORT_JOB = 200_000  # examples in all, which one worker finishes before several have started
MAX_THREADS = 8
RESTARTS = 3  # from the last checkpoint, after a trainer dies

_RAY_TRAIN_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",  # it notices the end of training no sooner
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def check_fit(cluster: Cluster, workers: int | None) -> None:
    if workers and workers > cluster.cpus:
        raise JobError(
            f"train.workers is {workers} and each needs a CPU, but the cluster has {cluster.cpus}. "
            "Lower train.workers or add hosts."
        )


def share_out(cluster: Cluster, workers: int | None, plan: Plan) -> tuple[int, int]:
    """The number of workers, and the most CPUs each at which all find a host."""
    batch_size = min(plan.design.recipe.batch_size, plan.examples)
    if not workers:
        # Workers would each read most of an id table and exchange it, so a host gets one with many threads.
        most = (
            1
            if plan.steps * batch_size <= SHORT_JOB
            else len(cluster.hosts)
            if plan.learned_ids
            else cluster.cpus
        )
        workers = max(1, min(most, batch_size // MIN_SHARE))
    fitting = (n for n in range(MAX_THREADS, 0, -1) if sum(h.cpus // n for h in cluster.hosts) >= workers)
    return workers, next(fitting)


def launch(plan: Plan, reader: Reader, workers: int, threads: int, scratch: str) -> dict[str, Any]:
    """Returns the trainers' Throughput as a dict."""
    mailbox = Mailbox()

    def work() -> None:
        from shardsage.train.worker import work

        work(plan, reader, mailbox, workers, threads)

    try:
        with _following(mailbox, plan.steps):
            if workers == 1:
                _run_alone(work, threads)
            else:
                _run_together(work, workers, threads, f"{scratch}/{mailbox.namespace}")
        for kind in (JobError, RunError):
            if message := mailbox.get(kind.__name__):
                raise kind(message.decode())
        return json.loads(mailbox.get("throughput") or "{}")
    finally:
        mailbox.clear()


def _run_alone(work: Callable[[], None], threads: int) -> None:
    """One trainer needs no process group, and a task spares it the ten seconds of Ray Train's start."""
    options = {"num_cpus": threads, "max_retries": RESTARTS, "retry_exceptions": True}
    task = ray.remote(work).options(runtime_env={"env_vars": WORKER_ENV}, **options).remote()
    try:
        ray.get(task)
    except KeyboardInterrupt:
        ray.cancel(task, force=True)
        raise


def _run_together(work: Callable[[], None], workers: int, threads: int, scratch: str) -> None:
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    fs, path = storage.filesystem(scratch)
    trainer = DataParallelTrainer(
        work,
        scaling_config=ScalingConfig(num_workers=workers, resources_per_worker={"CPU": threads}),
        run_config=RunConfig(  # type: ignore[arg-type]
            storage_path=path,
            storage_filesystem=None if storage.is_local(scratch) else PyFileSystem(FSSpecHandler(fs)),
            failure_config=FailureConfig(max_failures=RESTARTS),
            worker_runtime_env={"env_vars": WORKER_ENV},
        ),
    )
    try:
        # Ray Train's own handler would turn Ctrl-C into exit status 0, and stay in place afterwards.
        with (
            mock.patch.dict(os.environ, _RAY_TRAIN_ENV),
            mock.patch.object(trainer, "_register_sigint_handler"),
        ):
            trainer.fit()
    finally:
        storage.remove(scratch)


@contextmanager
def _following(mailbox: Mailbox, steps: int) -> Iterator[None]:
    """Show the trainers' progress."""
    done = threading.Event()

    def follow(update: progress.Update) -> None:
        while not done.wait(0.5):
            if message := mailbox.get("throughput"):
                seen = json.loads(message)
                rate = seen["examples"] / max(seen["seconds"], 1e-9)
                update(seen["step"], f"{rate:,.0f} examples/s, {seen['note']}".rstrip(", "))

    with progress.bar("training", steps) as update:
        thread = threading.Thread(target=follow, args=(update,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
