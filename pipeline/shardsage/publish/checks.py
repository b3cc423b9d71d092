"""What a run has to pass before LATEST moves. Its tasks have checked the ids and that all is finite.

Each check raises JobError, or returns a sentence for everything that it could not judge.
"""

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.errors import DamagedError, JobError
from shardsage.job.schema import PublishSettings
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import RunTable, first_rows, unit_length
from shardsage.publish.run_ids import is_backfill
from shardsage.storage.workdir import Workdir
from shardsage.store.files import as_numpy
from shardsage.store.ids import MISSING
from shardsage.store.native import Array

SAMPLED_NODES = 2_000  # of each type
ENOUGH_NODES = 50  # with fewer nodes, an average says little
_MAX_PARTS = 8  # of the latest run that are read for one type
_MAX_DISTANCE = 2


def _refusal(problem: str, setting: str) -> JobError:
    return JobError(
        f"{problem} Nothing was published, and LATEST has not moved. If this is as it should be, "
        f"run again with --set publish.{setting}."
    )


def check_counts(
    limits: PublishSettings, workdir: Workdir, counts: dict[str, int], run_id: str | None = None
) -> list[str]:
    """Against LATEST, unless `run_id` makes the run a backfill."""
    if not (name := workdir.runs.current()):
        is_damaged = storage.exists(workdir.runs.entry(workdir.runs.pointer))
        return ["Sizes and drift were not checked: LATEST is damaged."] if is_damaged else []
    if is_backfill(run_id, name):
        return []
    if not (latest := RunManifest.whole(workdir, name)):
        return [f"Sizes and drift were not checked: the manifest of the run {name} is missing or damaged."]
    for key in (key for key in counts if key in latest.counts):
        now, before = counts[key], latest.counts[key]
        change = f"{_table(key)} has {now:,} rows, where the run {name} had {before:,}."
        if now < (1 - limits.max_shrink) * before:
            raise _refusal(f"{change} Is its table only half delivered?", "max_shrink=1")
        if limits.max_growth is not None and now > (1 + limits.max_growth) * before:
            raise _refusal(f"{change} That is more than publish.max_growth allows.", "max_growth=null")
    new = (key for key in counts if key not in latest.counts)
    return [f"The size of {_table(key)} was not checked: the run {name} has no count of it." for key in new]


def _table(key: str) -> str:
    kind, _, name = key.partition(".")
    return f"nodes.{name}.path" if kind == "listed" else key


def check_vectors(
    limits: PublishSettings, workdir: Workdir, run: RunManifest, latest: RunManifest | None
) -> tuple[list[str], dict[str, float]]:
    """On the nodes with the smallest keys: a random sample, and the same one every night.

    Also returns how far each type's nodes have moved, which is a limit only while the model is the same.
    """
    if run.rows != (nodes := sum(count for name, count in run.counts.items() if name.startswith("nodes."))):
        raise JobError(f"The run has {run.rows:,} rows for {nodes:,} nodes, so nothing was published.")
    samples = {name: first_rows(workdir, run, name, SAMPLED_NODES) for name in run.id_types}
    units = {name: unit_length(as_numpy(sample["embedding"])) for name, sample in samples.items()}
    model, tastes = Model.find(workdir.models.entry(run.model)), units
    if (
        model and model.card.architecture.reads_history
    ):  # the last value, a trend, may rightly outweigh the rest
        tastes = {name: unit_length(as_numpy(sample["embedding"])[:, :-1]) for name, sample in samples.items()}
    unchecked = _check_spread(limits, tastes) if limits.min_spread else []
    if not latest:
        return unchecked, {}
    found = {name: _distance(workdir, latest, name, own["id"], units[name]) for name, own in samples.items()}
    if limits.max_drift < _MAX_DISTANCE:
        unchecked += _check_drift(limits, run, latest, found)
    return unchecked, {name: distance for name, distance in found.items() if isinstance(distance, float)}


def _check_spread(limits: PublishSettings, units: dict[str, Array]) -> list[str]:
    groups = {f"{name} vectors": own for name, own in units.items()}
    for what, vectors in (groups | {"vectors": np.concatenate(list(units.values()))}).items():
        if len(vectors) >= ENOUGH_NODES and (spread := float(vectors.var(axis=0).sum())) < limits.min_spread:
            raise _refusal(
                f"The {what} have collapsed: the mean cosine distance between nodes is {spread:.2g}. Do their "
                "features differ, or do edges lead to them? A directed edge informs only its destination.",
                "min_spread=0",
            )
    few = (what for what, vectors in groups.items() if len(vectors) < ENOUGH_NODES)
    return [f"The {what} were not checked for collapse: there are fewer than {ENOUGH_NODES}." for what in few]


def _check_drift(
    limits: PublishSettings, run: RunManifest, latest: RunManifest, distances: dict[str, float | str]
) -> list[str]:
    if latest.model != run.model:
        return [f"Drift was not checked: the run {latest.run} has another model."]
    unchecked = []
    for name, drift in distances.items():
        if isinstance(drift, str):
            unchecked.append(f"The {name} vectors were not checked for drift: {drift}.")
        elif drift > limits.max_drift:
            problem = f"The {name} vectors have drifted by a mean cosine distance of {drift:.3f} since the run"
            raise _refusal(f"{problem} {latest.run}. Have the features changed in meaning?", "max_drift=2")
    return unchecked


def _distance(
    workdir: Workdir, latest: RunManifest, node_type: str, ids: pa.Array, units: Array
) -> float | str:
    """The mean cosine distance from the same nodes in `latest`, or why there is none."""
    if latest.dim != units.shape[1]:
        return f"the run {latest.run} has another width"
    if node_type not in latest.id_types:
        return f"the run {latest.run} has no such type"
    earlier = RunTable.of(workdir, latest, node_type)
    shards, _ = earlier.shards_of(ids)
    chosen = np.flatnonzero(np.isin(shards, np.unique(shards[shards != MISSING])[:_MAX_PARTS]))
    try:
        places = earlier.find(ids.take(chosen))
        if (shared := places != MISSING).sum() < ENOUGH_NODES:
            return f"fewer than {ENOUGH_NODES} of the sampled nodes are in the run {latest.run}"
        before = unit_length(earlier.embeddings_at(places[shared]))
    except DamagedError:  # then a whole run is the more welcome
        return f"the run {latest.run} is damaged"
    return round(float(np.square(units[chosen[shared]] - before).sum(axis=1).mean()) / 2, 6)
