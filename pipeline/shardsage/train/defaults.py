"""Values for the settings that a job leaves out, from the size of its data. A task can set its own."""

import math
from typing import Any

from shardsage.features.learned_ids import widest_default
from shardsage.job.section import Section
from shardsage.nn.architecture import Architecture
from shardsage.nn.backend import Backend
from shardsage.nn.card import TrainConfig
from shardsage.tasks.base import Task, between, input_dropout, power_of_two
from shardsage.tasks.fanouts import within_budget

_INNER, _OUTER = 10, 25  # fanouts
_NEIGHBORS = 2 * _INNER  # of a seed, over all its relations
_MAX_BATCH = 1024
_PINSAGE = {"fanouts": [10, 10], "dense_layers": 2}


def _filled(section: Section, defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: defaults.get(name) if value is None else value for name, value in section}


def _inner_fanout(task: Task, *, typed: bool) -> int:
    """A batch holds each node once, so a small graph needs no budget."""
    store = task.store
    if not typed or store.snapshot.node_count <= _NEIGHBORS * _MAX_BATCH:
        return _INNER
    seeds = {name for labels in task.labels for name in labels.types} or store.layout.types
    return within_budget(store.snapshot, seeds, _INNER, _NEIGHBORS)


def choose_architecture(task: Task, features: int, *, typed: bool) -> Architecture:
    """Without `id_rows`, which is known once the ids are chosen."""
    model = task.job.model
    defaults: dict[str, Any] = {
        "aggregator": task.aggregator,
        "fanouts": [_inner_fanout(task, typed=typed), _OUTER],
        "typed": False,  # until the inputs are known
        "quantiles": 0,
        "dim": 256,
        "dense_layers": 0,
        "normalize": "each" if model.kind == "pinsage" else "end",
        "dropout": 0,
        "input_dropout": input_dropout(task.count, features),
        "layer_norm": False,
        "residual": False,
        **task.model_defaults(features),
    }
    if model.kind == "pinsage" and defaults["normalize"] != "none":  # or its ReLUs would lose the lengths
        defaults |= _PINSAGE
    if len(model.fanouts or defaults["fanouts"]) > 2:
        defaults |= {"layer_norm": True, "residual": True}
    wanted = task.spectral_start or model.id_embeddings
    id_types = {None: task.id_types(), True: list(task.store.layout.types), False: []}[wanted]
    ids = sum(task.store.snapshot.node_type(name).count for name in id_types)
    defaults["dim"] = min(defaults["dim"], widest_default(min(ids, model.max_ids or ids)))
    return Architecture(
        **_filled(model, defaults), id_types=id_types, id_rows=0, spectral_start=task.spectral_start
    ).on(Backend.of(task.job))


def choose_train_config(task: Task, architecture: Architecture) -> TrainConfig:
    """Small data gets enough epochs to make a few hundred steps; huge data gets one pass."""
    job, examples, own = task.job, task.count, task.train_defaults(architecture)
    defaults: dict[str, Any] = {
        "objective": job.objective,
        "batch_size": min(power_of_two(examples / 8, 256, _MAX_BATCH), own.get("max_batch_size", math.inf)),
        "steps": between(examples, {250: 80, 5e3: 300, 5e4: 2000, 1e7: 20_000}),
        "learning_rate": 0.005,
        "weight_decay": between(examples, {250: 0.1, 5e4: 0.01}),
        "l2": 0,
        "neighbor_l2": 0,
        "average_weights": False,
        "negatives": 20,
        "smoothness": 0,
        "temperature": 0.5,
        **own,
    }
    steps_per_epoch = math.ceil(examples / (job.train.batch_size or defaults["batch_size"]))
    settings = _filled(job.train, {"epochs": max(1, round(defaults["steps"] / steps_per_epoch))} | defaults)
    if job.train.patience == "auto":
        # An average's scores rise and fall smoothly, so its peak shows sooner.
        fewest, share = (5, 5) if job.train.average_weights else (10, 2)
        settings["patience"] = own.get("patience", max(fewest, settings["epochs"] // share))
    return TrainConfig(seed=job.seed, **settings)
