"""Task: all that training, promotion and evaluation know of one thing to learn.

A Task lives in the driver, which never imports torch. What it hands to trainers, terms and validation, is
pickled, and imports torch where it computes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from shardsage.errors import JobError
from shardsage.features.labels import Labels
from shardsage.features.learned_ids import LearnedIds
from shardsage.features.spectral import spectral_vectors
from shardsage.features.transforms import Transforms
from shardsage.job import Job
from shardsage.nn.architecture import Architecture
from shardsage.nn.card import ROSTER, Model, ModelCard, ModelConfig
from shardsage.sampling.splits import Holdout, Splits, node_holdouts, node_splits
from shardsage.sampling.views import GraphView, HiddenNodes
from shardsage.store.cache import Store
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Split
from shardsage.tasks.examples import Examples, Term
from shardsage.tasks.roster import Roster, keys_under
from shardsage.tasks.scoring import Published, Validation


class Task(ABC):
    """A subclass needs `examples` and `terms`. The rest has defaults that suit a task on nodes."""

    hides_neighbors = False  # whether id dropout also takes neighbours away; see NeighborDropout

    def __init__(
        self, job: Job, store: Store, *, model: Model | None = None, parent: Model | None = None
    ) -> None:
        """For a trained `model`, or else for a new one, which may start from a `parent`'s weights."""
        model, parent = model and model.validated, parent and parent.validated
        self.job = _as_trained(job, model.card) if model else job
        self.store, self.model, self.parent = store, model and model.on(job), parent and parent.on(job)
        earlier = model or parent
        self.split_seed = earlier.card.split_seed if earlier else job.seed
        self.saved_splits = model.card.splits if model else None

    # What is learned

    @abstractmethod
    def examples(self, split: Split) -> Examples | None:
        """An epoch is one pass over those of TRAIN. None for a split that the task does not have."""

    def example_sets(self, split: Split) -> list[Examples]:
        """A task that learns several things has a set for each."""
        return [] if (examples := self.examples(split)) is None else [examples]

    @abstractmethod
    def terms(self, config: ModelConfig) -> list[Term]:
        """The summands of the loss."""

    @cached_property
    def count(self) -> int:
        """The examples in an epoch."""
        return len(self.examples(Split.TRAIN) or ())

    @property
    def labels(self) -> list[Labels]:
        """The model's heads, which also decide what is published beside the embeddings."""
        return []

    @property
    def item_type(self) -> str | None:
        """The nodes that are ranked, if any."""
        return None

    # Settings that the job leaves open

    @property
    def aggregator(self) -> str:
        if self.job.aggregator == "history":
            raise JobError(
                "model.aggregator: history is for link training by softmax, without hard negatives, on edges "
                "that join two node types, are not directed, and have a timestamp with several values."
            )
        return self.job.aggregator

    @property
    def wants_types(self) -> bool:
        """The default of `model.typed`. One relation between two types gives a node one kind of list."""
        relations = [relation for relation in self.store.snapshot.manifest.relations if relation.messages]
        several = len(relations) > 1 or "outgoing" in relations[0].attributes or self.last_time is not None
        return not self.spectral_start and (several or (bool(self.labels) and len(self.store.layout.types) > 1))

    @property
    def spectral_start(self) -> bool:
        """Whether all node types get id vectors that begin as their places in the graph."""
        return False

    def started(self, learned: LearnedIds, dim: int, transforms: Transforms) -> LearnedIds:
        """With the spectral start."""
        nodes = learned.chosen.column("node")
        return replace(learned, start=spectral_vectors(self.store, self.edges, nodes, dim, self.job.seed))

    @property
    def allows_ids(self) -> bool:
        """Whether id vectors can say all that the edges do, and the job allows them."""
        return not (self.job.has_edge_features or self.job.model.id_embeddings is False)

    def placed(self, learned: LearnedIds, config: ModelConfig) -> LearnedIds:
        """With the id vectors of a model that does not learn them."""
        return learned

    @property
    def has_only_ids(self) -> bool:
        """Whether, moreover, nothing else can tell the nodes apart."""
        return self.allows_ids and not any(own.features for own in self.store.snapshot.manifest.node_types)

    def model_defaults(self, features: int) -> dict[str, Any]:
        """Those that differ from train/defaults.py."""
        return {}

    def train_defaults(self, architecture: Architecture) -> dict[str, Any]:
        """The same. `steps` is the number that the default epochs should add up to."""
        return {}

    def candidates(self) -> list[dict[str, Any]]:
        """Defaults for validation to choose among, by dotted key. The likeliest to win should come first."""
        return [{}]

    def id_types(self) -> list[str]:
        """The node types that get learned id vectors by default."""
        return []

    @property
    def category_types(self) -> list[str]:
        """Those whose nodes a typed model may know by id, if they are few. Labels would be learned by heart."""
        if not self.labels or self.job.model.id_embeddings is not None:
            return []
        asked = {end for labels in self.labels for end in labels.types}
        return [name for name in self.store.layout.types if name not in asked]

    def id_edges(self) -> list[Adjacency]:
        """The edges that decide which ids are worth a vector."""
        return [self.edges]

    # What the model may see

    def view(self, split: Split) -> GraphView:
        """The graph that a split's examples are embedded from. Validation picks weights, so it lacks TEST."""
        hidden = self.job.train.inductive and split < Split.TEST
        return GraphView(
            self.job.model.weighted, HiddenNodes(self.node_splits, Split(split + 1)) if hidden else None
        )

    @property
    def last_time(self) -> float | None:
        """Of the questions in training, if they have times. The sampler then reads each seed as of its own."""
        return None

    def training_views(self) -> list[GraphView]:
        """Steps take turns among them."""
        return [self.view(Split.TRAIN)]

    @cached_property
    def edges(self) -> Adjacency:
        """Each node's neighbours in training."""
        return self.view(Split.TRAIN).neighbors(self.store)

    # The split

    @cached_property
    def _names(self) -> dict[str, str]:
        """The model's name for each node type."""
        snapshot = self.store.snapshot
        if self.model:
            return self.model.card.transforms.names_in(snapshot)
        return {name: name for name in self.store.layout.types}

    @cached_property
    def _node_holdouts(self) -> dict[str, Holdout]:
        saved = self.saved_splits.nodes if self.saved_splits else {}
        kept = {name: saved[theirs] for name, theirs in self._names.items() if theirs in saved}
        return node_holdouts(self.store, self.split_seed, kept, inductive=self.job.train.inductive)

    @cached_property
    def node_splits(self) -> Column:
        return node_splits(self.store, self._node_holdouts)

    def splits(self) -> Splits:
        """What a new model saves, so that no later command has to work its split out again."""
        return Splits(
            seed=self.split_seed, id_salt=self.store.snapshot.manifest.id_salt, nodes=self._node_holdouts
        )

    def unsplit(self, parent: Model | None) -> "Task | None":
        """The same task with the examples that shardsage held out, if a model is to learn those too."""
        return None

    @cached_property
    def roster(self) -> Roster | None:
        """Which split each example was in. A model of the first release saved none, so its own is rebuilt."""
        if self.model and (saved := self.saved_splits):
            keys = keys_under(self.store, self._names, saved.id_salt)
            return Roster.load(f"{self.model.folder}/{ROSTER}", saved.roster, keys) if saved.roster else None
        if self.examples(Split.VAL) is None:
            return None
        return Roster.of(self.store, self.example_sets, self._inherited)

    @cached_property
    def _inherited(self) -> list[Roster]:
        roster = self.parent and type(self)(self.job, self.store, model=self.parent).roster
        return [roster] if roster else []

    @property
    def rosters(self) -> list[Roster]:
        """Those that may say of a row which is held out today that the model has learned from it."""
        if not self.model:
            return self._inherited
        card = self.model.card
        moved = card.splits and (card.parent or card.graph != self.store.snapshot.manifest.id)
        return [self.roster] if moved and self.roster else []

    # How a model is judged

    def validation(self, split: Split, rosters: list[Roster]) -> Callable[[Reader], Validation] | None:
        """Draws the rows that choose the epoch and gate promotion. Without any, the loss decides."""
        return None

    def validation_of(
        self, card: ModelCard, draw: Callable[[Reader], Validation]
    ) -> Callable[[Reader], Validation]:
        """The same rows, for another model that `can_score` them."""
        return draw

    def can_score(self, card: ModelCard) -> bool:
        """Whether another model answers this task's questions too."""
        return card.train.objective == self.job.objective

    def evaluate(self, published: Published) -> dict[str, Any] | None:
        """The task's metrics and baselines. Without its own, it is evaluated as an unsupervised model."""
        return None


def _as_trained(job: Job, card: ModelCard) -> Job:
    """The job with the settings that divided the model's data, whatever the command says."""
    train = {"objective": card.train.objective, "inductive": card.train.inductive}
    relation = {"relation": card.splits.relation} if card.splits else {}
    return job.model_copy(
        update={
            "seed": card.train.seed,
            "train": job.train.model_copy(update=train | relation),
            "model": job.model.model_copy(
                update={"kind": card.architecture.kind, "weighted": card.architecture.weighted}
            ),
        }
    )


def between(examples: float, points: dict[float, float]) -> float:
    """A default, interpolated on a log scale of the number of examples."""
    return round(float(np.interp(math.log(examples), np.log(list(points)), list(points.values()))), 4)


def input_dropout(examples: int, features: int) -> float:
    """A default. Few features are each too valuable to drop."""
    return between(examples / features, {0.5: 0.5, 50: 0}) if features >= 100 else 0


def power_of_two(limit: float, least: int, most: int) -> int:
    """The largest that is within `limit`, or the nearer bound."""
    return int(np.clip(2 ** math.floor(math.log2(limit)), least, most))
