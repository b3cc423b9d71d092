"""Checking a run's files against its manifest, by reading every byte from the storage itself."""

import posixpath
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest, damage
from shardsage.storage.workdir import Workdir


def verify(workdir: Workdir, run: RunManifest) -> dict[str, Any]:
    """With its model. A stray part counts too, as it would give a reader of the folder extra rows."""
    files, folder = run.urls(workdir), workdir.runs.entry(run.run)
    with ThreadPoolExecutor(8) as pool:
        problems = list(filter(None, pool.map(_problem, files, (file.checksum for file in files.values()))))
    if problems:
        more = f"; and {len(problems) - 3:,} more" if len(problems) > 3 else ""
        raise damage(run.run, "; ".join(problems[:3]) + more)
    for root, paths in ((folder, run.files), (workdir.predictions(run.run), run.predictions)):
        names = {*map(posixpath.dirname, paths), *(run.id_types if root == folder else ())}
        held = (file.url for name in sorted(names) for file in storage.table_files(f"{root}/{name}"))
        for path in ("/".join(url.split("/")[-2:]) for url in held):
            if path not in paths:
                raise DamagedError(f"{root}/{path} is not in the manifest, but reads as rows. Move it away.")
    model = Model.find(folder_of_model := workdir.models.entry(run.model))
    weights = model.card.checksums if model else {}
    for name, checksum in weights.items():
        if problem := _problem(f"{folder_of_model}/{name}", checksum):
            raise DamagedError(f"{problem}. Restore it, or delete {folder_of_model} and run `shardsage run`.")
    return {"run": run.run, "path": folder, "files": len(files) + len(weights), "rows": run.rows}


def is_sound(workdir: Workdir, run: RunManifest) -> bool:
    return not any(_problem(url, file.checksum) for url, file in run.urls(workdir).items())


def _problem(url: str, checksum: str) -> str | None:
    return None if storage.is_intact(url, checksum, afresh=True) else f"{url} is missing or damaged"
