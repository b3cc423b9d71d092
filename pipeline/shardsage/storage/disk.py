"""Files on this host's own disk."""

import ctypes
import errno
import hashlib
import mmap
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from shardsage.errors import RunError, is_disk_full
from shardsage.progress import size
from shardsage.storage.listing import table_files
from shardsage.storage.urls import is_local

if TYPE_CHECKING:
    import pyarrow as pa

_libc = ctypes.CDLL(None)


_HASHES: dict[str, Any] = {"xxh3": xxhash.xxh3_128, "sha256": hashlib.sha256}


def mapped(path: str) -> "pa.Buffer":
    """A local file's bytes. What comes from the disk comes in huge pages, which make random reads faster."""
    import pyarrow as pa

    with pa.memory_map(path) as file:
        data = file.read_buffer()
    if hasattr(mmap, "MADV_HUGEPAGE"):  # Python's own maps would each hold a file descriptor
        _libc.madvise(ctypes.c_void_p(data.address), ctypes.c_size_t(data.size), mmap.MADV_HUGEPAGE)
    return data


def checksum(path: str, algorithm: str = "xxh3") -> str:
    return f"{algorithm}:{_HASHES[algorithm](mapped(path)).hexdigest()}"


def hash_of(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


@contextmanager
def drafted(target: str) -> Iterator[str]:
    """A hidden path beside the target. Whichever library fills the disk there, the error is an OSError."""
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
    except Exception as error:
        if is_disk_full(error) and not isinstance(error, RunError):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), target) from None
        raise
    finally:
        Path(draft).unlink(missing_ok=True)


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
