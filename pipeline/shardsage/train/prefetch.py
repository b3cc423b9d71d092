"""Batches prepared in the background, while the model works on the one before."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from shardsage.runtime.threads import BACKGROUND, run_in_background

T = TypeVar("T")


def prefetched(prepare: Callable[[int], T], steps: range, threads: int) -> Generator[T, None, None]:
    """Prepare steps ahead in threads. An error there is raised here, when its step is due."""
    if not threads:
        yield from map(prepare, steps)
        return
    # Several threads are there to hide the wait for other hosts, so their requests must go out on time.
    pool = ThreadPoolExecutor(threads, BACKGROUND, initializer=run_in_background if threads == 1 else None)
    remaining = iter(steps)
    try:
        ahead = deque(pool.submit(prepare, step) for step in islice(remaining, threads + 1))
        while ahead:
            ready = ahead.popleft().result()
            ahead.extend(pool.submit(prepare, step) for step in islice(remaining, 1))
            yield ready
    finally:
        pool.shutdown(cancel_futures=True)
