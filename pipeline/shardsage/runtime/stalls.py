"""Telling work that is slow from work that is stuck.

Processes that wait for each other use no CPU, unless CUDA waits for them: it spins inside one call.
"""

import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from shardsage.runtime.mailbox import Mailbox
from shardsage.runtime.threads import BACKGROUND

_HEARTBEAT_SECONDS = 1
_BUSY_SHARE = 0.05  # of a CPU; Ray's own threads stay well below it


@contextmanager
def heartbeat(mailbox: Mailbox, *, waits_by_spinning: bool) -> Iterator[None]:
    """Send word for as long as this process computes. One that spins must also get on in its Python code."""
    over, working = threading.Event(), threading.current_thread()

    def send() -> None:
        used, positions = time.process_time(), None
        while not over.wait(_HEARTBEAT_SECONDS):
            used_before, positions_before = used, positions
            used, positions = time.process_time(), _positions(working) if waits_by_spinning else None
            moved = positions != positions_before or not waits_by_spinning
            if moved and used - used_before > _BUSY_SHARE * _HEARTBEAT_SECONDS:
                mailbox.put("heartbeat", uuid.uuid4().bytes)

    threading.Thread(target=send, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _positions(working: threading.Thread) -> list[tuple[FrameType, int]]:
    """The call and the instruction that this thread and the background threads are at."""
    own = {t.ident for t in threading.enumerate() if t is working or t.name.startswith(BACKGROUND)}
    return [(frame, frame.f_lasti) for ident, frame in sys._current_frames().items() if ident in own]


class StallDetector:
    """Of all the processes that send heartbeats to one mailbox."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._changed_at = mailbox, time.monotonic()
        self._last: tuple[bytes | None, bytes | None] = (None, None)

    def stalled_seconds(self, report: bytes | None = None) -> float:
        """Since the last heartbeat, or the last change in what they report."""
        if (now := (self._mailbox.get("heartbeat"), report)) != self._last:
            self._last, self._changed_at = now, time.monotonic()
        return time.monotonic() - self._changed_at
