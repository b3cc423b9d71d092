"""Embedding a task's held-out nodes as inference would: after each epoch, and to compare two models."""

from dataclasses import asdict, replace

import numpy as np
import torch

from shardsage.nn.answers import Answering
from shardsage.nn.card import Model, ModelConfig
from shardsage.nn.files import load_network
from shardsage.nn.network import Network
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.store.reader import Reader
from shardsage.tasks.scoring import Scores, Validation
from shardsage.train.plan import TrainingPlan, ValidationPlan
from shardsage.train.process_group import ProcessGroup
from shardsage.train.step import Objective

_UNSEEN_EPOCH, _LOSS_STEPS = 1 << 30, 20


class Validator:
    """One batch that is drawn once and embedded many times.

    On a large graph a few nodes' full neighbourhoods reach most of it. The nodes are then halved until the
    batch fits its budget, and if even the `fewest` do not fit, they get one fixed draw of the training fanouts.

    Questions that see less than the whole graph share few rows, so their batches are drawn again each time.
    """

    def __init__(
        self,
        config: ModelConfig,
        plan: ValidationPlan,
        validation: Validation,
        dtype: type,
        reader: Reader,
        process_group: ProcessGroup,
    ) -> None:
        self._config, self._validation, self._process_group = config, validation, process_group
        self._reader, nodes, fewest = reader, validation.nodes, validation.fewest
        features = StoredFeatures(plan.inputs, dtype)
        if validation.times:
            self._answering = Answering.over(config, plan.sampled_hops, features)
            self.coverage = asdict(validation.coverage(len(nodes)))
            return
        sampler = Sampler(plan.hops, features, config.architecture.linear, config.train.seed)
        while (
            not (fits := sampler.cost(reader, nodes, config.batch_limits) is not None) and len(nodes) > fewest
        ):
            nodes = nodes[: max(fewest, len(nodes) // 2)]
        if not fits:
            sampler = replace(sampler, hops=plan.sampled_hops)
        self._batch, coverage = (
            sampler.batch(reader, process_group.share(nodes), -1),
            validation.coverage(len(nodes)),
        )
        self.coverage = asdict(replace(coverage, exact=coverage.exact and fits))

    def embed(self, network: Network) -> torch.Tensor:
        group, nodes, times = self._process_group, self._validation.nodes, self._validation.times
        if not times:
            return torch.cat(group.gather(network.in_eval_mode(self._batch).cpu()))
        size = self._answering.size * group.size
        shares = map(group.share, np.split(np.arange(len(nodes)), range(size, len(nodes), size)))
        mine = [self._answering.embed(network, self._reader, nodes[rows], times[rows]).cpu() for rows in shares]
        return torch.cat([share for run in zip(*group.gather(mine), strict=True) for share in run])

    @torch.no_grad()
    def scores(self, network: Network) -> dict[str, float]:
        """The metrics that choose the epoch."""
        scores = self._validation.score(self._config, network, self.embed(network), self._process_group)
        return {name: scores.metric(name, np.arange(scores.rows)) for name in self._validation.selects_by}


@torch.no_grad()
def held_out_scores(
    validations: list[Validation], models: list[tuple[Model, ValidationPlan]], reader: Reader
) -> list[Scores]:
    """Of several models on the same rows: those that fit the batch of each."""
    alone, networks = ProcessGroup(), [load_network(model.folder, model.card) for model, _ in models]
    embeddings = [
        Validator(model.card, plan, validation, np.float32, reader, alone).embed(network)
        for (model, plan), validation, network in zip(models, validations, networks, strict=True)
    ]
    count = min(map(len, embeddings))
    return [
        validation.score(model.card, network, own[:count], alone)
        for (model, _), validation, network, own in zip(models, validations, networks, embeddings, strict=True)
    ]


@torch.no_grad()
def fresh_losses(model: Model, config: ModelConfig, plan: TrainingPlan, reader: Reader) -> Scores:
    """The loss of each of some batches that no training has drawn."""
    network, features = load_network(model.folder, model.card), StoredFeatures(plan.inputs, np.float32)
    objective = Objective(config, plan, network, features)
    steps_per_epoch = -(-plan.examples // config.train.batch_size)
    steps = (
        objective.prepare(reader, ProcessGroup(), (_UNSEEN_EPOCH + i) * steps_per_epoch)
        for i in range(_LOSS_STEPS)
    )
    losses = np.array([objective(step).item() / step.examples for step in steps])
    return Scores(_LOSS_STEPS, lambda _, rows: float(losses[rows].mean()))
