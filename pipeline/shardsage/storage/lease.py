"""Who may write what in a workdir, on any storage, with no clocks compared and no atomic create.

A command's lease is a few files, all named after an id that no other command ever has:

    <id>           the token: the lease lasts as long as this file does
    <id>.<role>    a role, which one command holds at a time
    <id>.<digest>  a pin: nobody deletes the graph with this digest, or what is cached for it
    <id>.beat      the heartbeat, the only file that is rewritten, so a late write revives nothing

A command claims a role and then looks for other claims, so of two that start together at least one steps back.
Whoever wants a role whose holder's heartbeat stands still deletes the holder's files. All but the heartbeat are
empty, and need no room on a full disk.
"""

import errno
import os
import random
import re
import socket
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal, Self

import psutil

from shardsage import progress, storage
from shardsage.errors import JobError, RunError

Role = Literal["train", "publish", "store"]  # taken in this order

BEAT_SECONDS = 1.0
EXPIRY_BEATS = 15
_DEAD_BEATS = 2  # of a process that is gone from this machine: its tasks end soon after
_LOOKS_PER_BEAT = 4
_BEATS_IN_FLIGHT = 16
_HOLDER = re.compile(r"[0-9a-f]{16}-(?P<machine>[0-9a-f]{16})-(?P<pid>\d+)-(?P<host>[\w-]*)")
_DOING = {"train": "training", "publish": "working on the runs", "store": "ingesting"}


def _unguarded() -> None:
    pass


class NoLease:
    """Of a command that only reads. It waits for nobody, and nobody waits for it."""

    check: Callable[[], None] = staticmethod(_unguarded)
    """Raises if the lease is lost. Call it before a write that readers will see, or a deletion. It pickles."""

    def take(self, role: Role, *, wait: bool = False) -> None:
        """Hold the role until the command ends. If a live command has it, wait or raise RunError."""

    @contextmanager
    def holding(self, role: Role) -> Iterator[None]:
        """Wait for the role, and hold it for a block."""
        yield

    def pin(self, *digests: str) -> None:
        """Call it while holding `store`, as those who delete do."""

    def others(self) -> set[str]:
        """The roles and pins of all other commands."""
        return set()

    def commit(self, url: str, data: bytes) -> None:
        """Write a file that readers act on."""
        storage.write_bytes(url, data)


class Lease(NoLease):
    def __init__(self, workdir: str) -> None:
        host = re.sub(r"[^A-Za-z0-9-]", "_", socket.gethostname())[:64]
        self._workdir, self._folder = workdir, f"{workdir}/_lease"
        self._id = f"{uuid.uuid4().hex[-16:]}-{_machine()}-{os.getpid()}-{host}"
        self._roles: set[Role] = set()
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_beating, daemon=True)
        self.check = partial(_check, workdir, self._url(self._id))

    def __enter__(self) -> Self:
        try:
            storage.write_bytes(self._url(self._id), b"", flush=False)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise JobError(f"Cannot write to the workdir {self._workdir}: {error}") from None
        self._heartbeat.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._released.set()
        self._heartbeat.join()
        is_cause = False  # of the error: whoever took over may have deleted what this command was reading
        with suppress(OSError, RunError):  # it expires by itself
            is_cause = isinstance(error, Exception) and not storage.exists(self._url(self._id))
            self._evict(self._id)
        if is_cause:
            self.check()

    def take(self, role: Role, *, wait: bool = False) -> None:
        while role not in self._roles:
            self.check()
            storage.write_bytes(claim := self._url(self._id, role), b"", flush=False)
            if rival := next((holder for holder, held in self._other_holders().items() if role in held), None):
                storage.remove(claim)
                self._outwait(rival, role, wait)
                time.sleep(random.uniform(0, BEAT_SECONDS / _LOOKS_PER_BEAT))  # both may have stepped back
            else:
                self._roles.add(role)

    @contextmanager
    def holding(self, role: Role) -> Iterator[None]:
        held = role in self._roles
        self.take(role, wait=True)
        yield
        if not held:
            self._roles.remove(role)
            storage.remove(self._url(self._id, role))

    def pin(self, *digests: str) -> None:
        for digest in digests:
            storage.write_bytes(self._url(self._id, digest), b"", flush=False)
        self.check()

    def others(self) -> set[str]:
        return {
            name for holder, held in self._other_holders().items() if not _has_died(holder) for name in held
        }

    def commit(self, url: str, data: bytes) -> None:
        """By way of a file of the lease, so that a takeover after the check still stops the write."""
        storage.write_bytes(draft := self._url(self._id, "draft"), data)
        self.check()
        try:
            storage.move(draft, url)
        except FileNotFoundError:
            self.check()
            raise

    def _url(self, *names: str) -> str:
        return f"{self._folder}/{'.'.join(names)}"

    def _holders(self) -> dict[str, set[str]]:
        """The endings of each one's files. The token has an empty one."""
        found = defaultdict(set)
        for holder, _, ending in (name.partition(".") for name in storage.children(self._folder)):
            if _HOLDER.fullmatch(holder):
                found[holder].add(ending)
        return found

    def _other_holders(self) -> dict[str, set[str]]:
        """Clears away what late writes have left of leases that are over."""
        found = {holder: held for holder, held in self._holders().items() if holder != self._id}
        for holder in [holder for holder, held in found.items() if "" not in held]:
            if not storage.exists(self._url(holder)):
                self._evict(holder)
                del found[holder]
        return {holder: held - {"", "beat", "draft"} for holder, held in found.items()}

    def _evict(self, holder: str) -> None:
        storage.remove(self._url(holder))
        for ending in self._holders()[holder] - {""}:
            storage.remove(self._url(holder, ending))

    def _outwait(self, rival: str, role: Role, wait: bool) -> None:
        """Until the rival has left the role. Looks are counted, so an outage of the storage expires nobody."""
        who = "process {pid} on {host}".format(**_fields(rival))
        beat, quiet_looks = self._beat_of(rival), 0
        progress.say(f"Another job ({who}) is {_DOING[role]}, or was when it died. Watching its lease")
        while storage.exists(self._url(rival, role)):
            if quiet_looks >= _LOOKS_PER_BEAT * (_DEAD_BEATS if _has_died(rival) else EXPIRY_BEATS):
                self.check()
                self._evict(rival)
                return
            time.sleep(BEAT_SECONDS / _LOOKS_PER_BEAT)
            before, beat = beat, self._beat_of(rival)
            quiet_looks = quiet_looks + 1 if beat == before else 0
            if beat and beat != before and not wait:
                raise RunError(
                    f"Another job is writing to {self._workdir} ({who}, {_DOING[role]}). "
                    "Run this one when it has ended."
                )

    def _beat_of(self, holder: str) -> bytes | None:
        try:
            return storage.read_bytes(self._url(holder, "beat"))
        except FileNotFoundError:
            return None

    def _keep_beating(self) -> None:
        """Each beat has its own thread, so a request that hangs until its timeout holds up no later beat."""
        beats: list[threading.Thread] = []
        while not self._released.wait(BEAT_SECONDS):
            if len(beats := [beat for beat in beats if beat.is_alive()]) < _BEATS_IN_FLIGHT:
                beats.append(threading.Thread(target=self._beat, daemon=True))
                beats[-1].start()
        for beat in beats[-1:]:
            beat.join(BEAT_SECONDS)

    def _beat(self) -> None:
        with suppress(OSError, RunError):  # the storage may be back for the next beat
            storage.write_bytes(self._url(self._id, "beat"), uuid.uuid4().bytes, flush=False)


def _check(workdir: str, token: str) -> None:
    try:
        storage.read_bytes(token)  # NFS may answer a stat from its cache, but not an open
    except FileNotFoundError:
        raise RunError(
            f"Another job took over {workdir} while this one stalled, so this one stops. It can be run again."
        ) from None


@cache
def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    name = uuid.uuid4().hex
    with suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return storage.hash_of(name.encode())[:16]


def _fields(holder: str) -> dict[str, str]:
    found = _HOLDER.fullmatch(holder)
    assert found
    return found.groupdict()


def _has_died(holder: str) -> bool:
    """Known only of processes on this machine."""
    return _fields(holder)["machine"] == _machine() and not psutil.pid_exists(int(_fields(holder)["pid"]))
