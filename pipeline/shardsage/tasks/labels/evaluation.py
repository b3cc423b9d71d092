"""How well the published rows predict the labels, beside a linear model on the features alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsage.features.transforms import model_inputs
from shardsage.nn.card import Model
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.roster import is_held_out
from shardsage.tasks.scoring import Published, cut_short, shortfall

if TYPE_CHECKING:
    from shardsage.tasks.labels.task import LabelTask

MAX_ROWS = {Split.TRAIN: 20_000, Split.VAL: 100_000, Split.TEST: 100_000}
_MAX_VALUES = 1 << 25  # of one split's features, embeddings and logits
_NEAR_CHANCE = 0.55  # as ROC AUC


@dataclass(frozen=True)
class _Sample:
    vectors: Array
    targets: Array
    of: int


@dataclass(frozen=True)
class _Outcome:
    scores: dict[str, dict[str, Any]]  # by split
    roc_auc: float = 0.5  # on the last of them
    exceptions: int | None = None  # see Predictions.exceptions


def evaluate(task: "LabelTask", published: Published) -> dict[str, Any]:
    """A model with a head for these labels is scored through it. Any other gets a probe."""
    assert task.model
    store, card, reader = task.store, task.model.card, task.store.reader()
    has_head = task.head_of(card) is not None
    limit = _MAX_VALUES // (card.transforms.width + card.architecture.dim + task.labels.outputs)
    nodes, targets, sizes = {}, {}, {}
    for split, most in MAX_ROWS.items():
        examples = task.examples(split)
        rows = examples.table.sample(min(limit, most), salt(task.job.seed, "evaluate"))
        seeds = examples.seeds(reader, rows)
        keep = is_held_out(task.rosters if has_head else [], reader, seeds, split)
        nodes[split], targets[split], sizes[split] = (
            seeds[0, keep],
            examples.targets(reader, rows[keep]),
            len(examples),
        )

    def samples(vectors: list[Array]) -> dict[Split, _Sample]:
        return {s: _Sample(own, targets[s], sizes[s]) for s, own in zip(nodes, vectors, strict=True)}

    inputs = model_inputs(store, card.transforms, task.view(Split.TEST).neighbors(store))
    features = [reader.gather(inputs, own, np.float32) for own in nodes.values()]
    embedded = [own[:0] if has_head and split == Split.TRAIN else own for split, own in nodes.items()]
    embeddings = np.split(
        published.embeddings.of_nodes(store, np.concatenate(embedded)), np.cumsum(list(map(len, embedded)))[:-1]
    )
    work = [(samples(features), None), (samples(embeddings), task.model if has_head else None)]
    baseline, own = store.executor.map("scoring", partial(_score, task.metrics), work)
    scores: dict[str, Any] = {"task": task.labels.task, "method": "head" if has_head else "probe"}
    scores |= {**own.scores, "features_only": baseline.scores}
    notes = _notes(task, scores, own, baseline) if own.scores else []
    return scores | ({"notes": notes} if notes else {})


def _score(metrics: LabelMetrics, work: tuple[dict[Split, _Sample], Model | None]) -> _Outcome:
    from shardsage.tasks.labels.probe import fit_probe

    samples, model = work
    train, val = samples[Split.TRAIN], samples[Split.VAL]
    held_out = [split for split in (Split.VAL, Split.TEST) if len(samples[split].targets)]
    if not held_out or not (model or len(train.targets)):
        return _Outcome({})
    predict: Callable[[Array], Array] = (
        partial(_by_head, model)
        if model
        else fit_probe(metrics, (train.vectors, train.targets), (val.vectors, val.targets))
    )
    scores = {}
    for split in held_out:
        sample = samples[split]
        predictions = Predictions(metrics, predict(sample.vectors), sample.targets)
        scores[split.name.lower()] = predictions.report() | {"nodes": len(sample.targets), "of": sample.of}
    return _Outcome(
        scores, predictions.metric("roc_auc", np.arange(len(sample.targets))), predictions.exceptions()
    )


def _by_head(model: Model, embeddings: Array) -> Array:
    from shardsage.nn.files import load_network
    from shardsage.nn.tensors import to_tensor

    return load_network(model.folder, model.card).logits(to_tensor(embeddings)).numpy()


def _notes(task: "LabelTask", scores: dict[str, Any], own: _Outcome, baseline: _Outcome) -> list[str]:
    """What a reader of the table might miss, each with its likeliest cause."""
    assert task.model
    split, main, notes = list(own.scores)[-1], task.metrics.main, []
    lost = shortfall(scores, split, main) if main in scores[split] else None
    if not lost and own.exceptions is None:
        return []
    if max(own.roc_auc, baseline.roc_auc) < _NEAR_CHANCE:
        cause = "neither the features nor the graph tell much about the label: both rank it near chance"
    elif scores["method"] == "probe":
        cause = "the model was trained without these labels; train.objective: supervised uses them"
    else:
        cause = cut_short(task.model.card, task.count) or _graph_cause(task)
    if own.exceptions is not None:
        but = f" but {own.exceptions:,}" if own.exceptions else ""
        why = (own.roc_auc >= _NEAR_CHANCE and _imbalance(task, own.roc_auc)) or cause
        notes.append(f"Every {split} node{but} gets the same prediction, most likely because {why}.")
    if lost:
        notes.append(f"{lost[1]}, most likely because {cause}.")
    return notes


def _imbalance(task: "LabelTask", roc_auc: float) -> str | None:
    """Why a model that ranks well may still give one answer, if the training labels show it."""
    labels, top = task.labels, float(task.shares.max(initial=0))
    if labels.task == "multilabel":
        return f"the commonest label is on {top:.1%} of the training nodes" if top else None
    if top <= 0.5:
        return None
    advice = f"; rank by `probability`, whose ROC AUC is {roc_auc:.2f}" if labels.outputs == 2 else ""
    return f"{top:.1%} of the training labels are {labels.values[int(task.shares.argmax())]!r}{advice}"


def _graph_cause(task: "LabelTask") -> str:
    if not task.count:
        return "these tables have no training labels, and the model learned from others"
    if task.labels.task == "classes" and len(task.store.layout.types) == 1 and not task.is_homophilous():
        return "neighbours share their class little more often than random nodes do, so the edges add noise"
    return f"{task.count:,} training labels are too few to learn more from the graph than the features tell"
