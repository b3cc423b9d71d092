"""Node and edge tables in, node embeddings out as Parquet."""

from importlib import import_module

# The stages' packages are named like their verbs. A package's first import binds its name here,
# so that has to happen before the verbs take the names.
for _stage in ("ingest", "train", "embed", "evaluate"):
    import_module(f"{__name__}.{_stage}")

from shardsage.api import connect, demo, embed, evaluate, ingest, recommend, run, similar, status, train  # noqa: E402
from shardsage.errors import JobError, RunError  # noqa: E402

__all__ = [
    "JobError",
    "RunError",
    "connect",
    "demo",
    "embed",
    "evaluate",
    "ingest",
    "recommend",
    "run",
    "similar",
    "status",
    "train",
]
