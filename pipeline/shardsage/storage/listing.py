"""What lies at a URL."""

import glob
import heapq
import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from stat import S_ISDIR
from typing import Any

import fsspec

from shardsage.storage.urls import filesystem, is_local, url_of, with_retries

_MARKERS = (".crc", "$folder$")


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
def files_below(url: str) -> list[str]:
    """Paths relative to a folder, hidden ones too. Links are listed, not followed."""
    fs, path = filesystem(url)
    fs.invalidate_cache()
    return [name.removeprefix(f"{path}/") for name in fs.find(path) if name.startswith(f"{path}/")]


@with_retries
def table_files(url: str) -> list[File]:
    """The data files of a file, folder or glob, each once.

    Markers such as _SUCCESS, and all below a folder such as _temporary, are skipped unless the URL names them.
    """
    fs, path = filesystem(url)
    fs.invalidate_cache()
    literal = exists(url)  # a name that exists is taken literally, even with brackets in it
    spelt = path.split("/")

    def shown(name: str) -> bool:
        return all(part in spelt or not _is_hidden(part) for part in name.split("/"))

    if is_local(url):
        matches = [path] if literal else glob.glob(path, recursive=True, include_hidden=True)
        return _local_files(filter(shown, matches))
    found: dict[str, Any] = {}
    for match, info in ({path: fs.info(path)} if literal else fs.glob(path, detail=True)).items():
        found |= fs.find(match, detail=True) if info["type"] == "directory" else {match: info}
    return [_file(url, fs, name, found[name]) for name in sorted(filter(shown, found))]


def _is_hidden(name: str) -> bool:
    """As in Spark, where _day=1 is a partition."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith(_MARKERS)


def _local_files(paths: Iterable[str]) -> list[File]:
    """Links are followed. Of the names that lead to one file, the one through no link is kept."""
    waiting = sorted((int(os.path.realpath(path) != os.path.abspath(path)), path) for path in paths)
    seen, files = set(), []
    while waiting:
        linked, path = heapq.heappop(waiting)
        info = os.stat(path)
        if (identity := (info.st_dev, info.st_ino or path, info.st_ctime_ns)) in seen:
            continue
        seen.add(identity)
        if not S_ISDIR(info.st_mode):
            # An edit can put the modification time back, but not the change time. Most files have one time.
            times = dict.fromkeys(map(str, (info.st_mtime_ns, info.st_ctime_ns)))
            files.append(File(path, info.st_size, "/".join(times)))
            continue
        for entry in os.scandir(path):
            if not _is_hidden(entry.name):
                heapq.heappush(waiting, (linked + entry.is_symlink(), entry.path))
    return sorted(files, key=lambda file: file.url)


def _file(url: str, fs: fsspec.AbstractFileSystem, name: str, info: dict[str, Any]) -> File:
    if is_local(url):
        stat = os.stat(name)  # follows links, as reading does
        return File(name, stat.st_size, str(stat.st_mtime_ns))
    stamp = info.get("ETag") or info.get("etag") or (info["type"] == "file" and fs.ukey(name))
    return File(url_of(name, url), info["size"], str(stamp))
