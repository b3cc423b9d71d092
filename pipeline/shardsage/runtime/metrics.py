"""An operator's numbers, sent from the driver to Ray's metrics and to a TensorBoard file in the workdir."""

import io
import re
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardsage import meter, progress, storage
from shardsage.runtime.discovery import is_connected
from shardsage.storage.workdir import Workdir


class Metrics:
    def __init__(self, workdir: Workdir) -> None:
        self.totals: Counter[str] = Counter()
        self._workdir = workdir
        self._events: deque[dict[str, Any]] = deque()
        self._gauges: dict[str, Any] = {}
        self._file = io.BytesIO()
        started = time.strftime("%Y-%m-%dT%H-%M-%S", time.gmtime())
        self._url = (
            f"{workdir.tensorboard}/{started}/events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        )

    def record(self, stage: str, step: int, values: Mapping[str, float], counts: Mapping[str, int]) -> None:
        """`counts` come from a process's meter, and are published as the command's running totals."""
        self.totals.update(counts)
        self.totals.update(meter.drain())
        values = {**values, **self.totals}
        scalars = [{"tag": f"{stage}/{name}", "simple_value": value} for name, value in values.items()]
        self._events.append({"wall_time": time.time(), "step": step, "summary": {"value": scalars}})
        for name, value in values.items() if is_connected() else ():
            self._gauge(name).set(value, {"workdir": self._workdir.url, "stage": stage})

    def _gauge(self, name: str) -> Any:
        if name not in self._gauges:
            from ray.util.metrics import Gauge

            self._gauges[name] = Gauge("shardsage_" + re.sub(r"\W", "_", name), tag_keys=("workdir", "stage"))
        return self._gauges[name]

    @contextmanager
    def tasks(self, label: str, total: int) -> Iterator[Callable[[Mapping[str, int]], None]]:
        """A progress bar. Yields what to call with the meter's counts of each task that has finished."""
        done, started = 0, time.perf_counter()

        def count_task(counts: Mapping[str, int]) -> None:
            nonlocal done
            done += 1
            update(done, f"{done / (time.perf_counter() - started):,.1f} parts/s")
            self.record(label, done, {"parts_done": done, "parts": total}, counts)

        with progress.bar(label, total) as update:
            yield count_task

    def save(self) -> None:
        """The whole file again, since object stores cannot append."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        writer = RecordWriter(self._file)
        if not self._file.tell():
            writer.write(Event(file_version="brain.Event:2").SerializeToString())
        while self._events:
            writer.write(Event(**self._events.popleft()).SerializeToString())
        storage.write_bytes(self._url, self._file.getvalue())
