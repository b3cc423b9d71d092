"""The verbs. Each returns what `--json` prints: a dict keyed by the stages that ran.

`job` is the path or URL of a job file, or the same keys as a dict. `overrides` is `--set`, as a dict
(`{"train.epochs": 5}`) or as `key=value` strings. Bad input raises JobError.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from shardsage import storage
from shardsage.errors import JobError, from_system
from shardsage.job import JobLike, load_job
from shardsage.job.load import Overrides, parsed
from shardsage.publish.run_ids import check_run_id
from shardsage.storage.workdir import Workdir

if TYPE_CHECKING:
    import pyarrow as pa

    from shardsage.job import Job
    from shardsage.serve.batches import Batches
    from shardsage.serve.online import Embedder
    from shardsage.session import Session

Result = dict[str, dict[str, Any]]
Path = str | os.PathLike[str]

MAX_K = 1_000


def init(
    nodes: Path | Sequence[Path] | None = None, edges: Path | None = None, output: Path = "job.yaml"
) -> Result:
    """Look at the tables, and write a commented job file.

    Give a list of tables or a folder of them; or a node table, which may be None, and an edge table.
    """
    from shardsage.ingest.inputs import Inputs
    from shardsage.ingest.plan import make_plan
    from shardsage.tables.init.writing import write_job

    def check(job: "Job") -> None:
        make_plan(job, Inputs.find(job), None)

    started = time.perf_counter()
    tables = [nodes] if isinstance(nodes, str | os.PathLike) else nodes or []
    entry = write_job([_url(table) for table in (*tables, edges) if table], _url(output), check)
    return {"init": {"seconds": round(time.perf_counter() - started, 3), **entry}}


def run(job: JobLike, overrides: Overrides = (), *, run_id: str | None = None) -> Result:
    """Ingest, train, embed and evaluate. A stage whose inputs and settings are unchanged is skipped."""
    return _perform(job, overrides, lambda session: session.run(), asked=None, run_id=run_id)


def ingest(job: JobLike, overrides: Overrides = (), *, run_id: str | None = None) -> Result:
    """Read the tables into the graph store. Where files were only added, only those are read."""

    def stages(session: "Session") -> None:
        session.lease.take("store", wait=True)  # to the end, so that it is taken over if this one dies
        session.ingest()

    return _perform(job, overrides, stages, asked="ingest", run_id=run_id)


def train(job: JobLike, overrides: Overrides = (), *, run_id: str | None = None) -> Result:
    """Train a model, after ingesting if the tables changed. An interrupted run goes on from its checkpoint."""
    return _perform(job, overrides, lambda session: session.train(), asked="train", run_id=run_id)


def tune(job: JobLike, tries: Overrides, overrides: Overrides = (), *, run_id: str | None = None) -> Result:
    """Train each combination of `tries`, such as `{"model.dim": [64, 256]}`, and rank them by validation.

    Nothing is published, no model becomes current, and test rows are not scored.
    """
    from shardsage.job.grid import candidates

    started, overrides = time.perf_counter(), dict(parsed(overrides))
    loaded, grid = load_job(job, overrides), candidates(job, tries, overrides)
    from shardsage import tuning

    try:
        entry = tuning.tune(loaded, grid, run_id)
    except OSError as error:
        raise from_system(error) from None
    return {"tune": {"seconds": round(time.perf_counter() - started, 3), **entry}}


def embed(
    job: JobLike,
    overrides: Overrides = (),
    *,
    run_id: str | None = None,
    model: Path | None = None,
    only: Any = None,
    since: str | None = None,
    replace: bool = False,
    latest: bool = False,
) -> Result:
    """Publish every node's embedding, after ingesting if the tables changed. Never trains.

    `model` names a model's folder, or a workdir for its current model. `only` is a table of ids: a path, or
    one in memory. `since` names a run, or LATEST, whose unaffected rows are carried over. `replace` allows a
    run id that holds other embeddings, and `latest` moves LATEST even to an earlier date.
    """

    def stages(session: "Session") -> None:
        from shardsage.publish.request import Request

        listed = _table_url(only, session)
        session.embed(Request(run_id, _url(model) if model else None, listed, since, replace, latest))

    return _perform(job, overrides, stages, asked="embed", run_id=run_id, trusting=only is not None)


def evaluate(job: JobLike, overrides: Overrides = ()) -> Result:
    """Score the published embeddings beside simple baselines."""
    return _perform(job, overrides, lambda session: session.evaluate(), asked="evaluate")


def verify(job: JobLike, run_id: str = "LATEST", overrides: Overrides = ()) -> Result:
    """Check a published run's files against its checksums. Raises RunError if any differs."""
    from shardsage.publish import verification
    from shardsage.publish.manifest import RunManifest

    check_run_id(run_id, or_latest=True)
    return _timed_stage(
        job, overrides, "verify", lambda at: verification.verify(at, RunManifest.named(at, run_id))
    )


def rollback(
    job: JobLike, run_id: str | None = None, overrides: Overrides = (), *, with_model: bool = False
) -> Result:
    """Verify an earlier run, by default the one before the latest, and point LATEST at it."""
    from shardsage.publish.latest import roll_back

    check_run_id(run_id)
    return _timed_stage(job, overrides, "rollback", lambda at: roll_back(at, run_id, with_model=with_model))


def prune(job: JobLike, overrides: Overrides = (), *, keep: int | None = None, models: bool = False) -> Result:
    """Delete unfinished runs; with `keep`, all but that many published ones; with `models`, unused models."""
    from shardsage.publish import retention

    if keep is not None and keep < 1:
        raise JobError(f"keep is {keep}, but at least one run stays.")
    return _timed_stage(job, overrides, "prune", lambda at: retention.prune(at, keep, models=models))


def vectors(job: JobLike, node_type: str | None = None, overrides: Overrides = ()) -> "pa.Table":
    """The latest run's rows of one node type, checked against its manifest. An only type needs no name."""
    from shardsage.publish.reading import latest_rows

    return latest_rows(Workdir(load_job(job, overrides).workdir), node_type)


def load(job: JobLike, overrides: Overrides = (), *, model: Path | None = None) -> "Embedder":
    """The latest run's model with the graph as last ingested, to embed new nodes in this process."""
    from shardsage.serve.online import Embedder

    return Embedder.open(load_job(job, overrides), _url(model) if model else None)


def batches(
    job: JobLike, split: str = "train", overrides: Overrides = (), *, name: str | None = None
) -> "Batches":
    """The examples of `train`, `val` or `test` as DGL blocks with inputs and labels, drawn in this process.

    `name` chooses among several labels; the default is the first.
    """
    from shardsage.serve.batches import Batches
    from shardsage.store.cache import Store

    with _session(job, overrides, writes=True) as session:
        return Batches(session.job, Store.in_this_process(session.workdir, session.ingest()), split, name)


def job_from_graph(graph: Any, workdir: Path) -> dict[str, Any]:
    """A job over a DGL graph, or PyG's Data or HeteroData. A node's id is its index."""
    from shardsage.job import frames

    return frames.job_from_graph(graph, workdir)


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
    job: JobLike,
    overrides: Overrides = (),
    *,
    k: int = 20,
    query_type: str | None = None,
    exact: bool = False,
    among: Any = None,
    only: Any = None,
    include_seen: bool = False,
) -> Result:
    """Write the top `k` unseen items of every user, or of every node of `query_type`, as Parquet.

    `among` and `only` are tables of the only items and the only queries: paths, or tables in memory.
    """
    _check_k(k)

    def stages(session: "Session") -> None:
        listed = {"among": _table_url(among, session), "only": _table_url(only, session)}
        session.recommend(query_type=query_type, k=k, exact=exact, include_seen=include_seen, **listed)

    return _perform(job, overrides, stages, asked="recommend")


def _table_url(table: Any, session: "Session") -> str | None:
    from shardsage.job.frames import saved

    if table is None:
        return None
    return _url(table) if isinstance(table, str | os.PathLike) else saved(table, session.workdir.url)


def _check_k(k: int) -> None:
    if not 1 <= k <= MAX_K:
        raise JobError(f"k is {k}, but it must be between 1 and {MAX_K:,}.")


def status(job: JobLike, overrides: Overrides = ()) -> Result:
    """What the workdir holds for each stage, and whether it is `current`, `stale` or `missing`."""
    with _session(job, overrides, writes=False) as session:
        return session.status()


def demo(folder: Path = "shardsage-demo", overrides: Overrides = ()) -> Result:
    """Generate a small graph and its job file in `folder`, and run the job."""
    from shardsage.example import write_example

    return run(write_example(os.fspath(folder)), overrides)


def connect() -> AbstractContextManager[None]:
    """A `with` block in which all verbs share one Ray, instead of each starting its own."""
    from shardsage.runtime import connection

    return connection.connect()


def _url(path: Path) -> str:
    return storage.absolute(os.fspath(path), os.getcwd())


def _session(job: JobLike, overrides: Overrides, **options: Any) -> "Session":
    loaded = load_job(job, overrides)
    from shardsage.session import Session  # after the job's checks, as Ray and Numba take a second to load

    return Session(loaded, **options)


def _timed_stage(job: JobLike, overrides: Overrides, name: str, work: Callable[[Workdir], Any]) -> Result:
    return _perform(
        job, overrides, lambda session: session.timed(name, lambda: work(session.workdir)), asked=name
    )


def _perform(
    job: JobLike, overrides: Overrides, stages: Callable[["Session"], Any], asked: str | None, **options: Any
) -> Result:
    """A stage that was asked for by name has an entry even if it had nothing to do."""
    try:
        with _session(job, overrides, writes=asked not in ("similar", "verify"), **options) as session:
            stages(session)
            session.report()
    except OSError as error:
        raise from_system(error) from None
    return {
        stage: entry for stage, entry in session.entries.items() if stage == asked or "skipped" not in entry
    }
