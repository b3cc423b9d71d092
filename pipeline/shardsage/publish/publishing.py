"""A run's way from an empty folder to LATEST: parts, manifest, pointer. That order needs no rename."""

import re
from concurrent.futures import ThreadPoolExecutor

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.publish.manifest import RUN_MANIFEST, RunManifest, date_in
from shardsage.publish.retention import delete_run, delete_unfinished, marker_of
from shardsage.runtime.executor import Cluster
from shardsage.storage.workdir import Workdir

_STAND_IN = "~replacement"  # no run id has a ~


def check_run_id(run_id: str | None) -> None:
    if run_id is not None and (not re.fullmatch(r"[^\W_][\w.:+=-]{0,127}", run_id) or run_id == "LATEST"):
        raise JobError(
            f"'{run_id}' cannot be a run id. Start with a letter or digit, and go on with those and _ . : + = -"
        )


def is_backfill(run_id: str | None, latest: str | None) -> bool:
    """Whether both hold a date, and the run's is the earlier."""
    own, other = date_in(run_id or ""), date_in(latest or "")
    return bool(own and other and own < other)


def stand_in(run_id: str) -> str:
    """Where a run's replacement is built and checked, and where LATEST points while the two are swapped."""
    return run_id + _STAND_IN


def claim(workdir: Workdir, name: str, inputs: str) -> bool:
    """Mark the run as unfinished. Returns whether what an earlier attempt left there is of these inputs."""
    folder = workdir.runs.entry(name)
    marker = marker_of(workdir, name)
    if storage.exists(marker) and storage.read_bytes(marker) == inputs.encode():
        return True
    if storage.exists(marker):
        delete_unfinished(workdir, name)
    if any(child[0] != "." for child in storage.children(folder)):
        raise JobError(f"{folder} holds files but no manifest. Move it away, or choose another run id.")
    storage.write_bytes(marker, inputs.encode())
    return False


def complete(workdir: Workdir, run: RunManifest) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(storage.flush, run.urls(workdir)))
    workdir.guard()
    run.write(f"{workdir.runs.entry(run.run)}/{RUN_MANIFEST}")


def is_unannounced(workdir: Workdir, run: RunManifest) -> bool:
    """Whether a crash came between its manifest and LATEST."""
    return storage.exists(marker_of(workdir, run.run))


def announce(workdir: Workdir, run: RunManifest, *, move_latest: bool) -> None:
    if move_latest and workdir.runs.current() != run.run:
        workdir.runs.point_at(run.run)
    storage.remove(marker_of(workdir, run.run))
    if (spare := RunManifest.of(workdir, stand_in(run.run))) and workdir.runs.current() != spare.run:
        delete_run(workdir, spare)


def swap_in(workdir: Workdir, cluster: Cluster, replacement: RunManifest) -> RunManifest:
    """Copy a complete replacement over the run that it stands in for."""
    run = replacement.model_copy(update={"run": replacement.run.removesuffix(_STAND_IN)})
    progress.say(f"Replacing the run {run.run}")
    if workdir.runs.current() == run.run:
        workdir.runs.point_at(replacement.run)
    if old := RunManifest.of(workdir, run.run):
        delete_run(workdir, old)
    storage.write_bytes(marker_of(workdir, run.run), run.inputs.encode())
    pairs = list(zip(replacement.urls(workdir), run.urls(workdir), strict=True))
    cluster.map("copying", _copy, pairs)
    complete(workdir, run)
    return run


def _copy(pair: tuple[str, str]) -> None:
    storage.write_bytes(pair[1], storage.read_bytes(pair[0]), flush=False)
