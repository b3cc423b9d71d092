"""The task of predicting the labelled type's `label` through a linear head."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardsage.features.labels import Labels, fit_labels, is_homophilous, labelled_nodes
from shardsage.nn.architecture import Architecture
from shardsage.nn.card import ModelCard, ModelConfig
from shardsage.sampling.walks import Connected
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.base import Task, between, power_of_two
from shardsage.tasks.examples import Term
from shardsage.tasks.labels.evaluation import evaluate
from shardsage.tasks.labels.metrics import LabelMetrics
from shardsage.tasks.labels.terms import LabelExamples, LabelTerm, SmoothnessTerm
from shardsage.tasks.labels.validation import MAX_LOGITS, MAX_NODES, LabelValidation
from shardsage.tasks.roster import Roster
from shardsage.tasks.scoring import Published, Validation

_BATCH_LOGITS = 1 << 21  # a step holds up to thirty arrays of that size


class LabelTask(Task):
    @cached_property
    def labels(self) -> Labels:
        node_type = self.job.labelled_type
        assert node_type
        if self.model and (head := self.head_of(self.model.card)):
            return head
        labels = fit_labels(self.store, self.node_splits, node_type, self.job.nodes[node_type].task)
        inherited = self.parent and self.head_of(self.parent.card)
        # The parent's head predicts on its own scale.
        return inherited if inherited and labels.task == inherited.task == "regression" else labels

    def head_of(self, card: ModelCard) -> Labels | None:
        """The model's head under this job's name for the labelled type, if it is for that type."""
        node_type, names = self.job.labelled_type, card.transforms.names_in(self.store.snapshot)
        if node_type and card.labels and card.labels.node_type == names[node_type]:
            return card.labels.model_copy(update={"node_type": node_type})
        return None

    def examples(self, split: Split) -> LabelExamples:
        return LabelExamples(
            labelled_nodes(self.store, self.node_splits, self.labels, split), labels=self.labels
        )

    def terms(self, config: ModelConfig) -> list[Term]:
        terms: list[Term] = [LabelTerm(self.examples(Split.TRAIN), config.train.seed)]
        smooth = self.labels.task == "classes" and config.train.smoothness
        if smooth and (connected := Connected.find(self.store, self.edges).nodes):
            terms.append(SmoothnessTerm(config.train, self.edges, connected))
        return terms

    def model_defaults(self, features: int) -> dict[str, Any]:
        """The fewer the labels, the stronger the regularisation."""
        return {
            "dropout": between(self.count, {250: 0.8, 5e3: 0.5, 5e4: 0.1, 1e6: 0}),
            "layer_norm": features >= 100 and 1_000 <= self.count < 20_000,
        }

    def train_defaults(self, architecture: Architecture) -> dict[str, Any]:
        labels = self.labels
        few = between(self.count / labels.outputs, {30: 1, 100: 0}) if labels.task == "classes" else 0
        return {
            "smoothness": few if few and self.is_homophilous() else 0,
            "max_batch_size": power_of_two(_BATCH_LOGITS / labels.outputs, 128, 1024),
        }

    def is_homophilous(self) -> bool:
        return is_homophilous(self.store, self.edges, self.examples(Split.TRAIN).table)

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

    def validation(self, split: Split, rosters: list[Roster]) -> Callable[[Reader], Validation] | None:
        if not (examples := self.examples(split)):
            return None
        return partial(LabelValidation, self.metrics, examples, split, rosters, salt(self.job.seed, "val"))

    def can_score(self, card: ModelCard) -> bool:
        return bool((head := self.head_of(card)) and self.labels.is_comparable(head))

    def evaluate(self, published: Published) -> dict[str, Any] | None:
        return evaluate(self, published) if self.job.labelled_type else None
