"""The requests of several threads in one call to each actor, since a call costs more than a request."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from shardsage.store.actors import Call, Line

T = TypeVar("T")
Requests = dict[Line, tuple[Any, ...]]  # as `ShardActor.answer` takes them
Answers = dict[Line, Any]

_PATIENCE_SECONDS = 0.2  # with a member that computes for long, or waits for something else
_this_thread = threading.local()


def start(requests: Requests) -> Callable[[], Answers]:
    """Returns what to call for the answers."""
    if coalescer := getattr(_this_thread, "coalescer", None):
        return partial(coalescer.exchange, requests)
    results = _start_all([requests])
    return lambda: results()[0]


def _start_all(members: list[Requests]) -> Callable[[], list[Answers]]:
    lines = dict.fromkeys(line for own in members for line in own)
    calls = {line: Call(line, "answer", [own[line] for own in members if line in own]) for line in lines}

    def results() -> list[Answers]:
        answers = {line: iter(call.result()) for line, call in calls.items()}
        return [{line: next(answers[line]) for line in own} for own in members]

    return results


class Coalescer:
    """Holds requests back until each member has made one or is done. No answer depends on the grouping."""

    def __init__(self, members: int) -> None:
        self._members, self._lock = members, threading.Lock()
        self._waiting: list[tuple[Requests, Future[Answers]]] = []

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """As one of the members, each of which needs a thread."""
        _this_thread.coalescer = self
        try:
            return function(*arguments)
        finally:
            _this_thread.coalescer = None
            with self._lock:
                self._members -= 1
            self._send()

    def exchange(self, requests: Requests) -> Answers:
        answers: Future[Answers] = Future()
        with self._lock:
            self._waiting.append((requests, answers))
        self._send()
        if not wait([answers], _PATIENCE_SECONDS).done:
            self._send(early=True)
        return answers.result()

    def _send(self, *, early: bool = False) -> None:
        with self._lock:
            if len(self._waiting) < self._members and not early:
                return
            due, self._waiting = self._waiting, []
        try:
            for (_, future), answers in zip(due, _start_all([own for own, _ in due])(), strict=True):
                future.set_result(answers)
        except Exception as error:
            for _, future in due:
                future.set_exception(error)
