"""Train in this process if the job is short or has its one GPU here, and otherwise on Ray."""

from dataclasses import asdict
from importlib import import_module
from typing import Any

from shardsage import progress
from shardsage.runtime.torch_state import default_torch_state
from shardsage.store.cache import Store
from shardsage.store.most_read import copy_most_read
from shardsage.train.monitor import Monitor
from shardsage.train.plan import Plan
from shardsage.train.scaling import check_fit, fits_one_process

__all__ = ["check_fit", "launch"]


def launch(plan: Plan, store: Store, workers: int | None) -> dict[str, Any]:
    """Returns the first trainer's Throughput as a dict, with the number of `workers`."""
    executor, training = store.executor, plan.training
    if not fits_one_process(plan):
        executor.scale_out()
    if not executor.gpus:  # side by side this is free, and embedding needs it in every worker
        executor.map("loading torch", _load_torch, range(executor.cpus))
    if not executor.ray:
        return _train_here(plan, store) | {"workers": 1}
    from shardsage.train.worker_group import train_on_ray

    copy_most_read(store, [column.table for column in (training.inputs, training.coarse) if column])
    return train_on_ray(plan, store, workers)


def _load_torch(_: int) -> None:
    import_module("shardsage.train.loop")


def _train_here(plan: Plan, store: Store) -> dict[str, Any]:
    from shardsage.nn.tensors import choose_device
    from shardsage.train.loop import Trainer

    progress.say(f"Training: {plan.examples:,} examples, {plan.steps:,} steps, in this process")
    monitor = Monitor(store.executor.metrics)
    with default_torch_state(spare_cpus=1), progress.bar("training", plan.steps) as update:  # for the sampler
        trainer = Trainer(plan, store.reader(), choose_device(store.executor.uses_gpus))
        return asdict(trainer.run(lambda throughput: monitor.show(update, asdict(throughput))))
