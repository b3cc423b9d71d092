"""Values for the settings that a job leaves out, from the size of its data."""

import math
from typing import Any

import numpy as np

from shardsage.job import Job
from shardsage.job.schema import Objective, Section
from shardsage.model.card import Architecture, Recipe


def objective_of(job: Job) -> Objective:
    return job.train.objective or ("supervised" if job.labelled_type else "unsupervised")


def _between(examples: int, points: dict[float, float]) -> float:
    """Interpolate on a log scale of the number of examples."""
    return round(float(np.interp(math.log(examples), np.log(list(points)), list(points.values()))), 4)


def _filled(section: Section, defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: defaults.get(name) if value is None else value for name, value in section}


def choose_architecture(job: Job, examples: int, features: int) -> Architecture:
    """The fewer the labels, the stronger the regularisation."""
    supervised = objective_of(job) != "unsupervised"
    fanouts = job.model.fanouts or [10, 25]
    defaults = {
        "aggregator": "mean",
        "fanouts": fanouts,
        "dim": 256,
        "normalize": "end",
        "dropout": _between(examples, {5e3: 0.5, 5e4: 0.1, 1e6: 0}) if supervised else 0,
        "input_dropout": _between(examples, {10 * features: 0.5, 100 * features: 0}) * (features >= 100),
        "layer_norm": len(fanouts) > 2,
        "residual": len(fanouts) > 2,
    }
    return Architecture(**_filled(job.model, defaults))


def choose_recipe(job: Job, examples: int) -> Recipe:
    """Small data gets enough epochs to make a few hundred steps; huge data gets one pass."""
    objective = objective_of(job)
    batch_size = job.train.batch_size or int(np.clip(2 ** math.floor(math.log2(examples / 8)), 256, 1024))
    steps = _between(examples, {250: 150, 5e3: 500, 5e4: 2000, 1e7: 20_000})
    epochs = job.train.epochs or max(1, round(steps / math.ceil(examples / batch_size)))
    defaults = {
        "objective": objective,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": 0.005,
        "weight_decay": _between(examples, {250: 0.1, 5e4: 0.01}),
        "negatives": 20,
        "temperature": 0.5,
    }
    settings = _filled(job.train, defaults)
    if job.train.patience == "auto":
        settings["patience"] = None if objective == "unsupervised" else max(10, epochs // 2)
    return Recipe(seed=job.seed, **settings)
