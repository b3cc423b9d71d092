"""Steps of one shape as a CUDA graph. A GPU finishes a step's kernels faster than Python can start them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardsage.nn.tensors import onto, to_tensor
from shardsage.store.native import Array
from shardsage.train.step import Step

Descend = Callable[[Step, Any], Tensor]  # takes a step at a learning rate, and returns its loss

_STEPS_BEFORE = 2  # of a shape, which set up the optimiser and the libraries
_MAX_GRAPHS = 8


class Replay:
    """For steps whose draws are all `replayable`."""

    def __init__(self, device: torch.device) -> None:
        self._rate = torch.zeros((), device=device)
        self._stream, self._pool = torch.cuda.Stream(device, priority=-1), torch.cuda.graph_pool_handle()
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._graphs: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, descend: Descend, step: Step, rate: float) -> Tensor:
        """What `descend` does, which is the same function each time. The loss is good until the next call."""
        self._rate.fill_(rate)
        shape, values = shape_and_values(step)
        if shape not in self._graphs:
            self._seen[shape] += 1
            if self._seen[shape] <= _STEPS_BEFORE or len(self._graphs) == _MAX_GRAPHS:
                return descend(step, self._rate)
            inputs = [onto(value, self._rate.device).clone() for value in values]
            self._graphs[shape] = self._capture(descend, with_values(step, inputs), inputs)
        graph, inputs, loss = self._graphs[shape]
        for place, value in zip(inputs, values, strict=True):
            place.copy_(value if isinstance(value, Tensor) else to_tensor(value), non_blocking=True)
        graph.replay()
        return loss

    def _capture(
        self, descend: Descend, step: Step, inputs: list[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            loss = descend(step, self._rate)
        return graph, inputs, loss


def shape_and_values(step: Step) -> tuple[tuple[Any, ...], list[Tensor | Array]]:
    """All that a recording takes for granted, and the arrays and tensors that it reads afresh."""
    shape: list[Any] = [step.examples, *(len(draw.seeds) for draw in step.draws)]
    values: list[Tensor | Array] = []

    def visit(items: Any) -> None:
        for item in items:
            if item is None or isinstance(item, int | float):
                shape.append(item)
            elif isinstance(item, Tensor | np.ndarray):
                shape.append(item.shape)
                values.append(item)
            else:
                visit(item if isinstance(item, list | tuple) else vars(item).values())

    visit([step.batch, *(draw.extra for draw in step.draws)])
    return tuple(shape), values


def with_values(step: Step, values: list[Tensor]) -> Step:
    """These take the places of those of `shape_and_values`."""
    remaining = iter(values)

    def filled(item: Any) -> Any:
        if isinstance(item, Tensor | np.ndarray):
            return next(remaining)
        if isinstance(item, list | tuple):
            return type(item)(map(filled, item))
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{name: filled(own) for name, own in vars(item).items()})
        return item

    batch = filled(step.batch)
    return replace(step, batch=batch, draws=[replace(draw, extra=filled(draw.extra)) for draw in step.draws])
