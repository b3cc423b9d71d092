"""How well the published rows predict the labels, beside what a user would do without them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsage.features.questions import Asked
from shardsage.nn.answers import Answering, head_for
from shardsage.nn.card import Model
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.labels.contributions import Answer, Contributions
from shardsage.tasks.labels.metrics import LabelMetrics
from shardsage.tasks.labels.notes import notes_on
from shardsage.tasks.labels.outcome import RECALLS, Outcome
from shardsage.tasks.labels.samples import Sample, Samples
from shardsage.tasks.labels.subtask import Subtask
from shardsage.tasks.scoring import Published

if TYPE_CHECKING:
    from shardsage.nn.network import Network
    from shardsage.tasks.labels.task import LabelTask

_TASK_ROWS = 4096  # questions that one task answers from batches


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
    head, samples = head_for(task.model.card, subtask.questions), Samples.draw(task, subtask)
    scores: dict[str, Any] = {"task": subtask.labels.task, "method": "probe" if head is None else "head"}
    if not samples.scored or (head is None and not len(samples.fitted)):
        return scores | {"features_only": {}}
    scoring = _Scoring(task.model, head, subtask.metrics, samples, Contributions.of(task, subtask))
    if head is not None and subtask.labels.in_batches:
        own_work = partial(scoring.of_logits, _answers(task, head, samples.scored))
    else:
        fitted = [samples.fitted, samples.tried] * (head is None)
        own_work = partial(
            scoring.of_embeddings, _embeddings(task, published, [*samples.scored.values(), *fitted])
        )
    work: list[Callable[[], Any]] = [
        *_baselines(task, subtask, samples),
        partial(own_work, task.store.reader()),
    ]
    *others, (own, contributions) = task.store.executor.map("scoring", operator.call, work)
    baselines = dict(sorted(pair for found in others for pair in found.items()))
    scores |= own.scores | {"features_only": {}}
    scores |= {
        name: b.scores | ({"settings": b.settings} if b.settings else {}) for name, b in baselines.items()
    }
    if own.precisions:
        precisions = {name: found.precisions for name, found in ({"embeddings": own} | baselines).items()}
        scores["precision_recall"] = {"recall": RECALLS.tolist(), "precision": precisions}
    notes = list(notes_on(task, subtask, scores, own, baselines))
    return (
        scores
        | ({"contributions": contributions} if contributions else {})
        | ({"notes": notes} if notes else {})
    )


def _baselines(task: "LabelTask", subtask: Subtask, samples: Samples) -> list[Callable[[], Any]]:
    from shardsage.tasks.labels.aggregates import Aggregates, reading_relations  # these load SciPy
    from shardsage.tasks.labels.baselines import compare

    if not len(samples.fitted):
        return []
    store, config = task.store, reading_relations(task, dated=subtask.questions.is_dated)
    tables = [
        Aggregates.of(store, config, task.view(s), subtask.labels.types) for s in (Split.TRAIN, Split.TEST)
    ]
    work = partial(compare, subtask.metrics, samples)
    return [
        partial(work, ("features_only", "trees"), *(own.own_columns for own in tables), store.reader()),
        partial(work, ("neighbor_means", "trees_with_neighbors"), *tables, store.reader()),
    ]


def _embeddings(task: "LabelTask", published: Published, samples: list[Sample]) -> list[Array]:
    """The published ones of each sample's seeds."""
    seeds = [own.asked.seeds for own in samples]
    found = published.embeddings.of_nodes(task.store, np.concatenate(seeds))
    return np.split(found, np.cumsum(list(map(len, seeds)))[:-1])


def _answers(task: "LabelTask", head: int, samples: dict[Split, Sample]) -> dict[Split, Array]:
    """The logits behind the published predictions."""
    assert task.model
    store = task.store
    answer = partial(_answer, Answering.published(store, task.model.card), task.model, head, store.reader())
    found = {}
    for split, sample in samples.items():
        runs = [sample.asked[start : start + _TASK_ROWS] for start in range(0, len(sample), _TASK_ROWS)]
        found[split] = np.concatenate(store.executor.map("answering", answer, runs))
    return found


def _answer(answering: Answering, model: Model, head: int, reader: Reader, asked: Asked) -> Array:
    from shardsage.nn.files import load_network

    return np.concatenate(list(answering.logits(load_network(model.folder, model.card), head, reader, asked)))


@dataclass(frozen=True)
class _Scoring:
    """The model's own outcome, with what its inputs contribute."""

    model: Model
    head: int | None
    metrics: LabelMetrics
    samples: Samples
    contributions: Contributions

    @cached_property
    def _network(self) -> "Network":
        from shardsage.nn.files import load_network

        return load_network(self.model.folder, self.model.card)

    def _by_head(self, embeddings: Array, asked: Asked) -> Array:
        from shardsage.nn.tensors import to_tensor

        assert self.head is not None
        return self._network.heads[self.head].answer(to_tensor(embeddings), asked.inputs).numpy()

    def _probe(self, of_fitted: Array, of_tried: Array) -> Answer:
        """A linear model on the vectors of a question's ends and on its own features."""
        from shardsage.tasks.labels.probe import fit_probe

        def table(embeddings: Array, asked: Asked) -> Array:
            ends = embeddings.reshape(len(asked), len(asked.ends) * embeddings.shape[1])
            return ends if asked.inputs is None else np.hstack([ends, asked.inputs])

        fitted, tried = self.samples.fitted, self.samples.tried
        probe = fit_probe(
            self.metrics, table(of_fitted, fitted.asked), fitted, table(of_tried, tried.asked), tried
        )
        return lambda embeddings, asked: probe(table(embeddings, asked))

    def of_embeddings(self, embeddings: list[Array], reader: Reader) -> tuple[Outcome, dict[str, Any]]:
        """Those of the scored samples, and then for a probe those that it is fitted on and tried on."""
        answer = self._probe(*embeddings[-2:]) if self.head is None else self._by_head
        scored = zip(self.samples.scored.items(), embeddings, strict=False)
        return self.of_logits({split: answer(rows, own.asked) for (split, own), rows in scored}, reader, answer)

    def of_logits(
        self, logits: dict[Split, Array], reader: Reader, answer: Answer | None = None
    ) -> tuple[Outcome, dict[str, Any]]:
        outcome = Outcome.of(self.metrics, self.samples.scored, logits)
        return outcome, self.contributions.measure(self._network, answer or self._by_head, reader)
