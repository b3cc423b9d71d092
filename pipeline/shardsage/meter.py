"""Counts of what this process has fetched. Tasks and trainers hand them to the driver, which publishes them."""

import threading
from collections import Counter
from typing import Literal

Name = Literal["remote_bytes", "remote_calls", "storage_bytes", "cache_hits", "cache_misses"]

_counts: Counter[str] = Counter()
_lock = threading.Lock()


def add(name: Name, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


def merge(counts: Counter[str]) -> None:
    with _lock:
        _counts.update(counts)


def drain() -> Counter[str]:
    """What was counted since the last call."""
    with _lock:
        counts = _counts.copy()
        _counts.clear()
    return counts
