"""The task of answering a job's questions: one network, and a head for each set of them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardsage.features.labels import Labels
from shardsage.features.questions import row_inputs
from shardsage.nn.answers import labels_for
from shardsage.nn.architecture import Architecture
from shardsage.nn.card import ModelCard, ModelConfig
from shardsage.sampling.splits import Splits
from shardsage.sampling.walks import Connected
from shardsage.store.hashing import salt
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.base import Task, between, power_of_two
from shardsage.tasks.examples import Examples, Term
from shardsage.tasks.labels import dated
from shardsage.tasks.labels.candidates import candidates
from shardsage.tasks.labels.evaluation import evaluate
from shardsage.tasks.labels.examples import LabelExamples
from shardsage.tasks.labels.subtask import Subtask
from shardsage.tasks.labels.terms import LabelTerm, SmoothnessTerm
from shardsage.tasks.labels.validation import MAX_NODES, HeldOut, LabelValidation
from shardsage.tasks.roster import Roster
from shardsage.tasks.scoring import Published, Validation

_BATCH_LOGITS = 1 << 21  # a step holds up to thirty arrays of that size
_FEWEST_VALIDATED = 4096


class LabelTask(Task):
    @cached_property
    def subtasks(self) -> list[Subtask]:
        return [Subtask(self, name) for name in self.job.label_names]

    @property
    def labels(self) -> list[Labels]:
        return [own.labels for own in self.subtasks]

    def examples(self, split: Split) -> LabelExamples:
        """Of the first set of questions."""
        return self.subtasks[0].examples(split)

    def example_sets(self, split: Split) -> list[Examples]:
        return [own.examples(split) for own in self.subtasks]

    @cached_property
    def count(self) -> int:
        return sum(sum(own.quotas) for own in self.subtasks)

    def splits(self) -> Splits:
        holdouts = {own.name: own.holdout for own in self.subtasks if not own.questions.own and own.holdout}
        return super().splits().model_copy(update={"labels": holdouts})

    @cached_property
    def last_time(self) -> float | None:
        times = [own.examples(Split.TRAIN).last_time(self.store) for own in self.subtasks if own.labels.dated]
        if times and math.isfinite(max(times)):
            return max(times)
        return math.inf if times or self._gives_pairs_away else None

    @property
    def _gives_pairs_away(self) -> bool:
        """Whether degree features or walks would tell an undated pair of its own edge.

        It is then read like a dated question after the last event, whose layers count only the edges they see.
        """
        described = all(node_type.features for node_type in self.store.snapshot.manifest.node_types)
        return any(own.other_type for own in self.labels) and (
            not described or self.job.model.kind == "pinsage"
        )

    def terms(self, config: ModelConfig) -> list[Term]:
        """A set's rows weigh by the inverse root of their number, so a large set does not drown a small one."""
        terms: list[Term] = []
        for head, own in enumerate(self.subtasks):
            strata, shift = own.strata(Split.TRAIN), np.zeros(own.labels.outputs, np.float32)
            if thinned := own.quotas[0] < len(strata[0]):
                shift[own.labels.common_class] = math.log(own.quotas[0] / len(strata[0]))
            weight = math.sqrt(max(sum(other.quotas) for other in self.subtasks) / sum(own.quotas))
            terms += [
                LabelTerm(
                    examples, head, (quota, self.count), weight, shift if thinned else None, config.train.seed
                )
                for examples, quota in zip(strata, own.quotas, strict=True)
            ]
        smooth = self._smoothable and config.train.smoothness
        if smooth and (connected := Connected.find(self.store, self.edges).nodes):
            terms.append(SmoothnessTerm(config.train, self.edges, connected))
        return terms

    @property
    def _smoothable(self) -> bool:
        """Whether the first head gives any node a class."""
        return self.labels[0].task == "classes" and self.labels[0].reads_embedding_alone

    def model_defaults(self, features: int) -> dict[str, Any]:
        """The fewer the labels, the stronger the regularisation."""
        if self.aggregator == "recency":
            asked = {name for labels in self.labels for name in labels.types}
            return dated.model_defaults(self.store.snapshot, asked, self.count, features)
        return {
            "dropout": between(self.count, {250: 0.8, 5e3: 0.5, 5e4: 0.1, 1e6: 0}),
            "layer_norm": features >= 100 and 1_000 <= self.count < 20_000,
        }

    def train_defaults(self, architecture: Architecture) -> dict[str, Any]:
        return {
            "smoothness": self._smoothness,
            "max_batch_size": power_of_two(_BATCH_LOGITS / self._most_outputs, 128, 1024),
        } | (dated.train_defaults(self.count, architecture.dim) if architecture.aggregator == "recency" else {})

    @property
    def _most_outputs(self) -> int:
        return max(labels.outputs for labels in self.labels)

    @cached_property
    def _smoothness(self) -> float:
        few = between(self.count / self._most_outputs, {30: 1, 100: 0}) if self._smoothable else 0
        return few if few and self.subtasks[0].is_homophilous() else 0

    def candidates(self) -> list[dict[str, Any]]:
        is_dated = self.aggregator == "recency" or self.last_time is not None
        return super().candidates() if is_dated else candidates(self, smooth=bool(self._smoothness))

    def validation(self, split: Split, rosters: list[Roster]) -> Callable[[Reader], Validation] | None:
        """Questions that each need their own neighbourhood are kept to a share of an epoch's work."""
        costly = any(labels.in_batches for labels in self.labels)
        limit = min(MAX_NODES, max(_FEWEST_VALIDATED, self.count // 4)) if costly else MAX_NODES
        sets = [
            HeldOut(own.questions, own.metrics, own.strata(split), limit)
            for own in self.subtasks
            if own.examples(split)
        ]
        draw = partial(LabelValidation, split=split, rosters=rosters, rng_key=salt(self.job.seed, "val"))
        return partial(draw, sets=sets) if sets else None

    def validation_of(
        self, card: ModelCard, draw: Callable[[Reader], Validation]
    ) -> Callable[[Reader], Validation]:
        def for_model(held_out: HeldOut) -> HeldOut:
            labels = labels_for(card, held_out.questions)
            assert labels
            inputs = row_inputs(self.store, held_out.questions, labels.features)
            return replace(held_out, strata=tuple(replace(own, inputs=inputs) for own in held_out.strata))

        assert isinstance(draw, partial)
        return partial(draw, sets=list(map(for_model, draw.keywords["sets"])))

    def can_score(self, card: ModelCard) -> bool:
        heads = ((own.labels, labels_for(card, own.questions)) for own in self.subtasks)
        return all(theirs and ours.is_comparable(theirs) for ours, theirs in heads)

    def evaluate(self, published: Published) -> dict[str, Any] | None:
        return evaluate(self, published) if self.subtasks else None
