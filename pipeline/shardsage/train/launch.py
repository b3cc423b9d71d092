"""Start the trainers through Ray Train, and follow them. The driver never imports torch."""

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from shardsage import progress, storage
from shardsage.cluster.hosts import Cluster
from shardsage.cluster.mailbox import Mailbox
from shardsage.cluster.reader import Reader
from shardsage.cluster.runtime import WORKER_ENV
from shardsage.errors import JobError, RunError
from shardsage.train.plan import Plan

MIN_SHARE = 128  # examples of a batch that are worth a worker of their own
MAX_THREADS = 8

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


def share_out(cluster: Cluster, workers: int | None, batch_size: int) -> tuple[int, int]:
    """The number of workers, and the most CPUs each at which all find a host."""
    workers = workers or max(1, min(cluster.cpus, batch_size // MIN_SHARE))
    fitting = (n for n in range(MAX_THREADS, 0, -1) if sum(h.cpus // n for h in cluster.hosts) >= workers)
    return workers, next(fitting)


def _work(plan: Plan, reader: Reader, mailbox: Mailbox, threads: int) -> None:
    from shardsage.train.worker import work

    work(plan, reader, mailbox, threads)


def launch(plan: Plan, reader: Reader, workers: int, threads: int, scratch: str) -> dict[str, Any]:
    """Returns the trainers' Throughput as a dict."""
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray.train import TrainingFailedError
    from ray.train.v2.api.config import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    mailbox = Mailbox()
    fs, path = storage.filesystem(scratch)
    trainer = DataParallelTrainer(
        lambda: _work(plan, reader, mailbox, threads),
        scaling_config=ScalingConfig(num_workers=workers, resources_per_worker={"CPU": threads}),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=mailbox.namespace,
            storage_path=path,
            storage_filesystem=None if storage.is_local(scratch) else PyFileSystem(FSSpecHandler(fs)),
            worker_runtime_env={"env_vars": WORKER_ENV},
        ),
    )
    try:
        with (
            mock.patch.dict(os.environ, _RAY_TRAIN_ENV),
            # Ray Train's handler would turn Ctrl-C into exit status 0, and stay in place afterwards.
            mock.patch.object(trainer, "_register_sigint_handler"),
            _following(mailbox, plan.steps),
        ):
            trainer.fit()
        return json.loads(mailbox.get("throughput") or "{}")
    except TrainingFailedError:
        for kind in (JobError, RunError):
            if message := mailbox.get(kind.__name__):
                raise kind(message.decode()) from None
        raise
    finally:
        mailbox.clear()
        storage.remove(f"{scratch}/{mailbox.namespace}")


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
