"""One set of questions within a job: its split, its head, its examples and its metrics."""

from functools import cached_property

import numpy as np

from shardsage.features.labels import Labels, fit_labels, is_homophilous
from shardsage.features.questions import Questions, fit_row_cycles, fit_row_encoders, row_inputs
from shardsage.features.sentences import with_sentences
from shardsage.nn.answers import labels_for
from shardsage.sampling.splits import Holdout, holdout_for, row_splits
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.shard import Column
from shardsage.store.snapshot import Split
from shardsage.tasks.base import Task
from shardsage.tasks.labels.examples import LabelExamples
from shardsage.tasks.labels.metrics import LabelMetrics
from shardsage.tasks.labels.validation import MAX_LOGITS, MAX_NODES

_COMMON_PER_RARE = 20  # in an epoch; more of them add time, and little knowledge
_FEWEST_COMMON = 4096


class Subtask:
    def __init__(self, task: Task, name: str) -> None:
        self._task, self.store, self.name, job = task, task.store, name, task.job
        self._entry = job.labels.get(name) or job.nodes[name]
        snapshot = task.store.snapshot
        self.questions = Questions.in_table(snapshot, name) or Questions.about_nodes(snapshot, name)

    @cached_property
    def holdout(self) -> Holdout | None:
        """Of a label table: the model's own, or else a new one if it needs any."""
        task, questions = self._task, self.questions
        saved = task.saved_splits.labels.get(self.name) if task.saved_splits else None
        return holdout_for(self.store, questions.table, questions.stored.attributes, task.split_seed, saved)

    @cached_property
    def splits(self) -> Column:
        """Nodes' own labels follow the nodes' split, which also decides what else training sees of them."""
        if self.questions.own:
            return self._task.node_splits
        holdouts = {self.questions.stored.types[0]: self.holdout} if self.holdout else {}
        return row_splits(self.store, self.questions.table, holdouts)

    @cached_property
    def labels(self) -> Labels:
        task, questions = self._task, self.questions
        if task.model and (head := labels_for(task.model.card, questions)):
            return head
        labels = fit_labels(self.store, questions, self.splits, self._entry.task)
        # The parent's head predicts on its own scale, and from its own inputs.
        if task.parent and (head := labels_for(task.parent.card, questions)) and head.fits(labels, questions):
            return head
        features = fit_row_encoders(self.store, questions, self.splits, self._entry.kinds, task.job)
        own = {
            "features": features,
            "cycles": fit_row_cycles(self.store, questions, self.splits, task.job.seed),
        }
        return with_sentences(labels.model_copy(update=own), task.job, self.name)

    def examples(self, split: Split) -> LabelExamples:
        inputs = row_inputs(self.store, self.questions, self.labels.features)
        return LabelExamples.of(self.store, self.questions, self.splits, self.labels, split, inputs)

    def strata(self, split: Split) -> tuple[LabelExamples, ...]:
        """Where nearly all training rows have one class: the examples of that class, and the others."""
        examples, common = self.examples(split), self.labels.common_class
        return (examples,) if common is None else examples.apart(self.store, common)

    @cached_property
    def quotas(self) -> list[int]:
        """How many of each stratum an epoch takes: every rare example, and a new sample of the others."""
        first, *rare = map(len, self.strata(Split.TRAIN))
        return [min(first, max(_FEWEST_COMMON, _COMMON_PER_RARE * rare[0])), *rare] if rare else [first]

    def is_homophilous(self) -> bool:
        return is_homophilous(self.store, self._task.edges, self.examples(Split.TRAIN).table)

    @cached_property
    def shares(self) -> Array:
        """How often each class or label occurs in training, from a sample. Empty for a quantity."""
        labels, examples = self.labels, self.examples(Split.TRAIN)
        if labels.task == "regression" or not examples:
            return np.empty(0)
        limit = MAX_NODES if labels.task == "classes" else min(MAX_NODES, MAX_LOGITS // labels.outputs)
        targets = examples.targets(self.store.reader(), examples.table.sample(limit, salt("shares")))
        if labels.task == "classes":
            return np.bincount(targets[targets >= 0], minlength=labels.outputs) / len(targets)
        return targets.mean(axis=0)

    @property
    def metrics(self) -> LabelMetrics:
        return LabelMetrics.fitting(self.labels, self.shares)
