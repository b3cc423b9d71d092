"""Progress on standard error: bars on a terminal, plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Update = Callable[[int, str], None]  # (units done, a note)

_SECONDS_BETWEEN_LINES = 10
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(line: str) -> None:
    _console.print(line)


def size(count: float) -> str:
    return filesize.decimal(int(count))


@contextmanager
def bar(label: str, total: int) -> Iterator[Update]:
    if not _console.is_terminal:
        yield _log_lines(label, total)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=_console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(label, total=total, note="")
        yield lambda done, note: progress.update(task, completed=done, note=note)


def _log_lines(label: str, total: int) -> Update:
    started = last = time.monotonic()

    def update(done: int, note: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            left = f"{timedelta(seconds=round((last - started) * (total - done) / done))} left" if done else ""
            say(", ".join(filter(None, (f"{label}: {done:,}/{total:,}", note, left))))

    return update
