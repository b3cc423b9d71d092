"""The life of a published folder: a list of its files, the files, then the manifest. That needs no rename.

The list, which is the marker `_unfinished` and later the manifest, is all that deletion goes by.
"""

import posixpath
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from shardsage import storage
from shardsage.errors import DamagedError, JobError
from shardsage.publish.manifest import RUN_MANIFEST
from shardsage.publish.reading import column_names
from shardsage.storage.records import Record
from shardsage.storage.workdir import Workdir

_PART = re.compile(r"([^/]+/)?part-\d{5,}\.parquet")


class _Files(Record):
    files: dict[str, Any] = {}


class _Listing(_Files):
    """A marker, and what the manifests have in common with one."""

    version: Literal[1] = 1
    run: str
    inputs: str = ""
    changes: _Files | None = None
    predictions: dict[str, Any] = {}


class _Evaluation(Record):
    inputs: str
    scores: dict[str, Any]


@dataclass(frozen=True)
class Folder:
    """Of a run, or of a table that was made from one."""

    workdir: Workdir
    run: str
    url: str

    @staticmethod
    def of_run(workdir: Workdir, run: str) -> "Folder":
        return Folder(workdir, run, workdir.runs.entry(run))

    @property
    def manifest(self) -> str:
        return f"{self.url}/{RUN_MANIFEST}"

    @property
    def marker(self) -> str:
        return f"{self.url}/_unfinished"

    def claim(
        self,
        inputs: str,
        paths: Collection[str],
        changes: Collection[str] = (),
        predictions: Collection[str] = (),
    ) -> bool:
        """List the files that are to come. Returns whether an earlier attempt at these inputs goes on."""
        changed = _Files(files=dict.fromkeys(changes))
        listing = _Listing(
            run=self.run,
            inputs=inputs,
            files=dict.fromkeys(paths),
            changes=changed,
            predictions=dict.fromkeys(predictions),
        )
        if _Listing.find_whole(self.marker) == listing and not storage.exists(self.manifest):
            return True
        self.check_free(paths, changes, predictions)
        self.delete()
        self.workdir.lease.commit(self.marker, listing.to_bytes())
        return False

    def check_free(self, paths: Iterable[str], changes: Iterable[str], predictions: Iterable[str]) -> None:
        """Refuse foreign files where these are to go: they would be overwritten, or read as rows."""
        own = set(self._listed())
        for folder in sorted({posixpath.dirname(url) for url in self._urls(paths, changes, predictions)}):
            for name in storage.children(folder):
                if name[0] not in "._" and f"{folder}/{name}" not in own:
                    raise JobError(
                        f"{folder} holds files that no manifest lists, such as {name}. "
                        "Move them away, or choose another run id."
                    )

    def complete(self, manifest: Record, urls: Iterable[str]) -> None:
        """The marker stays until `settle`."""
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(storage.flush, urls))
        self.workdir.lease.commit(self.manifest, manifest.to_bytes())

    def settle(self) -> None:
        self.workdir.delete([self.marker], self.url)

    def delete(self) -> None:
        """The manifest first becomes the marker, so that a crash leaves nothing that looks complete."""
        workdir = self.workdir
        if storage.exists(self.manifest):
            workdir.lease.check()
            storage.move(self.manifest, self.marker)
        if storage.exists(self.marker):
            workdir.delete(self._listed(), workdir.url)
            if self == Folder.of_run(workdir, self.run):
                self._delete_derived()
            workdir.delete([self.marker], workdir.url)

    def _delete_derived(self) -> None:
        workdir, tables = self.workdir, self.workdir.recommendations(self.run)
        for folder in (Folder(workdir, self.run, f"{tables}/{name}") for name in storage.children(tables)):
            if folder._listing():
                folder.delete()
        evaluation, report = workdir.evaluation(self.run), workdir.report(self.run)
        for url, is_own in ((evaluation, _Evaluation.find_whole(evaluation)), (report, is_report(report))):
            workdir.delete([url] if is_own else [], posixpath.dirname(url))

    def _listing(self) -> _Listing | None:
        found = _Listing.find_whole(self.manifest) or _Listing.find_whole(self.marker)
        return found if found and found.run == self.run else None

    def _listed(self) -> list[str]:
        if listing := self._listing():
            return self._urls(
                listing.files, listing.changes.files if listing.changes else (), listing.predictions
            )
        if not (storage.exists(self.marker) or storage.exists(self.manifest)):
            return []
        # The first release's markers list nothing, nor does a damaged manifest that is being replaced.
        own = self._urls(filter(_PART.fullmatch, storage.files_below(self.url)), ())
        if self == Folder.of_run(self.workdir, self.run):
            changes = filter(_PART.fullmatch, storage.files_below(self.workdir.changes(self.run)))
            own += (url for url in self._urls((), changes) if _columns(url) == ["id", "change"])
            predictions = filter(_PART.fullmatch, storage.files_below(self.workdir.predictions(self.run)))
            own += (url for url in self._urls((), (), predictions) if "prediction" in _columns(url))
        return own

    def _urls(self, paths: Iterable[str], changes: Iterable[str], predictions: Iterable[str] = ()) -> list[str]:
        workdir = self.workdir
        folders = {
            self.url: paths,
            workdir.changes(self.run): changes,
            workdir.predictions(self.run): predictions,
        }
        return [f"{folder}/{path}" for folder, own in folders.items() for path in own]


def _columns(url: str) -> list[str]:
    with suppress(DamagedError):
        return column_names(url)
    return []


def is_report(url: str) -> bool:
    """Whether the file is there, and a report of shardsage's."""
    file = storage.stat(url)
    return bool(file and file.size and b"<title>shardsage run " in storage.read_bytes(url, 0, 1000))
