"""Evaluate: score the run that LATEST names, and keep the result beside it."""

from typing import Any, Literal

from shardsage.errors import JobError
from shardsage.evaluate.links import score_links
from shardsage.evaluate.nodes import score_labels, score_neighbors
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest
from shardsage.storage.records import Record, digest
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store


class Evaluation(Record):
    """The scores of one run."""

    version: Literal[1] = 1
    inputs: str
    """A digest of the run and of the settings that choose the held-out rows."""
    scores: dict[str, Any]


def _inputs(job: Job, run: RunManifest) -> str:
    return digest(
        run.inputs,
        job.seed,
        job.objective == "link",
        job.target_relation,
        {name: table.task for name, table in job.nodes.items()},
    )


def evaluated(job: Job, run: RunManifest) -> dict[str, Any] | None:
    stored = Evaluation.find(Workdir(job.workdir).evaluation(run.run))
    return stored.scores if stored and stored.inputs == _inputs(job, run) else None


def evaluate(job: Job, store: Store, run: RunManifest) -> dict[str, Any]:
    model = Model.find(store.workdir.models.entry(run.model))
    if not model:
        raise JobError(f"The model {run.model}, which made the latest embeddings, is gone from the workdir.")
    score = score_links if job.objective == "link" else score_labels if job.labelled_type else score_neighbors
    scores = {"run": run.run, **score(job, store, run, model)}
    Evaluation(inputs=_inputs(job, run), scores=scores).write(store.workdir.evaluation(run.run))
    return scores
