"""What lies at a URL."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import fsspec

from shardsage.storage.urls import filesystem, is_local, with_retries


@dataclass(frozen=True)
class File:
    url: str
    size: int
    stamp: str  # changes when the file is rewritten


@with_retries
def stat(url: str) -> File | None:
    fs, path = filesystem(url)
    fs.invalidate_cache()
    try:
        return _file(url, fs, path, fs.info(path))  # `fs.exists` would take a failing store for a missing file
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(url: str) -> bool:
    return stat(url) is not None


@with_retries
def children(url: str) -> list[str]:
    """The names directly inside a folder; none if it is missing."""
    fs, path = filesystem(url)
    fs.invalidate_cache()
    with suppress(FileNotFoundError, NotADirectoryError):
        names = fs.ls(path, detail=False)
        return sorted(posixpath.basename(name.rstrip("/")) for name in names if name.rstrip("/") != path)
    return []


@with_retries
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
