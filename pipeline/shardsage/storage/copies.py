"""This host's bounded cache of files from an object store."""

import hashlib
import math
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from shardsage import meter
from shardsage.errors import JobError
from shardsage.storage.disk import checksum, drafted
from shardsage.storage.listing import exists
from shardsage.storage.urls import filesystem, is_local, with_retries

CACHE_SHARE = 0.5  # of the room that the temporary folder has for it


def local_copy(url: str) -> str:
    """A local path with the bytes of `url`, for a file that never changes or that `is_intact` has checked."""
    if is_local(url):
        return url
    target = cache_path(url)
    try:
        os.utime(target)
        meter.add("cache_hits")
    except FileNotFoundError:
        _fetch(url)
    return target


def is_intact(url: str, expected: str, *, afresh: bool = False) -> bool:
    """Whether the file has this checksum. A cached copy is fetched again if it has not, or `afresh`."""

    def matches() -> bool:
        return checksum(local_copy(url), expected.partition(":")[0]) == expected

    if not exists(url):
        return False
    if is_local(url):
        return matches()
    if not afresh and os.path.exists(cache_path(url)) and matches():
        return True
    _fetch(url)
    return matches()


def _fetch(url: str) -> None:
    """Replaces a copy in one step, since another task of this host may be about to open it."""
    meter.add("cache_misses")
    with drafted(target := cache_path(url)) as draft:
        _download(url, draft)
        os.replace(draft, target)
    trim_cache(target)


@with_retries
def _download(url: str, target: str) -> None:
    fs, path = filesystem(url)
    fs.invalidate_cache()
    fs.get_file(path, target)
    meter.add("storage_bytes", os.path.getsize(target))


def trim_cache(newest: str) -> None:
    """Drop the copies that were used longest ago. A process that has one mapped can go on reading it."""
    copies = _copies()
    total = sum(length for _, length, _ in copies)
    limit = _room_beside(total)
    for _, length, path in sorted(copies):
        if total > limit and path != newest:
            Path(path).unlink(missing_ok=True)
            total -= length


def cache_room() -> int:
    """How many bytes this host's cache holds before it drops any."""
    return _room_beside(sum(length for _, length, _ in _copies()))


def _copies() -> list[tuple[int, int, str]]:
    """Each one's last use, length and path."""
    copies = []
    for entry in os.scandir(_folder()):
        with suppress(FileNotFoundError):
            if not entry.name.startswith("."):
                copies.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    return copies


def _room_beside(held: int) -> int:
    return int(CACHE_SHARE * min(held + shutil.disk_usage(_folder()).free, _disk_limit()))


def _disk_limit() -> float:
    """A pod sees its node's whole disk, and is evicted at a limit that only its manifest can tell it."""
    limit = os.environ.get("SHARDSAGE_DISK_BYTES")
    if limit and not limit.isdecimal():
        raise JobError(f"SHARDSAGE_DISK_BYTES is '{limit}', but must be a whole number of bytes.")
    return int(limit) if limit else math.inf


def cache_path(url: str) -> str:
    return os.path.join(_folder(), hashlib.sha256(url.encode()).hexdigest())


def _folder() -> str:
    folder = os.path.join(tempfile.gettempdir(), f"shardsage-cache-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    return folder
