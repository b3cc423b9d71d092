"""Batches prepared in the background, while the model works on the one before."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from shardsage.runtime.threads import BACKGROUND, run_in_background
from shardsage.store.coalescing import MAX_MEMBERS, Coalescer


def prefetched[T](prepare: Callable[[int], T], steps: range, threads: int) -> Generator[T, None, None]:
    """Prepare steps ahead in threads. An error there is raised here, when its step is due.

    Steps that ask little of shard actors start several at a time, and share their calls.
    """
    if not threads:
        yield from map(prepare, steps)
        return
    if threads == 1:
        pool = ThreadPoolExecutor(1, BACKGROUND, run_in_background)
    else:  # they are there to hide the wait for other hosts, so their requests must go out on time
        pool = ThreadPoolExecutor(threads + MAX_MEMBERS, BACKGROUND)
    remaining = iter(steps)
    ahead: deque[tuple[Future[T], Coalescer]] = deque()

    def start(at_once: int) -> None:
        while len(ahead) <= threads and (group := list(islice(remaining, at_once))):
            shared = Coalescer(len(group))
            ahead.extend((pool.submit(shared.run, prepare, step), shared) for step in group)

    try:
        start(1)
        while ahead:
            step, coalescer = ahead.popleft()
            ready = step.result()
            start(coalescer.best_size)
            yield ready
    finally:
        pool.shutdown(cancel_futures=True)
