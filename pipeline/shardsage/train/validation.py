"""The score of the held-out nodes, computed as inference would compute their rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardsage.cluster.reader import Reader
from shardsage.graph.hashing import salt
from shardsage.graph.native import Array
from shardsage.model import losses
from shardsage.model.metrics import MAIN_METRIC, main_score
from shardsage.model.network import Network
from shardsage.model.ops import to_tensor
from shardsage.sampling.batch import Sampler
from shardsage.train.plan import Plan
from shardsage.train.team import Team

MAX_NODES = 50_000
MIN_NODES = 1_000
_MAX_LOGITS = 1 << 24
_BATCH_BYTES = 768 << 20
_MAX_EDGES = 60_000_000


class FixedBatch:
    """A batch that is drawn once and embedded after every epoch.

    On a large graph a few nodes' full neighbourhoods reach most of it. The nodes are then halved until the
    batch fits its budget, and if even MIN_NODES do not fit, they get one fixed draw of the training fanouts.
    """

    def __init__(self, plan: Plan, training: Sampler, reader: Reader, team: Team, nodes: Array) -> None:
        assert plan.validation
        sampler = replace(training, hops=plan.validation.hops, inputs=plan.validation.inputs)
        architecture, width = plan.design.architecture, plan.design.transforms.width
        max_rows = _BATCH_BYTES // (4 * (2 * width + architecture.dim * len(architecture.fanouts)))
        # An LSTM keeps six vectors for each edge.
        max_edges = max_rows if architecture.aggregator == "lstm" else _MAX_EDGES
        while not (fits := sampler.fits(reader, nodes, max_rows, max_edges)) and len(nodes) > MIN_NODES:
            nodes = nodes[: max(MIN_NODES, len(nodes) // 2)]
        if not fits:
            sampler = replace(
                sampler, hops=tuple(replace(hop, edges=plan.validation.edges) for hop in training.hops)
            )
        self.count, self.exact = len(nodes), fits
        self._batch, self._team = sampler.batch(reader, team.share(nodes), -1), team

    @torch.no_grad()
    def embed(self, network: Network) -> torch.Tensor:
        network.eval()
        mine = network(self._batch)
        network.train()
        return torch.cat(self._team.gather(mine))


class LabelValidation:
    def __init__(self, plan: Plan, sampler: Sampler, reader: Reader, team: Team) -> None:
        table, labels = plan.held_out, plan.design.labels
        assert table and labels
        rows = table.sample(min(MAX_NODES, _MAX_LOGITS // labels.outputs), salt(plan.design.recipe.seed, "val"))
        self._batch = FixedBatch(plan, sampler, reader, team, reader.gather(table.column("node"), rows))
        self._targets = np.array(reader.gather(table.column("target"), rows[: self._batch.count]))
        self._labels = labels
        self.metric = MAIN_METRIC[labels.task]
        self.facts: dict[str, Any] = {
            "nodes": self._batch.count,
            "of": len(table),
            "exact": self._batch.exact,
        }

    @torch.no_grad()
    def scores(self, network: Network) -> dict[str, float]:
        logits = network.logits(self._batch.embed(network))
        loss = losses.label_loss(self._labels.task, logits, to_tensor(self._targets)) / len(logits)
        return {self.metric: main_score(self._labels, logits.numpy(), self._targets), "loss": loss.item()}
