"""What a step is made of and what it costs. The batch at a step is the same for any number of trainers."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from shardsage.nn.card import ModelConfig
from shardsage.nn.network import Network
from shardsage.sampling.batch import Batch, Features, Sampler
from shardsage.sampling.times import Times
from shardsage.store.reader import Reader
from shardsage.tasks.examples import Draw, StepIndex
from shardsage.train.plan import TrainingPlan
from shardsage.train.process_group import ProcessGroup


@dataclass(frozen=True)
class Step:
    batch: Batch
    draws: list[Draw]  # one for each term; their seeds, in order, are the batch's
    examples: int  # over all trainers


class Objective(nn.Module):
    """The network with its task's loss, as the one module that DDP wraps."""

    def __init__(self, config: ModelConfig, plan: TrainingPlan, network: Network, features: Features) -> None:
        super().__init__()
        self.network, self._plan, self._batch_size = network, plan, config.train.batch_size
        self._steps_per_epoch = -(-plan.examples // self._batch_size)
        linear, seed = config.architecture.linear, config.train.seed
        self.samplers = [Sampler(hops, features, linear, seed, plan.neighbor_dropout) for hops in plan.hops]

    def draws(self, reader: Reader, process_group: ProcessGroup, step: int) -> tuple[list[Draw], int]:
        """As in Step, with its `examples`."""
        size, examples = self._batch_size, self._plan.examples
        epoch, index = divmod(step, self._steps_per_epoch)
        positions = np.arange(index * size, min((index + 1) * size, examples))
        at = StepIndex(step, epoch, index, process_group.share(positions), positions)
        return [term.draw(reader, at) for term in self._plan.terms], len(positions)

    def prepare(self, reader: Reader, process_group: ProcessGroup, step: int) -> Step:
        draws, examples = self.draws(reader, process_group, step)
        seeds = np.concatenate([draw.seeds for draw in draws])
        left_out = next((draw.left_out for draw in draws if draw.left_out), None)
        sampler = self.samplers[step % self._steps_per_epoch % len(self.samplers)]
        first = min(draws, key=lambda draw: draw.limit)
        sampler = sampler.before(first.limit, first.id_vectors)
        times = Times.joined([draw.times for draw in draws], [len(draw.seeds) for draw in draws])
        return Step(sampler.batch(reader, seeds, step, left_out, times), draws, examples)

    def forward(self, step: Step) -> Tensor:
        """The loss, summed over this trainer's examples."""
        sizes, extras = [len(draw.seeds) for draw in step.draws], [draw.extra for draw in step.draws]
        for index, draw in enumerate(step.draws):
            if draw.eval_mode:
                extras[index] = draw.extra, self.network.in_eval_mode(step.batch).split(sizes)[index]
        parts = zip(self._plan.terms, self.network(step.batch).split(sizes), extras, strict=True)
        first, *rest = (term.loss(self.network, own, extra) for term, own, extra in parts)
        return sum(rest, first)
