"""Evaluate: score the run that LATEST names, and keep the result beside it."""

from typing import Any, Literal

from shardsage.derive.store import Store
from shardsage.embed.manifest import RunManifest
from shardsage.embed.stage import Model
from shardsage.errors import JobError
from shardsage.evaluate.nodes import score_labels, score_neighbors
from shardsage.graph.snapshot import Snapshot
from shardsage.job import Job
from shardsage.records import Record, digest
from shardsage.workdir import Workdir


class Evaluation(Record):
    """The scores of one run."""

    version: Literal[1] = 1
    inputs: str
    """A digest of the run and of the settings that choose the held-out rows."""
    scores: dict[str, Any]


def latest_run(workdir: Workdir, snapshot: Snapshot | None) -> RunManifest:
    run = RunManifest.of(workdir, workdir.runs.current())
    if not run:
        raise JobError(f"There are no embeddings in {workdir.url} yet. Run `shardsage run` first.")
    if not snapshot or run.graph != snapshot.manifest.id:
        raise JobError("The tables have changed since the latest embeddings. Run `shardsage embed` first.")
    return run


def _inputs(job: Job, run: RunManifest) -> str:
    return digest(run.inputs, job.seed, {name: table.task for name, table in job.nodes.items()})


def evaluated(job: Job, run: RunManifest) -> dict[str, Any] | None:
    stored = Evaluation.find(Workdir(job.workdir).evaluation(run.run))
    return stored.scores if stored and stored.inputs == _inputs(job, run) else None


def evaluate(job: Job, store: Store, run: RunManifest) -> dict[str, Any]:
    model = Model.find(store.workdir.models.entry(run.model))
    if not model:
        raise JobError(f"The model {run.model}, which made the latest embeddings, is gone from the workdir.")
    score = score_labels if job.labelled_type else score_neighbors
    scores = {"run": run.run, **score(job, store, run, model)}
    Evaluation(inputs=_inputs(job, run), scores=scores).write(store.workdir.evaluation(run.run))
    return scores
