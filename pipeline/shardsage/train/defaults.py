"""Values for the settings that a job leaves out, from the size of its data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardsage.features.labels import Labels
from shardsage.job import Job
from shardsage.job.section import Section
from shardsage.nn.architecture import Architecture
from shardsage.nn.card import TrainConfig
from shardsage.store.snapshot import Snapshot

WEAK_FEATURES = 64  # too few to tell items apart
_ID_TABLE_VALUES = 1 << 26


def _between(examples: float, points: dict[float, float]) -> float:
    """Interpolate on a log scale of the number of examples."""
    return round(float(np.interp(math.log(examples), np.log(list(points)), list(points.values()))), 4)


def _filled(section: Section, defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: defaults.get(name) if value is None else value for name, value in section}


def id_types(job: Job, snapshot: Snapshot) -> list[str]:
    types, wanted = snapshot.manifest.node_types, job.model.id_embeddings
    if wanted is None and job.objective == "link":
        return [node_type.name for node_type in types if sum(node_type.features.values()) < WEAK_FEATURES]
    return [node_type.name for node_type in types] if wanted else []


def dim_of(job: Job) -> int:
    return job.model.dim or (128 if job.objective == "link" else 256)


def max_ids(job: Job) -> int:
    return job.model.max_ids or _ID_TABLE_VALUES // dim_of(job)


def choose_architecture(job: Job, examples: int, features: int, types: list[str], id_rows: int) -> Architecture:
    """The fewer the labels, the stronger the regularisation."""
    supervised, link = job.objective in ("supervised", "joint"), job.objective == "link"
    pinsage = job.model.kind == "pinsage"
    fanouts = job.model.fanouts or ([10, 10] if pinsage else [20] if link else [10, 25])
    defaults = {
        "aggregator": "meanpool" if pinsage else "mean",
        "fanouts": fanouts,
        "dim": dim_of(job),
        "dense_layers": 2 if pinsage else 0,
        "normalize": "each" if pinsage else "end",
        "dropout": _between(examples, {250: 0.8, 5e3: 0.5, 5e4: 0.1, 1e6: 0}) if supervised else 0,
        "input_dropout": _between(examples / features, {0.5: 0.5, 50: 0})
        if features >= 100 and not link
        else 0,
        "layer_norm": len(fanouts) > 2 or (supervised and features >= 100 and 1_000 <= examples < 20_000),
        "residual": len(fanouts) > 2,
    }
    return Architecture(**_filled(job.model, defaults), id_types=types, id_rows=id_rows)


def choose_train_config(
    job: Job, examples: int, labels: Labels | None, homophilous: Callable[[], bool], has_ids: bool
) -> TrainConfig:
    """Small data gets enough epochs to make a few hundred steps; huge data gets one pass."""
    link = job.objective == "link"
    if link:  # a batch's edges carry no messages, so they must be a small share of all
        fitting = np.clip(2 ** math.floor(math.log2(examples / 32)), 4, 8192)
        steps = _between(examples, {1e3: 200, 1e5: 300, 1e6: 1000, 1e8: 20_000})
    else:
        fitting = np.clip(2 ** math.floor(math.log2(examples / 8)), 256, 1024)
        steps = _between(examples, {250: 80, 5e3: 300, 5e4: 2000, 1e7: 20_000})
    few_labels = labels and labels.task == "classes" and _between(examples / labels.outputs, {30: 1, 100: 0})
    batch_size = job.train.batch_size or int(fitting)
    epochs = job.train.epochs or max(1, round(steps / math.ceil(examples / batch_size)))
    defaults = {
        "objective": job.objective,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": (0.0005 if has_ids else 0.002) if link else 0.005,
        "weight_decay": _between(examples, {250: 0.1, 5e4: 0.01}),
        "negatives": {"softmax": 1024, "margin": 500}[job.train.loss] if link else 20,
        "smoothness": few_labels if few_labels and homophilous() else 0,
        "temperature": 0.1 if link else 0.5,
    }
    settings = _filled(job.train, defaults)
    if job.train.patience == "auto":
        settings["patience"] = None if job.objective == "unsupervised" else max(10, epochs // 2)
    return TrainConfig(seed=job.seed, **settings)
