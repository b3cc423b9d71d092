"""What a step is made of and what it costs. The batch at a step is the same for any number of trainers."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from shardsage.nn.network import Network
from shardsage.sampling.batch import Batch, Features, Sampler
from shardsage.store.reader import Reader
from shardsage.train.link_term import LinkTerm
from shardsage.train.plan import Plan
from shardsage.train.process_group import ProcessGroup
from shardsage.train.terms import Draw, LabelTerm, SmoothnessTerm, Term, Turn, WalkTerm


@dataclass(frozen=True)
class Step:
    batch: Batch
    draws: list[Draw]  # one for each term; their seeds, in order, are the batch's
    examples: int  # over all trainers


class Objective(nn.Module):
    """The network with its loss, as the one module that DDP wraps."""

    def __init__(self, plan: Plan, network: Network, features: Features) -> None:
        super().__init__()
        self.plan, self.network = plan, network
        linear, seed = plan.config.architecture.linear, plan.config.train.seed
        self.samplers = [
            Sampler(view.hops, features, linear, seed, plan.neighbor_dropout) for view in plan.training
        ]
        self.terms: list[Term] = []
        if plan.labelled and plan.config.labels:
            self.terms.append(LabelTerm(plan, plan.labelled, plan.config.labels))
        if plan.unlabelled:
            self.terms.append(SmoothnessTerm(plan, plan.unlabelled))
        if plan.connected:
            self.terms.append(WalkTerm(plan, plan.config.train.walk_weight if plan.labelled else 1))
        if plan.links:
            self.terms.append(LinkTerm(plan, plan.links))

    def prepare(self, reader: Reader, process_group: ProcessGroup, step: int) -> Step:
        epoch, index = divmod(step, self.plan.steps_per_epoch)
        size = self.plan.config.train.batch_size
        places = np.arange(index * size, min((index + 1) * size, self.plan.examples))
        turn = Turn(step, epoch, index, process_group.share(places), places)
        draws = [term.draw(reader, turn) for term in self.terms]
        seeds, sampler = (
            np.concatenate([draw.seeds for draw in draws]),
            self.samplers[index % len(self.samplers)],
        )
        batch = sampler.batch(reader, seeds, step, draws[-1].left_out)
        return Step(batch, draws, len(places))

    def forward(self, step: Step) -> Tensor:
        """The loss, summed over this trainer's examples."""
        sizes, extras = [len(draw.seeds) for draw in step.draws], [draw.extra for draw in step.draws]
        for index, draw in enumerate(step.draws):
            if draw.eval_mode:
                extras[index] = draw.extra, self.network.in_eval_mode(step.batch).split(sizes)[index]
        parts = zip(self.terms, self.network(step.batch).split(sizes), extras, strict=True)
        first, *rest = (term.loss(self.network, own, extra) for term, own, extra in parts)
        return sum(rest, first)
