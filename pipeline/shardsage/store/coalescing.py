"""The requests of several threads in one call to each actor, since a call costs more than a request."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from shardsage.store.actors import Call, Line

Requests = dict[Line, tuple[Any, ...]]  # as `ShardActor.answer` takes them
Answers = dict[Line, Any]

MAX_MEMBERS = 8
_WORTH_A_CALL = 12 << 20  # bytes. Beside more, a call costs little, and more members would only take memory
_PATIENCE_SECONDS = 0.2  # with a member that computes for long, or waits for something else
_this_thread = threading.local()


def start(requests: Requests) -> Callable[[], Answers]:
    """Returns what to call for the answers."""
    if coalescer := getattr(_this_thread, "coalescer", None):
        return partial(coalescer.exchange, requests)
    calls = _calls([requests])
    return lambda: _answers([requests], calls)[0]


def _calls(members: list[Requests]) -> dict[Line, Call]:
    lines = dict.fromkeys(line for own in members for line in own)
    return {line: Call(line, "answer", [own[line] for own in members if line in own]) for line in lines}


def _answers(members: list[Requests], calls: dict[Line, Call]) -> list[Answers]:
    answers = {line: iter(call.result()) for line, call in calls.items()}
    return [{line: next(answers[line]) for line in own} for own in members]


class Coalescer:
    """Holds requests back until each member has made one or is done. No answer depends on the grouping."""

    def __init__(self, members: int) -> None:
        self._members = self._working = members
        self._bytes, self._lock = 0, threading.Lock()
        self._waiting: list[tuple[Requests, Future[Answers]]] = []

    @property
    def best_size(self) -> int:
        """For members that ask for as much as these have."""
        return min(MAX_MEMBERS, 1 + _WORTH_A_CALL * self._members // self._bytes) if self._bytes else 1

    def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """As one of the members, each of which needs a thread."""
        _this_thread.coalescer = self
        try:
            return function(*arguments)
        finally:
            _this_thread.coalescer = None
            with self._lock:
                self._working -= 1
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
            if len(self._waiting) < self._working and not early:
                return
            due, self._waiting = self._waiting, []
        try:
            calls = _calls(members := [requests for requests, _ in due])
            answers = _answers(members, calls)
        except Exception as error:
            for _, future in due:
                future.set_exception(error)
            return
        self._bytes += sum(call.bytes for call in calls.values())
        for (_, future), own in zip(due, answers, strict=True):
            future.set_result(own)
