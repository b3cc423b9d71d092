"""The nearest neighbours of one node."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError, suggest
from shardsage.job import Job
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import ids_of, read_embeddings, read_ids
from shardsage.runtime.executor import Cluster
from shardsage.serve.catalogue import Catalogue
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.hashing import salt
from shardsage.store.id_types import as_published, converted, named
from shardsage.tables.display import displayed, named_like

_CHOICES = 8


def check_type(run: RunManifest, node_type: str | None) -> None:
    if node_type and node_type not in run.id_types:
        raise JobError(f"There is no node type '{node_type}'. {suggest(node_type, run.id_types)}")


def similar(
    job: Job,
    run: RunManifest,
    node: str | int,
    node_type: str | None,
    among: str | None,
    k: int,
    cluster: Callable[[], Cluster],
) -> dict[str, Any]:
    """Without a type, the id is looked for among the items first. Failing that, in display names."""
    workdir = Workdir(job.workdir)
    check_type(run, node_type)
    check_type(run, among)
    item_type = job.end_types(job.target_relation)[1] if job.target_relation else None
    types = [node_type] if node_type else sorted(run.id_types, key=lambda name: name != item_type)
    places = ((name, _place(Catalogue.of(workdir, run, name), run, name, node)) for name in types)
    node_type, place = next(((name, place) for name, place in places if place), (None, None))
    if not node_type or not place:
        if (named := _id_by_name(job, types, str(node))) and named[1] != str(node):
            return similar(job, run, named[1], named[0], among, k, cluster)
        raise JobError(f"No {' or '.join(types)} has the id {node!r} in the run {run.run}.")

    among, (shard, row, own_id) = among or node_type, place
    home = Catalogue.of(workdir, run, node_type)
    catalogue = Catalogue.of(workdir, run, among).indexed(workdir, run, home, cluster)
    itself = shard << ids.ROW_BITS | row if among == node_type else ids.MISSING
    vector = read_embeddings(home.urls[shard], np.array([row]))
    (scores,), (names,) = catalogue.top(vector, k, np.ones(1), lambda _, names: names == itself)
    found = ids_of(catalogue.urls, names[np.isfinite(scores)], run.id_types[among]).to_pylist()
    shown = _shown(job, among, found)
    return {
        "run": run.run,
        "type": node_type,
        "id": own_id,
        **_shown(job, node_type, [own_id]).get(own_id, {}),
        "among": among,
        **catalogue.facts,
        "neighbors": [
            {"id": i, "score": float(s), **shown.get(i, {})} for i, s in zip(found, scores, strict=False)
        ],
    }


def _place(
    catalogue: Catalogue, run: RunManifest, node_type: str, node: str | int
) -> tuple[int, int, Any] | None:
    """The node's shard, row and typed id."""
    value = converted(pa.array([str(node)]), named(kind := run.id_types[node_type]))
    if value.null_count:
        return None
    shard = int(ids.shards_of(ids.keys_of(value, salt(node_type, run.id_salt)), run.shards)[0])
    row = pc.index(read_ids(catalogue.urls[shard]), value[0]).as_py() if shard in catalogue.urls else -1
    return (shard, row, as_published(value, kind)[0].as_py()) if row >= 0 else None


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
