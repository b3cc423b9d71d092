"""The base of every JSON document in a workdir, and the digest that names things after their inputs."""

import hashlib
import json
import os
from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_jsonable_python

from shardsage import storage
from shardsage.errors import DamagedError, RunError


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, protected_namespaces=())

    @classmethod
    def read(cls, url: str) -> Self:
        try:
            return cls.model_validate_json(storage.read_bytes(url))
        except ValidationError as error:
            if any(
                problem["loc"] == ("version",) and isinstance(problem["input"], int)
                for problem in error.errors()
            ):
                raise RunError(f"{url} was written by a newer shardsage. Upgrade to open it.") from None
            raise DamagedError(
                f"{url} is damaged or foreign ({error.errors()[0]['msg']}). Restore it, or move it away."
            ) from None

    @classmethod
    def find(cls, url: str) -> Self | None:
        return cls.read(url) if storage.exists(url) else None

    @classmethod
    def find_whole(cls, url: str) -> Self | None:
        """None for a damaged one too, where it can be made again or done without."""
        try:
            return cls.find(url)
        except (DamagedError, FileNotFoundError):
            return None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    def write(self, url: str) -> None:
        storage.write_bytes(url, self.to_bytes())


class FileChecksum(Record):
    """Proof that a file was written whole."""

    rows: int
    bytes: int
    checksum: str
    """`<algorithm>:<hex digest>` of the file's bytes."""
    quick_checksum: str | None = None
    """Beside a SHA-256, which users can check with any tool, one that takes a tenth of the time."""

    @staticmethod
    def of(path: str, rows: int, *, published: bool = False) -> "FileChecksum":
        quick, size = storage.checksum(path), os.path.getsize(path)
        if not published:
            return FileChecksum(rows=rows, bytes=size, checksum=quick)
        return FileChecksum(
            rows=rows, bytes=size, checksum=storage.checksum(path, "sha256"), quick_checksum=quick
        )

    def is_whole(self, url: str, untouched_since: str | None = None) -> bool:
        """A local file of the right size that is no newer than the file `untouched_since` is not read."""
        if untouched_since and storage.is_local(url):
            file, witness = storage.stat(url), storage.stat(untouched_since)
            if file and witness and file.size == self.bytes and int(file.stamp) <= int(witness.stamp):
                return True
        return storage.is_intact(url, self.quick_checksum or self.checksum)


class Outcome(Record):
    """What a task wrote and counted. Saved beside the work, it lets a rerun skip the task."""

    files: dict[str, FileChecksum] = {}
    """By URL; in storage, by path below a root, so that a workdir can move."""
    count: int = 0
    examples: list[str] = []
    reused: bool = False

    @staticmethod
    def intact(url: str, root: str, *, trusting: bool = False) -> "Outcome | None":
        """The outcome at `url`, if its files are still as they were. See `is_whole` for `trusting`."""
        try:
            found = Outcome.read(url)
        except (FileNotFoundError, DamagedError):
            return None
        files = {f"{root}/{path}": checksum for path, checksum in found.files.items()}
        if all(checksum.is_whole(file, url if trusting else None) for file, checksum in files.items()):
            return found.model_copy(update={"files": files, "reused": True})
        return None

    @staticmethod
    def once(url: str, root: str, work: "Callable[[], Outcome | dict[str, FileChecksum]]") -> "Outcome":
        if found := Outcome.intact(url, root):
            return found
        done = made if isinstance(made := work(), Outcome) else Outcome(files=made)
        below = {file.removeprefix(f"{root}/"): checksum for file, checksum in done.files.items()}
        storage.write_bytes(
            url, done.model_copy(update={"files": below}).model_dump_json().encode(), flush=False
        )
        return done


def digest(*inputs: Any) -> str:
    """Sixteen hex digits that change whenever any of the inputs does."""
    text = json.dumps(to_jsonable_python(inputs), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
