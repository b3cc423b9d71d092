"""The nearest neighbours of one node."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import check_type
from shardsage.runtime.executor import Executor
from shardsage.serve.catalogue import Catalogue
from shardsage.serve.open_table import OpenTable
from shardsage.storage.workdir import Workdir
from shardsage.store.ids import MISSING
from shardsage.tables.display import displayed, named_like

_CHOICES = 8


@dataclass
class _OpenRun:
    """What earlier queries in this process have read of a run."""

    files: list[storage.File | None]  # as they were listed: once one changes, all are verified again
    tables: dict[str, OpenTable]
    catalogues: dict[tuple[str, str], Catalogue] = field(default_factory=dict)  # by query type and item type


_last_run: _OpenRun | None = None


def _opened(workdir: Workdir, run: RunManifest) -> _OpenRun:
    global _last_run
    files, opened = [storage.stat(f"{workdir.runs.entry(run.run)}/{path}") for path in run.files], _last_run
    if not opened or opened.files != files:
        opened = _last_run = _OpenRun(files, {name: OpenTable.of(workdir, run, name) for name in run.id_types})
    return opened


def similar(
    job: Job,
    run: RunManifest,
    node: str | int,
    node_type: str | None,
    among: str | None,
    k: int,
    executor: Callable[[], Executor],
) -> dict[str, Any]:
    """Without a type, the id is looked for among the items first. Failing that, in display names."""
    workdir = Workdir(job.workdir)
    check_type(run, node_type)
    check_type(run, among)
    opened = _opened(workdir, run)
    item_type = job.end_types(job.target_relation)[1] if job.target_relation else None
    types = [node_type] if node_type else sorted(run.id_types, key=lambda name: name != item_type)
    for node_type in types:
        home = opened.tables[node_type]
        if (place := home.find(pa.array([str(node)])))[0] != MISSING:
            break
    else:
        if (named := _id_by_name(job, types, str(node))) and named[1] != str(node):
            return similar(job, run, named[1], named[0], among, k, executor)
        raise JobError(f"No {' or '.join(types)} has the id {node!r} in the run {run.run}.")

    items = opened.tables[among := among or node_type]
    if not (catalogue := opened.catalogues.get((node_type, among))):
        whole = Catalogue.of(items, run.dim, by_cosine=among == node_type)
        catalogue = opened.catalogues[node_type, among] = whole.indexed(workdir, home, executor).opened()
    itself = place[0] if among == node_type else MISSING
    (scores,), (best,) = catalogue.top(home.embeddings_at(place), k, np.ones(1), lambda _, at: at == itself)
    (own_id,), found = home.ids_at(place).to_pylist(), items.ids_at(best[np.isfinite(scores)]).to_pylist()
    shown = _shown(job, among, found + [own_id] * (among == node_type))
    own = shown if among == node_type else _shown(job, node_type, [own_id])
    return {
        "run": run.run,
        "type": node_type,
        "id": own_id,
        **own.get(own_id, {}),
        "among": among,
        **catalogue.facts,
        "neighbors": [
            {"id": i, "score": float(s), **shown.get(i, {})} for i, s in zip(found, scores, strict=False)
        ],
    }


def _shown(job: Job, node_type: str, wanted: list[Any]) -> dict[Any, dict[str, str]]:
    return {node: {"display": text} for node, text in displayed(job, node_type, wanted).items() if text != node}


def _id_by_name(job: Job, types: list[str], text: str) -> tuple[str, str] | None:
    for node_type in types:
        if len(found := named_like(job, node_type, text, _CHOICES)) == 1:
            return node_type, next(iter(found))
        if found:
            choices = "; ".join(f"{name!r} is {shown!r}" for name, shown in found.items())
            raise JobError(f"Several {node_type} nodes are named like {text!r}. Give one's id: {choices}.")
    return None
