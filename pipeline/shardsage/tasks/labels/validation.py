"""The held-out labels by which epochs and models are compared."""

from typing import TYPE_CHECKING

import numpy as np

from shardsage.nn.card import ModelConfig
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.labels.terms import LabelExamples
from shardsage.tasks.roster import Roster, is_held_out
from shardsage.tasks.scoring import MIN_NODES, Coverage, Scores, Trainers

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

MAX_NODES = 50_000
MAX_LOGITS = 1 << 24


class LabelValidation:
    def __init__(
        self,
        metrics: LabelMetrics,
        examples: LabelExamples,
        split: Split,
        rosters: list[Roster],
        rng_key: np.uint64,
        reader: Reader,
    ) -> None:
        rows = examples.table.sample(min(MAX_NODES, MAX_LOGITS // metrics.labels.outputs), rng_key)
        keep = is_held_out(rosters, reader, seeds := examples.seeds(reader, rows), split)
        self._metrics, self._of, self._targets = metrics, len(examples), examples.targets(reader, rows[keep])
        self.nodes, self.fewest = seeds[0, keep], MIN_NODES
        self.selects_by = tuple(dict.fromkeys([metrics.selection, "loss", metrics.main, metrics.reported[0]]))
        # ROC AUC varies least between samples, so the gate sees the most by it.
        self.gates_by: tuple[str, ...] = (metrics.main, "roc_auc")

    def coverage(self, embedded: int) -> Coverage:
        return Coverage(embedded, self._of)

    def score(
        self, config: ModelConfig, network: "Network", embeddings: "Tensor", trainers: Trainers
    ) -> Scores:
        assert config.labels
        logits = network.logits(embeddings.to(network.device)).cpu().numpy()
        logits = self._metrics.labels.translated(config.labels, logits)
        return Scores(len(logits), Predictions(self._metrics, logits, self._targets[: len(logits)]).metric)
