"""The verbs. Each returns what `--json` prints: a dict keyed by the stages that ran.

`job` is the path or URL of a job file, or the same keys as a dict. `overrides` is `--set`, as a dict
(`{"train.epochs": 5}`) or as `key=value` strings. Bad input raises JobError.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from shardsage import storage
from shardsage.errors import JobError, from_system
from shardsage.job import JobLike, load_job
from shardsage.job.load import Overrides

if TYPE_CHECKING:
    from shardsage.session import Session

Result = dict[str, dict[str, Any]]

MAX_K = 1_000


def run(job: JobLike, overrides: Overrides = ()) -> Result:
    """Ingest, train, embed and evaluate. A stage whose inputs and settings are unchanged is skipped."""

    def stages(session: "Session") -> None:
        session.train()
        session.embed()
        session.evaluate()

    return _perform(job, overrides, stages, asked=None)


def ingest(job: JobLike, overrides: Overrides = ()) -> Result:
    """Read the tables into the graph store."""
    return _perform(job, overrides, lambda session: session.ingest(), asked="ingest")


def train(job: JobLike, overrides: Overrides = ()) -> Result:
    """Train a model, after ingesting if the tables changed. An interrupted run goes on from its checkpoint."""
    return _perform(job, overrides, lambda session: session.train(), asked="train")


def embed(
    job: JobLike,
    overrides: Overrides = (),
    *,
    run_id: str | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Result:
    """Publish every node's embedding, after ingesting if the tables changed. Never trains.

    `model` names a model's folder, or a workdir for its current model.
    """
    url = storage.absolute(os.fspath(model), os.getcwd()) if model else None
    return _perform(job, overrides, lambda session: session.embed(run_id, url), asked="embed")


def evaluate(job: JobLike, overrides: Overrides = ()) -> Result:
    """Score the published embeddings beside simple baselines."""
    return _perform(job, overrides, lambda session: session.evaluate(), asked="evaluate")


def similar(
    job: JobLike,
    node: str | int,
    overrides: Overrides = (),
    *,
    k: int = 10,
    node_type: str | None = None,
    among: str | None = None,
) -> Result:
    """The nearest neighbours of the node with this id, among its own type or the type `among`."""
    _check_k(k)
    return _perform(job, overrides, lambda session: session.similar(node, node_type, among, k), asked="similar")


def recommend(
    job: JobLike, overrides: Overrides = (), *, k: int = 20, query_type: str | None = None, exact: bool = False
) -> Result:
    """Write the top `k` unseen items of every user, or of every node of `query_type`, as Parquet."""
    _check_k(k)
    return _perform(job, overrides, lambda session: session.recommend(query_type, k, exact), asked="recommend")


def _check_k(k: int) -> None:
    if not 1 <= k <= MAX_K:
        raise JobError(f"k is {k}, but it must be between 1 and {MAX_K:,}.")


def status(job: JobLike, overrides: Overrides = ()) -> Result:
    """What the workdir holds for each stage, and whether it is `current`, `stale` or `missing`."""
    with _session(job, overrides, writes=False) as session:
        return session.status()


def demo(folder: str | os.PathLike[str] = "shardsage-demo", overrides: Overrides = ()) -> Result:
    """Generate a small graph and its job file in `folder`, and run the job."""
    from shardsage.example import write_example

    return run(write_example(os.fspath(folder)), overrides)


def connect() -> AbstractContextManager[None]:
    """A `with` block in which all verbs share one Ray, instead of each starting its own."""
    from shardsage.cluster import runtime

    return runtime.connect()


def _session(job: JobLike, overrides: Overrides, *, writes: bool) -> "Session":
    loaded = load_job(job, overrides)
    from shardsage.session import Session  # after the job's checks, as Ray and Numba take a second to load

    return Session(loaded, writes=writes)


def _perform(
    job: JobLike, overrides: Overrides, stages: Callable[["Session"], Any], asked: str | None
) -> Result:
    """A stage that was asked for by name has an entry even if it had nothing to do."""
    try:
        with _session(job, overrides, writes=asked != "similar") as session:
            stages(session)
    except OSError as error:
        raise from_system(error) from None
    return {
        stage: entry for stage, entry in session.entries.items() if stage == asked or "skipped" not in entry
    }
