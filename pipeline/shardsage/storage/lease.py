"""One writer to a workdir at a time, on any storage.

A lease is a numbered file that its holder keeps rewriting. Whoever creates the next number holds it, and
may do so once the last one has stood still for a while, or its process on this machine is gone. No clocks
are compared.
"""

import errno
import os
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

import psutil

from shardsage import progress, storage
from shardsage.errors import JobError, RunError
from shardsage.storage.workdir import Workdir

BEAT_SECONDS = 1.0
EXPIRY_SECONDS = 15.0


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    with suppress(OSError):
        return (
            f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
        )
    return uuid.uuid4().hex


def _has_died_here(lease: bytes) -> bool:
    found = re.match(rf"process (\d+) .*\n{re.escape(_machine())}\n", lease.decode(errors="replace"))
    return bool(found and not psutil.pid_exists(int(found[1])))


class Lease:
    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        self._holder = (
            f"process {os.getpid()} on {socket.gethostname()}\n{_machine()}\n{uuid.uuid4().hex}\n".encode()
        )
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        try:
            stale = self._numbers()
            if stale:
                self._outwait(max(stale))
            self._number = max(stale, default=0) + 1
            storage.create(self._url(self._number), self._holder)
        except FileExistsError:
            raise self._refusal("it started a moment earlier") from None
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            raise JobError(f"Cannot write to the workdir {self._workdir.url}: {error}") from None
        for number in stale:
            storage.remove(self._url(number))
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._beating.join()
        with suppress(OSError, RunError):  # it expires by itself
            if self._is_held():
                storage.remove(self._url(self._number))

    def check(self) -> None:
        """Call before anything that readers will see, or that deletes."""
        if not self._is_held():
            raise RunError(
                f"Another job took over {self._workdir.url} while this one stalled, so this one stops."
            )

    def _url(self, number: int) -> str:
        return f"{self._workdir.lease}/{number}"

    def _numbers(self) -> list[int]:
        return [int(name) for name in storage.children(self._workdir.lease) if name.isdigit()]

    def _read(self, number: int) -> bytes | None:
        try:
            return storage.read_bytes(self._url(number))
        except FileNotFoundError:
            return None

    def _is_held(self) -> bool:
        mine = (self._read(self._number) or b"").startswith(self._holder)
        return mine and max(self._numbers(), default=0) == self._number

    def _outwait(self, number: int) -> None:
        first = self._read(number)
        patience = (
            2 * BEAT_SECONDS if _has_died_here(first or b"") else EXPIRY_SECONDS
        )  # its tasks end soon after
        progress.say(f"An earlier job left its lease. Watching it for up to {patience:.0f} s")
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and (now := self._read(number)) is not None:
            if now != first:
                raise self._refusal(now.decode(errors="replace").partition("\n")[0])
            time.sleep(BEAT_SECONDS / 4)
        if max(self._numbers(), default=number) != number:
            raise self._refusal("it took over a moment earlier")

    def _refusal(self, who: str) -> RunError:
        return RunError(
            f"Another job is writing to {self._workdir.url} ({who}). Run this one when it has ended."
        )

    def _beat(self) -> None:
        for beat in count():
            if self._released.wait(BEAT_SECONDS):
                return
            with suppress(OSError, RunError):  # the storage may be back for the next beat
                if not self._is_held():
                    return
                storage.write_bytes(self._url(self._number), self._holder + str(beat).encode())
