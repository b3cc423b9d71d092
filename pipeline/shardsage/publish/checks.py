"""What a run has to pass before LATEST moves. Its tasks have checked the ids and that all is finite."""

import numpy as np
import pyarrow.compute as pc

from shardsage.errors import DamagedError, JobError
from shardsage.job.schema import PublishSettings
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import first_rows, unit_length
from shardsage.storage.workdir import Workdir
from shardsage.store.files import as_numpy

_SAMPLE = 2_000  # of each type
_ENOUGH = 50  # with fewer nodes, an average says little


def _refusal(problem: str, setting: str) -> JobError:
    return JobError(
        f"{problem} Nothing was published, and LATEST has not moved. If this is as it should be, "
        f"run again with --set publish.{setting}."
    )


def check_counts(limits: PublishSettings, counts: dict[str, int], latest: RunManifest) -> None:
    for name, now in counts.items():
        before = latest.counts.get(name, now)
        change = f"{name} has {now:,} rows, where the run {latest.run} had {before:,}."
        if now < (1 - limits.max_shrink) * before:
            raise _refusal(f"{change} Is its table only half delivered?", "max_shrink=1")
        if limits.max_growth is not None and now > (1 + limits.max_growth) * before:
            raise _refusal(f"{change} That is more than publish.max_growth allows.", "max_growth=null")


def check_vectors(
    limits: PublishSettings, workdir: Workdir, run: RunManifest, latest: RunManifest | None
) -> None:
    """On the nodes with the smallest keys: a random sample, and the same one every night."""
    if run.rows != (nodes := sum(count for name, count in run.counts.items() if name.startswith("nodes."))):
        raise JobError(f"The run has {run.rows:,} rows for {nodes:,} nodes, so nothing was published.")
    samples = {name: first_rows(workdir, run, name, _SAMPLE) for name in run.id_types}
    units = {name: unit_length(as_numpy(sample["embedding"])) for name, sample in samples.items()}
    together = np.concatenate(list(units.values()))
    if len(together) >= _ENOUGH and (spread := float(together.var(axis=0).sum())) < limits.min_spread:
        problem = f"The vectors have collapsed: the mean cosine distance between nodes is {spread:.2g}."
        raise _refusal(f"{problem} Do the features differ from node to node?", "min_spread=0")
    if not latest or latest.model != run.model:
        return
    for name in (name for name in samples if latest.id_types.get(name) == run.id_types[name]):
        try:
            earlier = first_rows(workdir, latest, name, _SAMPLE)
        except DamagedError:  # then a whole run is the more welcome
            continue
        places = pc.index_in(samples[name]["id"], earlier["id"]).fill_null(-1).to_numpy()
        before = unit_length(as_numpy(earlier["embedding"]))[places[places >= 0]]
        distances = np.square(units[name][places >= 0] - before).sum(axis=1) / 2
        if len(distances) >= _ENOUGH and (drift := distances.mean()) > limits.max_drift:
            problem = f"The {name} vectors have drifted by a mean cosine distance of {drift:.3f} since the run"
            raise _refusal(f"{problem} {latest.run}. Have the features changed in meaning?", "max_drift=2")
