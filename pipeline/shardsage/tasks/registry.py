"""From an objective's name to its Task."""

from pkgutil import resolve_name

from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.job.objectives import OBJECTIVES
from shardsage.nn.card import Model
from shardsage.store.cache import Store
from shardsage.tasks.base import Task


def task_to_train(job: Job, store: Store, parent: Model | None = None) -> Task:
    return _task_class(job.objective)(job, store, parent=parent)


def task_of(model: Model, job: Job, store: Store) -> Task:
    """The task that a model was trained on, with its own split, over the job's present tables."""
    return _task_class(model.card.train.objective)(job, store, model=model)


def _task_class(objective: str) -> type[Task]:
    if objective not in OBJECTIVES:
        raise JobError(f"The model has the objective '{objective}', which this shardsage lacks. Upgrade it.")
    task: type[Task] = resolve_name(OBJECTIVES[objective])
    return task
