"""The user's files tonight, and how they differ from those that the store was built from."""

from dataclasses import dataclass

from shardsage import storage
from shardsage.job import Job
from shardsage.storage.records import digest
from shardsage.store.snapshot import Manifest, Source
from shardsage.tables.lakehouse import DataFile
from shardsage.tables.reading import find_files


@dataclass(frozen=True)
class Inputs:
    files: dict[str, list[storage.File]]  # by the table's key in the job, such as `edges.cites`
    settings: str  # a digest of what ingest reads in the job

    @staticmethod
    def find(job: Job) -> "Inputs":
        files = {key: find_files(f"{key}.path", table.path) for key, table in job.tables.items()}
        return Inputs(files, settings_of_tables(job))

    @property
    def digest(self) -> str:
        listed = {
            key: [storage.File(f.url, f.size, f.stamp) for f in files] for key, files in self.files.items()
        }
        return digest(listed, self.settings)

    def have_changed(self, job: Job) -> bool:
        """Since they were found. A lakehouse table's snapshot stays whole while others commit."""
        loose = (key for key, files in self.files.items() if not all(isinstance(f, DataFile) for f in files))
        return any(find_files(f"{key}.path", job.tables[key].path) != self.files[key] for key in loose)

    def match(self, job: Job, manifest: Manifest) -> bool:
        return manifest.inputs == self.digest and _can_stay(job, manifest)

    @property
    def sources(self) -> dict[str, list[Source]]:
        return {key: list(map(_source, files)) for key, files in self.files.items()}

    def added_to(self, job: Job, manifest: Manifest) -> dict[str, list[storage.File]] | None:
        """The new files, if nothing else has changed."""
        if manifest.settings != self.settings or not _can_stay(job, manifest):
            return None
        read = {key: set(sources) for key, sources in manifest.sources.items()}
        if any(read[key] - set(sources) for key, sources in self.sources.items()):
            return None
        return {key: [f for f in files if _source(f) not in read[key]] for key, files in self.files.items()}


def settings_of_tables(job: Job) -> str:
    settings = {key: table.model_dump(exclude={"path", "display"}) for key, table in job.tables.items()}
    return digest(settings, job.graph.id_salt)


def _can_stay(job: Job, manifest: Manifest) -> bool:
    """A store of version 1 opens, but lacks repeated events. So the next ingest reads all tables again."""
    return manifest.version > 1 and job.graph.shards in (None, manifest.shards)


def _source(file: storage.File) -> Source:
    return Source(path=file.url, bytes=file.size, stamp=file.stamp)
