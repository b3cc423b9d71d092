"""fsspec URLs: the only module that opens one.

A file appears whole or not at all. On a local disk it is renamed into place; on an object store it is
written to this host's cache and uploaded in one piece.
"""

import ctypes
import errno
import hashlib
import io
import mmap
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast
from urllib.parse import urlsplit

import fsspec
import tenacity
import xxhash
from fsspec.implementations.local import LocalFileSystem

from shardsage import meter
from shardsage.errors import JobError, RunError
from shardsage.progress import size

if TYPE_CHECKING:
    import pyarrow as pa

F = TypeVar("F", bound=Callable[..., Any])

PATIENCE_SECONDS = 90  # with a store that does not answer
CACHE_SHARE = 0.5  # of the room that the temporary folder has for it
_libc = ctypes.CDLL(None)
_HASHES: dict[str, Any] = {"xxh3": xxhash.xxh3_128, "sha256": hashlib.sha256}


@dataclass(frozen=True)
class File:
    url: str
    size: int
    stamp: str  # changes when the file is rewritten


def _may_pass(error: BaseException) -> bool:
    answers = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, JobError, RunError)
    full = getattr(error, "errno", None) == errno.ENOSPC
    return isinstance(error, Exception) and not isinstance(error, answers) and not full


def _patient(function: F) -> F:
    """Try again for a while when a remote store fails. The first argument is the URL."""

    @wraps(function)
    def call(url: str, *arguments: Any) -> Any:
        if is_local(url):
            return function(url, *arguments)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(0.2, 4),
            stop=tenacity.stop_after_delay(PATIENCE_SECONDS),
        )
        try:
            return retrying(function, url, *arguments)
        except tenacity.RetryError as given_up:
            error = given_up.last_attempt.exception()
            raise RunError(f"The storage kept failing for {PATIENCE_SECONDS} s at {url}: {error}") from None

    return cast(F, call)


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if "://" not in url:
        return LocalFileSystem(), url
    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise JobError(f"Cannot open {url}: {error}") from None


def is_local(url: str) -> bool:
    return "://" not in url


def absolute(path: str, base: str) -> str:
    """`path` as a URL or an absolute local path; a relative one starts at the folder `base`."""
    path = os.path.expanduser(path.removeprefix("file://"))
    if not is_local(path):
        _refuse_credentials(path)
        return path.rstrip("/")
    if is_local(base) or os.path.isabs(path):
        return os.path.abspath(os.path.join(base, path))
    protocol, folder = base.split("://", 1)
    return f"{protocol}://{posixpath.normpath(posixpath.join(folder, path))}"


def _refuse_credentials(url: str) -> None:
    """URLs go into manifests, logs and reports."""
    for link in url.split("::"):
        parts = urlsplit(link.replace("[", "").replace("]", ""))
        if parts.password or ("=" in parts.query and parts.scheme.startswith(("http", "s3", "gs", "a"))):
            raise JobError(
                f"A {parts.scheme}:// URL holds a password or a query, which would end up in the workdir. "
                "Give credentials through the environment, or through fsspec's configuration."
            )


@_patient
def stat(url: str) -> File | None:
    fs, path = filesystem(url)
    fs.invalidate_cache()
    try:
        return _file(url, fs, path, fs.info(path))  # `fs.exists` would take a failing store for a missing file
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(url: str) -> bool:
    return stat(url) is not None


@_patient
def children(url: str) -> list[str]:
    """The names directly inside a folder; none if it is missing."""
    fs, path = filesystem(url)
    fs.invalidate_cache()
    with suppress(FileNotFoundError, NotADirectoryError):
        names = fs.ls(path, detail=False)
        return sorted(posixpath.basename(name.rstrip("/")) for name in names if name.rstrip("/") != path)
    return []


@_patient
def table_files(url: str) -> list[File]:
    """The data files of a file, folder or glob, without markers such as _SUCCESS and .crc files."""
    fs, path = filesystem(url)
    fs.invalidate_cache()
    # A name that exists is taken literally, even with brackets in it.
    matches = {path: fs.info(path)} if exists(url) else fs.glob(path, detail=True)
    found = {}
    for match, info in matches.items():
        if match != path and _is_hidden(posixpath.basename(match)):
            continue
        if info["type"] != "directory":
            found[match] = info
            continue
        for name, inner in fs.find(match, detail=True).items():
            if not any(map(_is_hidden, posixpath.relpath(name, match).split("/"))):
                found[name] = inner
    return [_file(url, fs, name, found[name]) for name in sorted(found)]


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", ".")) or name.endswith((".crc", "$folder$"))


def _file(url: str, fs: fsspec.AbstractFileSystem, name: str, info: dict[str, Any]) -> File:
    if is_local(url):
        stat = os.stat(name)  # follows links, as reading does
        return File(name, stat.st_size, str(stat.st_mtime_ns))
    stamp = info.get("ETag") or info.get("etag") or (info["type"] == "file" and fs.ukey(name))
    return File(fs.unstrip_protocol(name), info["size"], str(stamp))


@contextmanager
def reading(url: str) -> Iterator[BinaryIO]:
    """A seekable stream that fetches only the ranges that are read."""
    import pyarrow as pa

    with pa.memory_map(url) if is_local(url) else cast(BinaryIO, _Ranges(url)) as stream:
        yield stream


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, which can be tried again."""

    def __init__(self, url: str) -> None:
        if not (file := stat(url)):
            raise FileNotFoundError(errno.ENOENT, "No such file", url)
        self._url, self._size, self._position = url, file.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, self._size if size < 0 else min(self._position + size, self._size)
        self._position = max(start, stop)
        return read_bytes(self._url, start, stop) if start < stop else b""


@_patient
def read_bytes(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    fs, path = filesystem(url)
    data = bytes(fs.cat_file(path, start=start, end=stop))
    meter.add("storage_bytes", 0 if is_local(url) else len(data))
    return data


def write_bytes(url: str, data: bytes, *, flush: bool = True) -> None:
    with writing(url) as draft, open(draft, "wb") as file:
        file.write(data)
        file.flush()
        if flush and is_local(url):
            os.fsync(file.fileno())  # or a power cut could leave a pointer empty


@_patient
def create(url: str, data: bytes) -> None:
    """Raises FileExistsError if the file is there, even if it only just appeared."""
    fs, path = filesystem(url)
    _make_folder_for(fs, path)
    try:
        with fs.open(path, "xb") as file:
            file.write(data)
    except FileExistsError:
        if read_bytes(url) != data:  # else it is an earlier try's, whose answer was lost
            raise


@contextmanager
def writing(url: str, *, keep_copy: bool = False) -> Iterator[str]:
    """Yield a local path to fill, which becomes `url` if the block ends well.

    `keep_copy` leaves an uploaded file in this host's cache for `local_copy`.
    """
    target = url if is_local(url) else _cache_path(url)
    with _draft(target) as draft:
        yield draft
        if not is_local(url):
            _upload(url, draft)
        if is_local(url) or keep_copy:
            os.replace(draft, target)
    if keep_copy and not is_local(url):
        _trim_cache(target)


@_patient
def _upload(url: str, source: str) -> None:
    fs, path = filesystem(url)
    _make_folder_for(fs, path)
    fs.put_file(source, path)


@_patient
def _download(url: str, target: str) -> None:
    fs, path = filesystem(url)
    fs.invalidate_cache()
    fs.get_file(path, target)
    meter.add("storage_bytes", os.path.getsize(target))


def start_flush(path: str) -> None:
    """Have the disk write while the processor goes on, so that `flush` finds little left to do."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush(url: str) -> None:
    """Make a file outlast a power cut. An upload already does."""
    if is_local(url):
        with open(url, "rb") as file:
            os.fsync(file.fileno())


def local_copy(url: str) -> str:
    """A local path with the bytes of `url`, for a file that never changes or that `is_intact` has checked."""
    if is_local(url):
        return url
    target = _cache_path(url)
    try:
        os.utime(target)
        meter.add("cache_hits")
    except FileNotFoundError:
        meter.add("cache_misses")
        with _draft(target) as draft:
            _download(url, draft)
            os.replace(draft, target)
        _trim_cache(target)
    return target


def is_intact(url: str, expected: str, *, afresh: bool = False) -> bool:
    """Whether the file has this checksum. A cached copy is fetched again if it has not, or `afresh`."""

    def matches() -> bool:
        return checksum(local_copy(url), expected.partition(":")[0]) == expected

    if not exists(url):
        return False
    if is_local(url):
        return matches()
    if not afresh and os.path.exists(_cache_path(url)) and matches():
        return True
    Path(_cache_path(url)).unlink(missing_ok=True)
    return matches()


@_patient
def remove(url: str) -> None:
    """Delete a file or a folder, if it is there."""
    if not is_local(url):
        fs, path = filesystem(url)
        fs.invalidate_cache()
        with suppress(FileNotFoundError):
            fs.rm(path, recursive=True)
    elif os.path.isdir(url):
        shutil.rmtree(url)
    else:
        Path(url).unlink(missing_ok=True)


def remove_if_empty(folder: str) -> bool:
    """Object stores have no empty folders."""
    with suppress(OSError):
        if is_local(folder):
            os.rmdir(folder)
            return True
    return False


def hash_of(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def checksum(path: str, algorithm: str = "xxh3") -> str:
    return f"{algorithm}:{_HASHES[algorithm](mapped(path)).hexdigest()}"


def mapped(path: str) -> "pa.Buffer":
    """A local file's bytes. What comes from the disk comes in huge pages, which make random reads faster."""
    import pyarrow as pa

    with pa.memory_map(path) as file:
        data = file.read_buffer()
    if hasattr(mmap, "MADV_HUGEPAGE"):  # Python's own maps would each hold a file descriptor
        _libc.madvise(ctypes.c_void_p(data.address), ctypes.c_size_t(data.size), mmap.MADV_HUGEPAGE)
    return data


def check_room(folder: str, needed: int, work: str) -> None:
    """Refuse work that a local disk cannot hold. What an earlier attempt left in `folder` counts as done."""
    if not is_local(folder):
        return
    needed -= sum(file.size for file in table_files(folder))
    free = shutil.disk_usage(next(path for path in Path(folder).parents if path.exists())).free
    if needed > free:
        raise RunError(
            f"{work} needs about {size(needed)} for {folder}, but the disk has {size(free)} free. "
            "Make room, or move the workdir to another disk or an object store."
        )


def _make_folder_for(fs: fsspec.AbstractFileSystem, path: str) -> None:
    if not hasattr(fs, "split_path"):  # stores with buckets have no folders, and would create a misspelt bucket
        fs.makedirs(posixpath.dirname(path), exist_ok=True)


@contextmanager
def _draft(target: str) -> Iterator[str]:
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim_cache(newest: str) -> None:
    """Drop the copies that were used longest ago. A process that has one mapped can go on reading it."""
    copies = []
    for entry in os.scandir(os.path.dirname(newest)):
        with suppress(FileNotFoundError):
            if not entry.name.startswith("."):
                copies.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = sum(length for _, length, _ in copies)
    limit = CACHE_SHARE * (total + shutil.disk_usage(os.path.dirname(newest)).free)
    for _, length, path in sorted(copies):
        if total > limit and path != newest:
            Path(path).unlink(missing_ok=True)
            total -= length


def _cache_path(url: str) -> str:
    folder = os.path.join(tempfile.gettempdir(), f"shardsage-cache-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    return os.path.join(folder, hashlib.sha256(url.encode()).hexdigest())
