"""Without labels: a node's embedding should be near those that random walks from it reach."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsage.errors import JobError
from shardsage.features.transforms import model_inputs
from shardsage.nn.architecture import Architecture
from shardsage.nn.card import ModelCard, ModelConfig, TrainConfig
from shardsage.publish.reading import unit_length
from shardsage.sampling.links import Fold
from shardsage.sampling.splits import Splits
from shardsage.sampling.views import GraphView, WithheldPairs
from shardsage.sampling.walks import Connected, walk
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Split
from shardsage.tasks.base import Task, between, power_of_two
from shardsage.tasks.examples import Draw, Examples, StepIndex, Term
from shardsage.tasks.labels import LabelTask
from shardsage.tasks.labels.metrics import roc_auc
from shardsage.tasks.scoring import Published, cut_short, shortfall

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

_SCORED_PAIRS, _SCORED_VALUES = 10_000, 1 << 23
_START_VALUES = 1 << 26
_FEWEST_FOLDS, _FEWEST_EDGES = 20, 100


class WalkTask(Task):
    @cached_property
    def _starts(self) -> Connected:
        return walk_starts(self)

    def examples(self, split: Split) -> Examples | None:
        return Examples(self._starts.nodes) if split == Split.TRAIN else None

    def terms(self, config: ModelConfig) -> list[Term]:
        return [WalkTerm(config.train, self.edges, self._starts, 1)]

    @property
    def spectral_start(self) -> bool:
        return self.has_only_ids

    def model_defaults(self, features: int) -> dict[str, Any]:
        """A large graph gets narrower vectors, which keeps its steps quick."""
        if not self.spectral_start:
            return {}
        return {"fanouts": [10], "dim": power_of_two(_START_VALUES / self.count, 32, 128), "input_dropout": 0}

    def train_defaults(self, architecture: Architecture) -> dict[str, Any]:
        if architecture.spectral_start:
            steps = between(self.count, {250: 80, 5e3: 300, 1e6: 1000})
            return {"patience": None, "steps": steps, "learning_rate": 0.0005}
        return {"patience": None}

    @cached_property
    def _held_out(self) -> Fold | None:
        """Without labels, the only honest score is on edges that training never saw."""
        if self.saved_splits:
            return Fold(0, count) if (count := self.saved_splits.pair_folds) else None
        edges, inherited = self.store.snapshot.edge_count, self.parent and self.parent.card.splits
        if self.job.label_names or edges < _FEWEST_EDGES:
            return None
        # More folds make the first a part of what it was, so a parent has not seen it either.
        return Fold(0, max(_FEWEST_FOLDS, edges // _SCORED_PAIRS, (inherited and inherited.pair_folds) or 0))

    def view(self, split: Split) -> GraphView:
        return replace(super().view(split), withheld=WithheldPairs(self._held_out) if self._held_out else None)

    def splits(self) -> Splits:
        return super().splits().model_copy(update={"pair_folds": self._held_out and self._held_out.count})

    def can_score(self, card: ModelCard) -> bool:
        return card.train.objective in ("unsupervised", "joint")

    def evaluate(self, published: Published) -> dict[str, Any]:
        """By a probe on the job's labels, or without any by how near neighbours are."""
        probed = LabelTask(self.job, self.store, model=self.model).evaluate(published)
        return probed or self._score_neighbors(published)

    def _score_neighbors(self, published: Published) -> dict[str, Any]:
        """A model that held out no edges can still be embedded without some, unless it has learned ids."""
        assert self.model
        store, card = self.store, self.model.card
        if card.architecture.id_rows and not (self.saved_splits and self._held_out):
            return {"task": "neighbors", "notes": ["There is no score: the model has learned from every edge."]}
        fold = self._held_out or Fold(0, _FEWEST_FOLDS)
        view = GraphView(card.architecture.weighted, withheld=WithheldPairs(fold))
        edges = GraphView(False, withheld=WithheldPairs(fold, others=True)).neighbors(store)
        if not (connected := Connected.find(store, edges).nodes):
            return {"task": "neighbors"}
        reader, rng_key = store.reader(), salt(self.job.seed, "evaluate")
        limit = min(_SCORED_PAIRS, _SCORED_VALUES // card.transforms.width)
        nodes = reader.gather(connected.column("node"), connected.sample(limit, rng_key))
        near = reader.step(edges, nodes, hashed(reader.gather(reader.keys, nodes), rng_key))
        triples = np.concatenate([nodes, near, np.roll(near, 1)])
        features = reader.gather(
            model_inputs(store, card.transforms, view.neighbors(store)), triples, np.float32
        )
        with published.seeing(view) as embeddings:
            vectors = embeddings.of_nodes(store, triples)
        scores: dict[str, Any] = {
            "task": "neighbors",
            "edges": _neighbor_scores(vectors) | {"nodes": len(nodes), "of": len(connected)},
            "features_only": {"edges": _neighbor_scores(features)},
        }
        if lost := shortfall(scores, "edges", "roc_auc"):
            cause = cut_short(card, self.count) or (
                f"walks of up to {card.train.walk_length} steps leave the neighbourhood in which features are "
                "alike; lower train.walk_length"
            )
            scores["notes"] = [f"{lost[1]}, most likely because {cause}."]
        return scores


def _neighbor_scores(vectors: Array) -> dict[str, float]:
    """How often a node's cosine with a neighbour is above its cosine with a random node."""
    nodes, *others = np.split(unit_length(vectors), 3)
    cosines = np.concatenate([np.einsum("ij,ij->i", nodes, other) for other in others])
    return {"roc_auc": roc_auc(cosines, np.repeat([True, False], len(nodes)))}


def walk_starts(task: Task) -> Connected:
    """Where walks start and negatives come from."""
    if not (connected := Connected.find(task.store, task.edges)).nodes:
        raise JobError("Training on walks needs edges, but the graph that training sees has none.")
    return connected


@dataclass(frozen=True)
class WalkTerm:
    config: TrainConfig
    edges: Adjacency
    connected: Connected
    weight: float

    def draw(self, reader: Reader, at: StepIndex) -> Draw:
        seed, nodes = self.config.seed, self.connected.nodes
        rows = nodes.pick(at.mine % len(nodes), salt(seed, "starts", at.epoch))
        starts = reader.gather(nodes.column("node"), rows)
        walkers = hashed(reader.gather(reader.keys, starts), salt(seed, "walk", at.step))
        near = walk(reader, self.edges, starts, walkers, self.config.walk_length)
        negatives = self.connected.draw(reader, self.config.negatives, salt(seed, "negatives", at.step))
        return Draw(np.concatenate([starts, near, negatives]), replayable=True)

    def loss(self, network: "Network", embeddings: "Tensor", extra: None) -> "Tensor":
        from shardsage.tasks.losses import walk_loss

        config = self.config
        pairs = (len(embeddings) - config.negatives) // 2
        anchors, near, negatives = embeddings.split([pairs, pairs, config.negatives])
        return self.weight * walk_loss(anchors, near, negatives, config.negative_weight, config.temperature)
