"""Batches prepared in the background, while the model works on the one before."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from shardsage.runtime.threads import BACKGROUND, run_in_background
from shardsage.store.coalescing import Coalescer

T = TypeVar("T")


def prefetched(
    prepare: Callable[[int], T], steps: range, threads: int, at_once: int = 1
) -> Generator[T, None, None]:
    """Prepare steps ahead in threads. An error there is raised here, when its step is due.

    They start `at_once` at a time, and those share their calls to shard actors.
    """
    if not threads:
        yield from map(prepare, steps)
        return
    # Several threads are there to hide the wait for other hosts, so their requests must go out on time.
    initializer = run_in_background if threads == 1 else None
    pool = ThreadPoolExecutor(threads if at_once == 1 else threads + at_once, BACKGROUND, initializer)
    remaining = iter(steps)
    ahead: deque[Future[T]] = deque()

    def fill() -> None:
        while len(ahead) <= threads and (group := list(islice(remaining, at_once))):
            coalescer = Coalescer(len(group))
            ahead.extend(pool.submit(coalescer.run, prepare, step) for step in group)

    try:
        fill()
        while ahead:
            ready = ahead.popleft().result()
            fill()
            yield ready
    finally:
        pool.shutdown(cancel_futures=True)
