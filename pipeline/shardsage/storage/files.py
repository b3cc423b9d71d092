"""Reading, writing and deleting.

A file appears whole or not at all. On a local disk it is renamed into place; on an object store it is
written to this host's cache and uploaded in one piece.
"""

import errno
import glob
import io
import os
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper

from shardsage import meter
from shardsage.storage.copies import cache_path, trim_cache
from shardsage.storage.disk import drafted
from shardsage.storage.listing import children, stat
from shardsage.storage.urls import filesystem, is_local, with_retries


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


@with_retries
def read_bytes(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    fs, path = filesystem(url)
    # Left to itself, HDFS's wrapper opens a range that starts at 0 as a stream, and then fails to seek in it.
    options = {"seekable": True} if isinstance(fs, ArrowFSWrapper) else {}
    data = bytes(fs.cat_file(path, start=start, end=stop, **options))
    meter.add("storage_bytes", 0 if is_local(url) else len(data))
    return data


def write_bytes(url: str, data: bytes, *, flush: bool = True) -> None:
    with writing(url) as draft, open(draft, "wb") as file:
        file.write(data)
        file.flush()
        if flush and is_local(url):
            os.fsync(file.fileno())  # or a power cut could leave a pointer empty


@with_retries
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


def move(source: str, target: str) -> None:
    """For small files. Raises FileNotFoundError if the source has gone, also between two tries."""
    if is_local(source):
        os.makedirs(folder := os.path.dirname(target), exist_ok=True)
        if os.stat(source).st_dev == os.stat(folder).st_dev:
            os.replace(source, target)
        else:
            write_bytes(target, read_bytes(source))
    else:
        _copy(source, target)
    remove(source)


@with_retries
def _copy(source: str, target: str) -> None:
    fs, path = filesystem(target)
    _make_folder_for(fs, path)
    fs.pipe_file(path, fs.cat_file(filesystem(source)[1]))


def overwrite_line(path: str, line: bytes) -> None:
    """In the block that a local file already has, for a disk without room for a new one."""
    with open(path, "r+b", buffering=0) as file:
        file.write(line.ljust(os.path.getsize(path), b"\n"))  # so that a reader sees no end of the old line
        file.truncate(len(line))
        os.fsync(file.fileno())


@contextmanager
def writing(url: str, *, keep_copy: bool = False) -> Iterator[str]:
    """Yield a local path to fill, which becomes `url` if the block ends well.

    `keep_copy` leaves an uploaded file in this host's cache for `local_copy`.
    """
    target = url if is_local(url) else cache_path(url)
    with drafted(target) as draft:
        yield draft
        if not is_local(url):
            _upload(url, draft)
        if is_local(url) or keep_copy:
            os.replace(draft, target)
    if keep_copy and not is_local(url):
        trim_cache(target)


@with_retries
def _upload(url: str, source: str) -> None:
    fs, path = filesystem(url)
    _make_folder_for(fs, path)
    fs.put_file(source, path)


def _make_folder_for(fs: fsspec.AbstractFileSystem, path: str) -> None:
    if not _has_buckets(fs):  # those need no folders, and would create a misspelt bucket
        fs.makedirs(posixpath.dirname(path), exist_ok=True)


def _has_buckets(fs: fsspec.AbstractFileSystem) -> bool:
    return hasattr(fs, "split_path")


def remove(url: str) -> None:
    """Delete a file or a folder, if it is there."""
    if not is_local(url):
        _remove_remote(url)
    elif os.path.isdir(url):
        shutil.rmtree(url)
    else:
        Path(url).unlink(missing_ok=True)


@with_retries
def _remove_remote(url: str) -> None:
    fs, path = filesystem(url)
    if (kind := _kind(url)) == "file":
        _remove_file(fs, path)
    elif kind:
        if not glob.has_magic(path):  # or fsspec would delete whatever the name matches
            with suppress(FileNotFoundError):
                fs.rm(path, recursive=True)
        # s3fs drops the errors of a bulk delete. One at a time, what is left goes or says why not.
        fs.invalidate_cache()
        for name in fs.find(path):
            _remove_file(fs, name)


def _remove_file(fs: fsspec.AbstractFileSystem, path: str) -> None:
    with suppress(FileNotFoundError):
        fs.rm_file(path)


@with_retries
def _kind(url: str) -> str | None:
    fs, path = filesystem(url)
    fs.invalidate_cache()
    try:
        return "directory" if fs.info(path)["type"] == "directory" else "file"
    except (FileNotFoundError, NotADirectoryError):
        return None


def remove_if_empty(folder: str) -> bool:
    """For a local disk, HDFS and ADLS, where a folder outlasts its files."""
    if not is_local(folder) and (_kind(folder) != "directory" or children(folder)):  # HDFS would not refuse
        return False
    fs, path = filesystem(folder)
    try:
        # To a store with buckets a folder is one more object, and `rmdir` is for the buckets.
        (fs.rm_file if _has_buckets(fs) else fs.rmdir)(path)
    except Exception:  # it has just been filled, or else stays and does no harm
        return False
    return True
