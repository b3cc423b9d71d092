"""Fused AdamW through torch's function. Its class would load torch's compiler, which takes two seconds."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw

Moments = dict[int, dict[str, Tensor]]  # by the parameter's place, as in the state of torch's class


class AdamW:
    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self._parameters, self._weight_decay = list(parameters), weight_decay
        self.moments: Moments = {}

    def load(self, moments: Moments) -> None:
        self.moments = {
            index: {name: value.to(self._parameters[index].device) for name, value in own.items()}
            for index, own in moments.items()
        }

    @torch.no_grad()
    def step(self, rate: float | Tensor) -> None:
        """A parameter without a gradient stays as it is."""
        reached = {index: own for index, own in enumerate(self._parameters) if own.grad is not None}
        for index in reached.keys() - self.moments.keys():
            zeros = torch.zeros_like(reached[index])
            self.moments[index] = {"step": zeros.new_zeros(()), "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
        means, squares, steps = (
            [self.moments[index][name] for index in reached] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            list(reached.values()),
            [own.grad for own in self._parameters if own.grad is not None],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
