"""An operator's numbers, sent from the driver to Ray's metrics and to a TensorBoard file in the workdir."""

import io
import os
import re
import socket
import string
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from shardsage import meter, progress, storage
from shardsage.runtime.discovery import is_connected
from shardsage.storage.workdir import Workdir


def _ascii(tag: str) -> str:
    """Ray takes no other characters."""
    return quote(os.fsencode(tag), safe=string.punctuation + " ")


class Metrics:
    def __init__(self, workdir: Workdir) -> None:
        self.totals: Counter[str] = Counter()
        self._workdir = workdir
        self._events: deque[dict[str, Any]] = deque()
        self._gauges: dict[str, Any] = {}
        self._file = io.BytesIO()
        started = time.strftime("%Y-%m-%dT%H-%M-%S", time.gmtime())
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._url = f"{workdir.tensorboard}/{started}/{name}"

    def record(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """Beside the values go the meter's counts, as the command's running totals."""
        self.totals.update(meter.drain())
        values = {**values, **self.totals}
        scalars = [{"tag": f"{stage}/{name}", "simple_value": value} for name, value in values.items()]
        self._events.append({"wall_time": time.time(), "step": step, "summary": {"value": scalars}})
        for name, value in values.items() if is_connected() else ():
            self._gauge(name).set(value, {"workdir": _ascii(self._workdir.url), "stage": _ascii(stage)})

    def _gauge(self, name: str) -> Any:
        if name not in self._gauges:
            from ray.util.metrics import Gauge

            self._gauges[name] = Gauge(
                "shardsage_" + re.sub(r"\W", "_", name, flags=re.ASCII), tag_keys=("workdir", "stage")
            )
        return self._gauges[name]

    @contextmanager
    def tasks(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """A progress bar. Yields what to call for each item that is done."""
        done, started = 0, time.perf_counter()

        def count_item() -> None:
            nonlocal done
            done += 1
            update(done, f"{done / (time.perf_counter() - started):,.1f} parts/s")
            self.record(label, done, {"parts_done": done, "parts": total})

        with progress.bar(label, total) as update:
            yield count_item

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
