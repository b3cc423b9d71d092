"""Jobs that validation compares. For `tune`, one for each combination of the values to try."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from shardsage.errors import JobError
from shardsage.job.load import JobLike, Overrides, load_job, parsed
from shardsage.job.schema import Job

MAX_CANDIDATES = 256

_OF_TABLES = r"(nodes|edges|labels)\..+\.(features|kinds(\..+)?|directed|weight)"
_OF_MODELS = r"seed|text_encoder|model\..+|train\..+"
_NOT_OF_MODELS = r"train\.(workers|checkpoint_seconds|warm_start|keep_space|promotion_margin)"


@dataclass(frozen=True)
class Candidate:
    settings: dict[str, Any]  # by dotted key
    job: Job

    @property
    def assignments(self) -> list[str]:
        """As `--set` takes them."""
        return [f"{key}={_spelt(value)}" for key, value in self.settings.items()]

    def __str__(self) -> str:
        return " ".join(self.assignments)


def with_defaults(job: Job, settings: dict[str, Any]) -> Candidate:
    """With those of these `model` and `train` keys that the job leaves open."""
    taken = {}
    for key, value in settings.items():
        name, _, field = key.partition(".")
        if dict(section := getattr(job, name)).get(field, "") is None:
            taken[key] = value
            job = job.model_copy(update={name: section.model_validate(dict(section) | {field: value})})
    return Candidate(taken, job)


def candidates(job: JobLike, tries: Overrides, overrides: Overrides) -> list[Candidate]:
    """All are checked before any is trained. Each starts afresh, as the current model would favour its like."""
    grid: dict[str, list[Any]] = {}
    for key, values in parsed(tries, "--try"):
        _check(key, values, grid)
        grid[key] = [value for i, value in enumerate(values) if value not in values[:i]]
    if not grid:
        raise JobError("There is nothing to try. Name some values, as in --try 'model.dim=[64,256]'.")
    if (count := math.prod(map(len, grid.values()))) > MAX_CANDIDATES:
        raise JobError(
            f"That makes {count:,} combinations, and the limit is {MAX_CANDIDATES}. Try fewer values."
        )
    fixed = {key: value for key, value in parsed(overrides) if key not in grid} | {"train.warm_start": False}
    combinations = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return [Candidate(settings, load_job(job, fixed | settings)) for settings in combinations]


def _check(key: str, values: Any, earlier: dict[str, list[Any]]) -> None:
    if not isinstance(values, list | tuple | range) or not values:
        raise JobError(f"--try {key}: give a list of values, as in --try '{key}=[a,b]'.")
    if key in earlier:
        raise JobError(f"--try {key} is given twice. Put its values in one list.")
    if re.fullmatch(_NOT_OF_MODELS, key) or not re.fullmatch(f"{_OF_TABLES}|{_OF_MODELS}", key):
        raise JobError(
            f"--try {key}: validation cannot compare that, as it changes either the questions or nothing "
            "in the model. Try keys below model and train, text_encoder, or a table's features, kinds, "
            "weight or directed."
        )


def _spelt(value: Any) -> str:
    is_word = (
        isinstance(value, str) and re.fullmatch(r"[\w./@-]+", value) and parsed([f"k={value}"])[0][1] == value
    )
    return value if is_word else json.dumps(value, separators=(",", ": "), ensure_ascii=False, default=str)
