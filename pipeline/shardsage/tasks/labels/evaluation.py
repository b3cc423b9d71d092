"""How well the published rows predict the labels, beside a linear model on the features alone."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsage.features.questions import Asked
from shardsage.features.transforms import model_inputs
from shardsage.nn.answers import Answering, head_for
from shardsage.nn.card import Model
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.labels.subtask import Subtask
from shardsage.tasks.roster import is_held_out
from shardsage.tasks.scoring import Published, cut_short, shortfall

if TYPE_CHECKING:
    from shardsage.tasks.labels.task import LabelTask

MAX_ROWS = {Split.TRAIN: 20_000, Split.VAL: 100_000, Split.TEST: 100_000}
_MAX_VALUES = 1 << 25  # of one split's features, embeddings and logits
_TASK_ROWS = 4096  # questions that one task answers from batches
_NEAR_CHANCE = 0.55  # as ROC AUC


@dataclass(frozen=True)
class Sample:
    """Labelled questions of one split."""

    asked: Asked
    targets: Array
    of: int


@dataclass(frozen=True)
class _Outcome:
    scores: dict[str, dict[str, Any]]  # by split
    roc_auc: float = 0.5  # on the last of them
    exceptions: int | None = None  # see Predictions.exceptions


def evaluate(task: "LabelTask", published: Published) -> dict[str, Any]:
    """The first set's scores. Unless a node type's label is all, those of every set stand under `labels`."""
    each = {own.name: _evaluate(task, own, published) for own in task.subtasks}
    first = next(iter(each.values()))
    if not task.job.labels and len(each) == 1:
        return first
    notes = [f"{name}: {note}" for name, own in each.items() for note in own.get("notes", ())]
    return first | {"labels": each} | ({"notes": notes} if notes else {})


def _evaluate(task: "LabelTask", subtask: Subtask, published: Published) -> dict[str, Any]:
    """A model with a head for these labels is scored through it. Any other gets a probe."""
    assert task.model
    store, card, reader = task.store, task.model.card, task.store.reader()
    head, samples = head_for(card, subtask.questions), _samples(task, subtask)
    inputs = model_inputs(store, card.transforms, task.view(Split.TEST).neighbors(store))
    features = {split: reader.gather(inputs, own.asked.seeds, np.float32) for split, own in samples.items()}
    work = [partial(_by_probe, subtask.metrics, samples, features)]
    if head is None:
        work.append(partial(_by_probe, subtask.metrics, samples, _embeddings(task, published, samples)))
    else:
        held_out = {split: own for split, own in samples.items() if split != Split.TRAIN}
        answered = _answers(task, head, held_out) if subtask.labels.in_batches else None
        work.append(
            partial(_outcome, subtask.metrics, held_out, answered)
            if answered
            else partial(
                _by_head, subtask.metrics, held_out, _embeddings(task, published, held_out), task.model, head
            )
        )
    baseline, own = store.executor.map("scoring", operator.call, work)
    scores: dict[str, Any] = {"task": subtask.labels.task, "method": "probe" if head is None else "head"}
    scores |= {**own.scores, "features_only": baseline.scores}
    notes = list(_notes(task, subtask, scores, own, baseline)) if own.scores else []
    return scores | ({"notes": notes} if notes else {})


def _samples(task: "LabelTask", subtask: Subtask) -> dict[Split, Sample]:
    assert task.model
    card, labels, reader, samples = task.model.card, subtask.labels, task.store.reader(), {}
    width = len(labels.types) * (card.transforms.width + card.architecture.dim) + labels.width + labels.outputs
    rosters = [] if head_for(card, subtask.questions) is None else task.rosters
    for split, most in MAX_ROWS.items():
        examples = subtask.examples(split)
        rows = examples.table.sample(min(_MAX_VALUES // width, most), salt(task.job.seed, "evaluate"))
        rows = rows[
            is_held_out(rosters, reader, examples.seeds(reader, rows), split, examples.tags(reader, rows))
        ]
        samples[split] = Sample(examples.asked(reader, rows), examples.targets(reader, rows), len(examples))
    return samples


def _embeddings(task: "LabelTask", published: Published, samples: dict[Split, Sample]) -> dict[Split, Array]:
    """The published ones of each sample's seeds."""
    seeds = [own.asked.seeds for own in samples.values()]
    found = published.embeddings.of_nodes(task.store, np.concatenate(seeds))
    return dict(zip(samples, np.split(found, np.cumsum(list(map(len, seeds)))[:-1]), strict=True))


def _answers(task: "LabelTask", head: int, samples: dict[Split, Sample]) -> dict[Split, Array]:
    """The logits behind the published predictions."""
    assert task.model
    store, outputs = task.store, task.model.card.labels[head].outputs
    answer = partial(_answer, Answering.published(store, task.model.card), task.model, head, store.reader())
    found = {}
    for split, sample in samples.items():
        runs = [sample.asked[start : start + _TASK_ROWS] for start in range(0, len(sample.asked), _TASK_ROWS)]
        found[split] = np.concatenate(
            [np.empty((0, outputs), np.float32), *store.executor.map("answering", answer, runs)]
        )
    return found


def _answer(answering: Answering, model: Model, head: int, reader: Reader, asked: Asked) -> Array:
    from shardsage.nn.files import load_network

    return np.concatenate(list(answering.logits(load_network(model.folder, model.card), head, reader, asked)))


def _by_head(
    metrics: LabelMetrics,
    samples: dict[Split, Sample],
    embeddings: dict[Split, Array],
    model: Model,
    index: int,
) -> _Outcome:
    from shardsage.nn.files import load_network
    from shardsage.nn.tensors import to_tensor

    head = load_network(model.folder, model.card).heads[index]
    logits = {s: head.answer(to_tensor(embeddings[s]), own.asked.inputs).numpy() for s, own in samples.items()}
    return _outcome(metrics, samples, logits)


def _by_probe(metrics: LabelMetrics, samples: dict[Split, Sample], of_seeds: dict[Split, Array]) -> _Outcome:
    """A linear model on the vectors of a question's ends and on its own features."""
    from shardsage.tasks.labels.probe import fit_probe

    if not len(samples[Split.TRAIN].targets) or not any(
        len(samples[s].targets) for s in (Split.VAL, Split.TEST)
    ):
        return _Outcome({})
    vectors = {}
    for split, sample in samples.items():
        asked, ends = sample.asked, of_seeds[split]
        ends = ends.reshape(len(asked), len(asked.ends) * ends.shape[1])
        vectors[split] = ends if asked.inputs is None else np.hstack([ends, asked.inputs])
    probe = fit_probe(metrics, *((vectors[s], samples[s].targets) for s in (Split.TRAIN, Split.VAL)))
    return _outcome(metrics, samples, {split: probe(vectors[split]) for split in (Split.VAL, Split.TEST)})


def _outcome(metrics: LabelMetrics, samples: dict[Split, Sample], logits: dict[Split, Array]) -> _Outcome:
    scores, last = {}, None
    for split in (split for split in logits if len(logits[split])):
        last = Predictions(metrics, logits[split], samples[split].targets)
        scores[split.name.lower()] = last.report() | {"nodes": len(last), "of": samples[split].of}
    return (
        _Outcome(scores, last.metric("roc_auc", np.arange(len(last))), last.exceptions())
        if last
        else _Outcome({})
    )


def _notes(
    task: "LabelTask", subtask: Subtask, scores: dict[str, Any], own: _Outcome, baseline: _Outcome
) -> Iterator[str]:
    """What a reader of the table might miss, each with its likeliest cause."""
    assert task.model
    split, main, labels = list(own.scores)[-1], subtask.metrics.main, subtask.labels
    if subtask.questions.is_dated and not (scores["method"] == "head" and labels.dated):
        yield "The scores may be too high: these embeddings have seen what came after each question's time."
    lost = shortfall(scores, split, main) if main in scores[split] else None
    if not lost and own.exceptions is None:
        return
    if max(own.roc_auc, baseline.roc_auc) < _NEAR_CHANCE:
        cause = "neither the features nor the graph tell much about the label: both rank it near chance"
    elif scores["method"] == "probe":
        cause = "the model was trained without these labels; train.objective: supervised uses them"
    else:
        cause = cut_short(task.model.card, task.count) or _graph_cause(subtask)
    if own.exceptions is not None:
        but = f" but {own.exceptions:,}" if own.exceptions else ""
        why = (own.roc_auc >= _NEAR_CHANCE and _imbalance(subtask, own.roc_auc)) or cause
        noun = subtask.questions.noun
        yield f"Every {split} {noun}{but} gets the same prediction, most likely because {why}."
    if lost:
        yield f"{lost[1]}, most likely because {cause}."


def _imbalance(subtask: Subtask, roc_auc: float) -> str | None:
    """Why a model that ranks well may still give one answer, if the training labels show it."""
    labels, top = subtask.labels, float(subtask.shares.max(initial=0))
    if labels.task == "multilabel":
        return f"the commonest label is on {top:.1%} of the training {subtask.questions.noun}s" if top else None
    if top <= 0.5:
        return None
    advice = f"; rank by `probability`, whose ROC AUC is {roc_auc:.2f}" if labels.is_binary else ""
    return f"{top:.1%} of the training labels are {labels.values[int(subtask.shares.argmax())]!r}{advice}"


def _graph_cause(subtask: Subtask) -> str:
    labels, count = subtask.labels, len(subtask.examples(Split.TRAIN))
    if not count:
        return "these tables have no training labels, and the model learned from others"
    is_plain = (
        labels.task == "classes" and labels.reads_embedding_alone and len(subtask.store.layout.types) == 1
    )
    if is_plain and not subtask.is_homophilous():
        return "neighbours share their class little more often than random nodes do, so the edges add noise"
    return f"{count:,} training labels are too few to learn more from the graph than the features tell"
