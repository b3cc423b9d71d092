"""The errors that users are meant to read."""

import errno
import os
import socket
from collections.abc import Iterable
from difflib import get_close_matches


class JobError(Exception):
    """The job file or the data is wrong. The message says what, where, and what to do. Exit status 2."""


class RunError(Exception):
    """The job is right, but the machine, the storage or another job stopped it. Exit status 1."""


class DamagedError(RunError):
    """A file in the workdir is not as it was written."""


def is_disk_full(error: BaseException) -> bool:
    """Libraries in C++ and Rust raise errors of their own, which keep only the system's words."""
    codes = (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "errno", None) in codes or any(os.strerror(code) in str(error) for code in codes)


def from_system(error: OSError) -> RunError:
    full = is_disk_full(error)
    advice = ". Make room, and the same command goes on where this one stopped." if full else ""
    return RunError(
        f"{'The disk is full' if full else 'Cannot read or write'} on {socket.gethostname()}: {error}{advice}"
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest known name as a question, or else the list of them."""
    names = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), names, n=1)
    if nearest:
        return f"Did you mean '{names[nearest[0]]}'?"
    return f"Known: {', '.join(list(names.values())[:30])}."
