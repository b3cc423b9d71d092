"""The held-out labels by which epochs and models are compared, and on which heads are calibrated."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shardsage.features.questions import Asked, Questions
from shardsage.nn.answers import head_for
from shardsage.nn.card import ModelConfig
from shardsage.sampling.times import Times
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.calibration import platt
from shardsage.tasks.labels.examples import LabelExamples
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.roster import Roster, is_held_out
from shardsage.tasks.scoring import MIN_NODES, Coverage, Scores, Trainers

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

MAX_NODES = 50_000
MAX_LOGITS = 1 << 24
_COMMON_PER_RARE = 3


@dataclass(frozen=True)
class HeldOut:
    """One set of questions' examples in a split."""

    questions: Questions
    metrics: LabelMetrics
    strata: tuple[LabelExamples, ...]  # as in Subtask
    limit: int


class _Rows:
    """A sample of them, in a random order. Rare ones come early, and weights make up for that."""

    def __init__(
        self, held_out: HeldOut, split: Split, rosters: list[Roster], rng_key: np.uint64, reader: Reader
    ) -> None:
        self.questions, self.metrics, labels = held_out.questions, held_out.metrics, held_out.metrics.labels
        limit = min(held_out.limit, MAX_LOGITS // (labels.outputs + labels.width))
        turns = [np.arange(min(limit, len(own))) for own in held_out.strata]
        strata = np.repeat(np.arange(len(turns)), list(map(len, turns)))
        order = np.argsort(np.concatenate(turns) * np.where(strata, _COMMON_PER_RARE, 1), kind="stable")[:limit]
        pieces, sizes = [], []
        for index, examples in enumerate(held_out.strata):
            places = np.flatnonzero(strata[order] == index)
            rows = examples.table.sample(len(places), rng_key)
            keep = is_held_out(
                rosters, reader, examples.seeds(reader, rows), split, examples.tags(reader, rows)
            )
            pieces.append(
                (places[keep], examples.asked(reader, rows[keep]), examples.targets(reader, rows[keep]))
            )
            sizes.append(len(examples) * keep.sum() / max(1, len(keep)))
        places, asked, targets = zip(*pieces, strict=True)
        back = np.argsort(kept := np.concatenate(places))
        self.asked, self._targets = Asked.joined(asked)[back], np.concatenate(targets)[back]
        self._strata, self._sizes = strata[order[kept[back]]], np.array(sizes)
        self.of = sum(map(len, held_out.strata))

    def predictions(self, config: ModelConfig, network: "Network", embeddings: "Tensor") -> Predictions:
        """Of the first rows. A network that is in training is calibrated on them first."""
        index, asked = head_for(config, self.questions), self.asked[: len(embeddings) // len(self.asked.ends)]
        assert index is not None
        head, targets, strata = network.heads[index], self._targets[: len(asked)], self._strata[: len(asked)]
        weights = self._sizes[strata] / np.bincount(strata)[strata]
        if network.training and head.calibration is not None:
            odds = head(embeddings.to(network.device), asked.inputs).diff().cpu().numpy()[:, 0]
            usual = prior[1] - prior[0] if (prior := config.labels[index].prior) else None
            line = platt(odds, targets == 1, weights / weights.min(initial=np.inf), usual)
            head.calibration.copy_(head.calibration.new_tensor(line))
        logits = head.answer(embeddings, asked.inputs).cpu().numpy()
        logits = self.metrics.labels.translated(config.labels[index], logits)
        return Predictions(self.metrics, logits, targets, weights if len(self._sizes) > 1 else None)


class LabelValidation:
    """With several sets of questions, a metric is `<name>/<metric>`, and `loss` their geometric mean."""

    def __init__(
        self, reader: Reader, *, sets: list[HeldOut], split: Split, rosters: list[Roster], rng_key: np.uint64
    ) -> None:
        drawn = [_Rows(own, split, rosters, rng_key, reader) for own in sets]
        self._sets = drawn = [own for own in drawn if len(own.asked)] or drawn[:1]
        seeds = [own.asked.seeds for own in drawn]
        # The sets take turns, so that the first few nodes are a sample of each.
        order = np.argsort(np.concatenate([np.arange(len(own)) / len(own) for own in seeds]), kind="stable")
        self._owners = np.repeat(np.arange(len(drawn)), list(map(len, seeds)))[order]
        self.nodes, self.fewest = np.concatenate(seeds)[order], MIN_NODES
        times = Times.joined([own.asked.seed_times for own in drawn], list(map(len, seeds)))
        self.times = times and times[order]
        metrics, names = drawn[0].metrics, [f"{own.questions.name}/" * (len(sets) > 1) for own in drawn]
        mains = [name + own.metrics.main for name, own in zip(names, drawn, strict=True)]
        selects_by = (
            ["loss", *mains] if len(sets) > 1 else [metrics.selection, "loss", *mains, metrics.reported[0]]
        )
        self.selects_by = tuple(dict.fromkeys(selects_by))
        # ROC AUC varies least between samples, so the gate sees the most by it.
        self.gates_by = (*mains, *(f"{name}roc_auc" for name in names))

    def coverage(self, embedded: int) -> Coverage:
        sets, counts = self._sets, np.bincount(self._owners[:embedded], minlength=len(self._sets))
        rows = sum(count // len(own.asked.ends) for count, own in zip(counts.tolist(), sets, strict=True))
        alike = len({own.metrics.labels.in_batches for own in sets}) == 1
        return Coverage(rows, sum(own.of for own in sets), alike)

    def score(
        self, config: ModelConfig, network: "Network", embeddings: "Tensor", trainers: Trainers
    ) -> Scores:
        owners = self._owners[: len(embeddings)]
        found = {
            own.questions.name: own.predictions(config, network, embeddings[np.flatnonzero(owners == index)])
            for index, own in enumerate(self._sets)
        }
        starts = dict(zip(found, np.cumsum([0, *map(len, found.values())]), strict=False))

        def of_set(name: str, metric: str, rows: Array) -> float:
            own = rows[(rows >= starts[name]) & (rows < starts[name] + len(found[name]))] - starts[name]
            return found[name].metric(metric, own if len(own) else np.arange(len(found[name])))

        def metric(wanted: str, rows: Array) -> float:
            name, _, metric = wanted.rpartition("/")
            each = [of_set(own, metric, rows) for own in ([name] if name else found)]
            return float(np.prod(each) ** (1 / len(each)))

        return Scores(sum(map(len, found.values())), metric)
