"""Telling work that is slow from work that is stuck. Processes that wait for each other use no CPU."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from shardsage.runtime.mailbox import Mailbox

_BEAT_SECONDS = 1
_BUSY_SHARE = 0.05  # of a CPU; Ray's own threads stay well below it


@contextmanager
def beating(mailbox: Mailbox) -> Iterator[None]:
    """Send word for as long as this process computes."""
    over = threading.Event()

    def beat() -> None:
        used = time.process_time()
        while not over.wait(_BEAT_SECONDS):
            before, used = used, time.process_time()
            if used - before > _BUSY_SHARE * _BEAT_SECONDS:
                mailbox.put("pulse", uuid.uuid4().bytes)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


class StallDetector:
    """Of all the processes that beat into one mailbox."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._beat, self._felt_at = mailbox, mailbox.get("pulse"), time.monotonic()

    def still_seconds(self) -> float:
        if (beat := self._mailbox.get("pulse")) != self._beat:
            self._beat, self._felt_at = beat, time.monotonic()
        return time.monotonic() - self._felt_at
