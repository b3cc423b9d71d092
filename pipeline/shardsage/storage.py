"""fsspec URLs: the only module that opens one.

A file appears whole or not at all. On a local disk it is renamed into place; on an object store it is
written to this host's cache and uploaded in one piece.
"""

import hashlib
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from shardsage.errors import JobError

CACHE_SHARE = 0.5  # of the room that the temporary folder has for it
_HASHES: dict[str, Any] = {"xxh3": xxhash.xxh3_128, "sha256": hashlib.sha256}


@dataclass(frozen=True)
class File:
    url: str
    size: int
    stamp: str  # changes when the file is rewritten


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
        return path.rstrip("/")
    if is_local(base) or os.path.isabs(path):
        return os.path.abspath(os.path.join(base, path))
    protocol, folder = base.split("://", 1)
    return f"{protocol}://{posixpath.normpath(posixpath.join(folder, path))}"


def exists(url: str) -> bool:
    fs, path = filesystem(url)
    fs.invalidate_cache()
    return bool(fs.exists(path))


def children(url: str) -> list[str]:
    """The names directly inside a folder; none if it is missing."""
    if not exists(url):
        return []
    fs, path = filesystem(url)
    return sorted(posixpath.basename(name.rstrip("/")) for name in fs.ls(path, detail=False))


def table_files(url: str) -> list[File]:
    """The data files of a file, folder or glob, without markers such as _SUCCESS and .crc files."""
    fs, path = filesystem(url)
    fs.invalidate_cache()
    # A name that exists is taken literally, even with brackets in it.
    matches = {path: fs.info(path)} if fs.exists(path) else fs.glob(path, detail=True)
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
    stamp = info.get("ETag") or info.get("etag") or fs.ukey(name)
    return File(fs.unstrip_protocol(name), info["size"], str(stamp))


@contextmanager
def reading(url: str) -> Iterator[BinaryIO]:
    """A seekable stream that fetches only the ranges that are read."""
    import pyarrow as pa

    fs, path = filesystem(url)
    with pa.memory_map(path) if is_local(url) else fs.open(path, "rb", cache_type="none") as stream:
        yield stream


def read_bytes(url: str) -> bytes:
    fs, path = filesystem(url)
    return bytes(fs.cat_file(path))


def write_bytes(url: str, data: bytes) -> None:
    if is_local(url):
        with writing(url) as draft:
            Path(draft).write_bytes(data)
    else:
        fs, path = filesystem(url)
        _make_folder_for(fs, path)
        fs.pipe_file(path, data)


def create(url: str, data: bytes) -> None:
    """Raises FileExistsError if the file is there, even if it only just appeared."""
    fs, path = filesystem(url)
    _make_folder_for(fs, path)
    with fs.open(path, "xb") as file:
        file.write(data)


@contextmanager
def writing(url: str, *, keep_copy: bool = False) -> Iterator[str]:
    """Yield a local path to fill, which becomes `url` if the block ends well.

    `keep_copy` leaves an uploaded file in this host's cache for `local_copy`.
    """
    target = url if is_local(url) else _cache_path(url)
    with _draft(target) as draft:
        yield draft
        if not is_local(url):
            fs, path = filesystem(url)
            _make_folder_for(fs, path)
            fs.put_file(draft, path)
        if is_local(url) or keep_copy:
            os.replace(draft, target)
    if keep_copy and not is_local(url):
        _trim_cache(target)


def local_copy(url: str) -> str:
    """A local path with the bytes of `url`, for a file that never changes or that `is_intact` has checked."""
    if is_local(url):
        return url
    target = _cache_path(url)
    try:
        os.utime(target)
    except FileNotFoundError:
        fs, path = filesystem(url)
        with _draft(target) as draft:
            fs.get_file(path, draft)
            os.replace(draft, target)
        _trim_cache(target)
    return target


def is_intact(url: str, expected: str) -> bool:
    """Whether the file has this checksum. A cached copy that does not is fetched again first."""

    def matches() -> bool:
        return checksum(local_copy(url), expected.partition(":")[0]) == expected

    if not exists(url):
        return False
    if is_local(url):
        return matches()
    if os.path.exists(_cache_path(url)) and matches():
        return True
    Path(_cache_path(url)).unlink(missing_ok=True)
    return matches()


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


def checksum(path: str, algorithm: str = "xxh3") -> str:
    with open(path, "rb") as file:
        return f"{algorithm}:{hashlib.file_digest(file, _HASHES[algorithm]).hexdigest()}"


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
    total = sum(size for _, size, _ in copies)
    limit = CACHE_SHARE * (total + shutil.disk_usage(os.path.dirname(newest)).free)
    for _, size, path in sorted(copies):
        if total > limit and path != newest:
            Path(path).unlink(missing_ok=True)
            total -= size


def _cache_path(url: str) -> str:
    folder = os.path.join(tempfile.gettempdir(), f"shardsage-cache-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    return os.path.join(folder, hashlib.sha256(url.encode()).hexdigest())
