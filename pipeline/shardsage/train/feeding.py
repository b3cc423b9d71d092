"""Steps that are drawn on the trainer's GPU, where the graph fits there and its hops are plain."""

from collections.abc import Generator
from itertools import chain

import numpy as np
import torch

from shardsage.nn.device.columns import Resident, fits
from shardsage.nn.device.graph import MAX_ROWS, DeviceAdjacency
from shardsage.nn.device.sampler import DeviceSampler
from shardsage.store.reader import Reader
from shardsage.train.plan import Plan
from shardsage.train.process_group import ProcessGroup
from shardsage.train.step import Objective, Step

_RUN_BYTES = 1 << 30
_MAX_RUN = 64
_BYTES_FOR_A_NODE = 24  # its key, and the start and length of its list
_BYTES_FOR_A_VALUE = 64  # of a batch's rows: all that a layer keeps for it, with gradients, an LSTM's gates too


class DeviceSteps:
    """Draws a run of steps at once, on a stream of its own, while the trainer takes the run before."""

    def __init__(
        self, objective: Objective, features: Resident, reader: Reader, group: ProcessGroup, seeds: int
    ) -> None:
        self._objective, self._reader, self._group, self._device = objective, reader, group, features.device
        self._sampler = DeviceSampler(objective.samplers[0], features, reader)
        self._run = min(_MAX_RUN, max(1, _RUN_BYTES // max(1, self._sampler.batch_bytes(seeds))))

    @staticmethod
    def find(plan: Plan, objective: Objective, reader: Reader, group: ProcessGroup) -> "DeviceSteps | None":
        (sampler, *others), architecture = objective.samplers, plan.config.architecture
        features = sampler.features
        if others or not (isinstance(features, Resident) and reader.is_local and architecture.reads_slots):
            return None
        draws, _ = objective.draws(reader, group, 0)
        if not (DeviceSampler.can_draw(sampler) and all(draw.replayable for draw in draws)):
            return None
        seeds, (nodes, width) = sum(len(draw.seeds) for draw in draws), features.table.shape
        values = DeviceSampler.rows(sampler, seeds) * max(width, architecture.dim)
        graph = DeviceAdjacency.size(sampler.hops[0].edges) + _BYTES_FOR_A_NODE * nodes
        if nodes > MAX_ROWS or not fits(graph + 2 * _RUN_BYTES + _BYTES_FOR_A_VALUE * values, features.device):
            return None
        return DeviceSteps(objective, features, reader, group, seeds)

    def __call__(self, steps: range) -> Generator[Step, None, None]:
        """Runs start at the same steps wherever training resumes, so that each step has the same shape."""
        streams = torch.get_device_module(self._device)
        training, drawing = streams.current_stream(self._device), streams.Stream(self._device)
        firsts = range(steps.start - steps.start % self._run, steps.stop, self._run)
        ahead: list[Step] = []
        try:
            for first in chain(firsts, [steps.stop]):
                training.wait_stream(drawing)
                drawing.wait_stream(training)  # which may still read memory that is free to be drawn into
                with streams.stream(drawing):
                    ready, ahead = ahead, self._drawn(range(first, min(first + self._run, steps.stop)))
                ahead = ahead[max(0, steps.start - first) :]
                yield from ready
        finally:
            training.wait_stream(drawing)

    def _drawn(self, steps: range) -> list[Step]:
        if not steps:
            return []
        drawn = [self._objective.draws(self._reader, self._group, step) for step in steps]
        batches = self._sampler.batches(
            [np.concatenate([draw.seeds for draw in draws]) for draws, _ in drawn], steps
        )
        return [Step(batch, *own) for batch, own in zip(batches, drawn, strict=True)]
