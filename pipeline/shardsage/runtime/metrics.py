"""An operator's numbers, sent from the driver to Ray's metrics and to a TensorBoard file in the workdir."""

import io
import re
import socket
import time
from collections import Counter, deque
from collections.abc import Mapping
from functools import cache
from typing import Any

import ray
from ray.util.metrics import Gauge

from shardsage import meter, storage
from shardsage.storage.workdir import Workdir


@cache
def _gauge(name: str) -> Gauge:
    return Gauge(f"shardsage_{name}", tag_keys=("workdir", "stage"))


class Metrics:
    def __init__(self, workdir: Workdir) -> None:
        self.totals: Counter[str] = Counter()
        self._workdir = workdir
        self._events: deque[dict[str, Any]] = deque()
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
        for name, value in values.items() if ray.is_initialized() else ():
            _gauge(re.sub(r"\W", "_", name)).set(value, {"workdir": self._workdir.url, "stage": stage})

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
