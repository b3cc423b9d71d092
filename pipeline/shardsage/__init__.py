"""Node and edge tables in, node embeddings out as Parquet."""

from importlib import import_module

# The stages' packages are named like their verbs. A package's first import binds its name here,
# so that has to happen before the verbs take the names.
for _stage in ("ingest", "train"):
    import_module(f"{__name__}.{_stage}")

from shardsage.api import (  # noqa: E402
    batches,
    connect,
    demo,
    embed,
    evaluate,
    ingest,
    init,
    job_from_graph,
    load,
    prune,
    recommend,
    rollback,
    run,
    similar,
    status,
    train,
    tune,
    vectors,
    verify,
)
from shardsage.errors import JobError, RunError  # noqa: E402

__all__ = [
    "JobError",
    "RunError",
    "batches",
    "connect",
    "demo",
    "embed",
    "evaluate",
    "ingest",
    "init",
    "job_from_graph",
    "load",
    "prune",
    "recommend",
    "rollback",
    "run",
    "similar",
    "status",
    "train",
    "tune",
    "vectors",
    "verify",
]
