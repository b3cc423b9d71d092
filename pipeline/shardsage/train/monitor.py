"""Show and record what the first trainer reports."""

import time
from collections import Counter
from typing import Any

from shardsage import meter, progress
from shardsage.runtime.metrics import Metrics

_SAVING_SECONDS = 60


class Monitor:
    def __init__(self, metrics: Metrics) -> None:
        self.latest: dict[str, Any] = {}  # a Throughput
        self._metrics, self._saved_at = metrics, time.monotonic()

    def show(self, update: progress.Update, now: dict[str, Any]) -> None:
        if now == self.latest:
            return
        before, self.latest = self.latest, now
        rate = now["examples"] / max(now["seconds"], 1e-9)
        values = {"examples_per_second": rate, "seconds_waiting": now["waiting"], "step": now["step"]}
        meter.merge(Counter(now["counts"]) - Counter(before.get("counts")))
        self._metrics.record("train", now["step"], values | now["scores"])
        scores = "".join(f", {name} {value:.4f}" for name, value in now["scores"].items() if name != "val_loss")
        update(now["step"], f"{rate:,.0f} examples/s{scores}")
        if time.monotonic() - self._saved_at > _SAVING_SECONDS:
            self._metrics.save()
            self._saved_at = time.monotonic()
