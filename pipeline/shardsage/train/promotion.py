"""The gate: whether a new model is clearly worse than the current one, on rows that neither has learned."""

import sys
from functools import partial
from typing import Literal

import numpy as np

from shardsage import progress
from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.nn.card import Model, ModelConfig
from shardsage.publish.models import check_reads
from shardsage.storage.records import Record
from shardsage.store.cache import Store
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.base import Task
from shardsage.tasks.registry import task_of
from shardsage.tasks.scoring import Scores, merit
from shardsage.train.plan import TrainingPlan, ValidationPlan, plan_training, plan_validation

_FOLDS = 20
_STANDARD_ERRORS = 3  # an equally good model falls this far about once in 300 times


class Verdict(Record):
    """Both models' scores on the same held-out data."""

    version: Literal[1] = 1
    against: str
    """The model that was current."""
    metric: str
    score: float
    score_to_match: float
    noise: float = 0
    """The difference between the two that the draw of those rows could explain."""

    @property
    def fall(self) -> float:
        """The share by which the new model is worse, or 0 if that is within the noise."""
        gap = merit(self.metric, self.score_to_match) - merit(self.metric, self.score)
        scale = abs(self.score_to_match - 0.5 * self.metric.endswith("roc_auc"))  # AUC counts from chance
        return gap / max(scale, sys.float_info.min) if gap > self.noise else 0

    def passes(self, margin: float | None) -> bool:
        return margin is None or self.fall <= margin


def judge(job: Job, store: Store, new: Model, current: Model) -> Verdict | None:
    """None if the two cannot be scored on the same rows."""
    task, new, current = task_of(new, job, store), new.validated.on(job), current.validated
    try:
        verdicts = _compare(task, new, current.on(job))
    except JobError as error:
        if not (verdicts := _compare_with_record(task, new, current)):
            progress.say(f"The new model takes over, as the current one cannot be scored beside it: {error}")
            return None
    return max(verdicts, key=lambda verdict: verdict.fall)  # the main metric's, unless another fell further


def _compare(task: Task, new: Model, current: Model) -> list[Verdict]:
    store, models = task.store, (new, current)
    check_reads(current, store.snapshot)
    if not task.can_score(current.card):
        raise JobError("it was trained to predict something else")
    theirs = task_of(current, task.job, store).roster
    rosters = [*task.rosters, *([theirs] if theirs else [])]
    # Without validation rows, training rows still expose a model that has learned nothing.
    if draw := task.validation(Split.VAL, rosters) or task.validation(Split.TRAIN, []):
        plans = [(m, plan_validation(task, m.card, task.validation_of(m.card, draw))) for m in models]
        return store.executor.map("scoring", partial(_by_validation, store.reader(), current), [plans])[0]
    terms = task.terms(new.card)
    configs = [model.card.model_copy(update={"train": new.card.train}) for model in models]
    work = [(m, config, plan_training(task, config, terms)) for m, config in zip(models, configs, strict=True)]
    return store.executor.map("scoring", partial(_by_loss, store.reader()), [work])[0]


def _compare_with_record(task: Task, new: Model, current: Model) -> list[Verdict]:
    """A model that cannot run under this job, as with other features, may have a score on the same rows."""
    ours, theirs = ((card.labels, card.splits) for card in (new.card, current.card))
    if ours != theirs or not current.card.validation or not (draw := task.validation(Split.VAL, task.rosters)):
        return []
    plans, store = [(new, plan_validation(task, new.card, draw))], task.store
    return store.executor.map("scoring", partial(_by_validation, store.reader(), current), [plans])[0]


def _by_validation(reader: Reader, current: Model, models: list[tuple[Model, ValidationPlan]]) -> list[Verdict]:
    """`models` are the new one and, if it can run, the current one."""
    from shardsage.train.validation import held_out_scores

    validation, *_ = validations = [plan.draw(reader) for _, plan in models]
    if not len(validation.nodes):
        raise JobError("it has learned all of the new model's validation rows")
    ours, *rerun = held_out_scores(validations, models, reader)
    recorded = current.card.validation
    theirs = rerun[0] if rerun else Scores(ours.rows, lambda metric, _: recorded[metric])
    return [_verdict(current, name, ours, theirs) for name in validation.gates_by if rerun or name in recorded]


def _by_loss(reader: Reader, models: list[tuple[Model, ModelConfig, TrainingPlan]]) -> list[Verdict]:
    from shardsage.train.validation import fresh_losses

    ours, theirs = (fresh_losses(*own, reader) for own in models)
    return [_verdict(models[1][0], "loss", ours, theirs)]


def _verdict(current: Model, metric: str, ours: Scores, theirs: Scores) -> Verdict:
    """The standard error of the difference is a jackknife's, which suits any metric and pairs the rows."""
    rows, folds = np.arange(ours.rows), min(_FOLDS, ours.rows)
    subsets = (rows[rows % folds != fold] for fold in range(folds)) if folds > 1 else (rows,)
    gaps = np.array([ours.metric(metric, subset) - theirs.metric(metric, subset) for subset in subsets])
    return Verdict(
        against=current.card.id,
        metric=metric,
        score=ours.metric(metric, rows),
        score_to_match=theirs.metric(metric, rows),
        noise=_STANDARD_ERRORS * float(np.sqrt(folds - 1) * gaps.std()),
    )
