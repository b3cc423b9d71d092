"""The task of predicting one relation's edges."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from shardsage.errors import JobError
from shardsage.features.learned_ids import LearnedIds
from shardsage.features.spectral import Spectrum, start_length
from shardsage.features.transforms import Transforms
from shardsage.nn.architecture import Architecture
from shardsage.nn.card import Model, ModelCard, ModelConfig
from shardsage.nn.hops import inference_hops
from shardsage.sampling.history import TEMPERATURE
from shardsage.sampling.links import Fold, Links, find_links, link_lists, positive_pairs
from shardsage.sampling.neighborhoods import hard_negatives
from shardsage.sampling.splits import Splits, every_node
from shardsage.sampling.views import GraphView, Withheld
from shardsage.sampling.walks import Connected
from shardsage.store.cache import Artifact
from shardsage.store.hashing import salt
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Split
from shardsage.tasks.base import Task, between, power_of_two
from shardsage.tasks.examples import Examples, Term
from shardsage.tasks.links.evaluation import evaluate
from shardsage.tasks.links.places import Log, of_rows
from shardsage.tasks.links.ranking import HeldOutLinks
from shardsage.tasks.links.start import LinkStart
from shardsage.tasks.links.term import LinkTerm
from shardsage.tasks.links.upcoming import PLACED_AT, Timeline, UpcomingTerm
from shardsage.tasks.links.validation import LinkValidation
from shardsage.tasks.roster import Roster
from shardsage.tasks.scoring import Published, Validation

WEAK_FEATURES = 64  # too few to tell items apart
# Walks that were computed beforehand have crossed the edge being predicted, and no filter undoes that.
# So PinSage's steps take turns among folds of the edges, each with neighbourhoods computed without it.
PINSAGE_FOLDS = 4
_START_TEMPERATURE = 0.2  # for vectors of unit length
_OF_STEPS = {
    *("epochs", "max_steps", "batch_size", "learning_rate", "id_learning_rate", "schedule", "warmup"),
    *("weight_decay", "l2", "neighbor_l2", "id_weight_decay", "negatives", "hard_negatives", "temperature"),
}
_FEW_TIMES = 4  # with fewer distinct times, too little of a log has a past


class LinkTask(Task):
    hides_neighbors = True
    _start: LinkStart | None = None

    def _relation_of(self, card: ModelCard) -> str | None:
        """A card of the first release names only the type of its items."""
        if card.splits:
            return card.splits.relation
        fitting = [name for name in self.job.edges if self.job.end_types(name)[1] == card.item_type]
        return fitting[0] if len(fitting) == 1 else self.job.target_relation if fitting else None

    @cached_property
    def _relation(self) -> str | None:
        name = self._relation_of(self.model.card) if self.model else self.job.target_relation
        return name if name in self.job.edges else None

    @cached_property
    def links(self) -> Links:
        assert self._relation
        links, saved = find_links(self.store, self._relation, self.split_seed), self.saved_splits
        if saved and saved.edges and saved.edges.fits(links.relation.attributes):
            return replace(links, holdout=saved.edges)
        return links

    def unsplit(self, parent: Model | None) -> "LinkTask | None":
        if not self.links.holdout:
            return None
        task = type(self)(self.job, self.store, parent=parent)
        task.links, task._start = replace(self.links, holdout=None), self._start
        return task

    def splits(self) -> Splits:
        return super().splits().model_copy(update={"relation": self._relation, "edges": self.links.holdout})

    @property
    def item_type(self) -> str:
        return self.links.relation.dst_type

    def examples(self, split: Split) -> Examples:
        return Examples(positive_pairs(self.store, self.links, split), ("query", "item"))

    @cached_property
    def count(self) -> int:
        if not (count := len(self.examples(Split.TRAIN))):
            relation = self.links.relation
            least = f"of weight {relation.min_weight} or more" if relation.min_weight else "of positive weight"
            raise JobError(f"edges.{relation.name} has no training edges {least} to learn from.")
        return count

    @cached_property
    def _folds(self) -> dict[Fold | None, Artifact]:
        """The training pairs of each fold that has any."""
        folded = self.job.model.kind == "pinsage" and self.links.relation.messages and self._takes_steps
        folded &= (self.parent.card.architecture.aggregator if self.parent else self.aggregator) != "history"
        folds = [Fold(index, PINSAGE_FOLDS) for index in range(PINSAGE_FOLDS)] if folded else [None]
        return {
            fold: own for fold in folds if (own := positive_pairs(self.store, self.links, Split.TRAIN, fold))
        }

    def view(self, split: Split, fold: Fold | None = None) -> GraphView:
        links = self.links
        if split == Split.TEST and not links.own_test:  # a val split of shardsage's own hides nothing there
            links = replace(links, holdout=None)
        return GraphView(self.job.model.weighted, withheld=Withheld(links, max(split, Split.VAL), fold))

    def training_views(self) -> list[GraphView]:
        return [self.view(Split.TRAIN, fold) for fold in self._folds]

    def positives(self, *, by_item: bool) -> Adjacency:
        return link_lists(self.store, self.links, [Split.TRAIN], positive=True, by_item=by_item)

    def terms(self, config: ModelConfig) -> list[Term]:
        store, relation, by_item, hard = self.store, self.links.relation, self.positives(by_item=True), None
        if config.train.hard_negatives:
            seen = link_lists(store, self.links, [Split.TRAIN], positive=False)
            hard = hard_negatives(
                store, self.edges, seen, relation.src_type, relation.dst_type, config.train.seed
            )
        trained_items = Connected.find(store, by_item, store.layout.parts_of(relation.dst_type)).nodes
        if config.architecture.reads_history:
            return [self._upcoming(config, trained_items)]
        folds, unit_queries = list(self._folds.values()), config.architecture.spectral_start
        return [LinkTerm(config.train, folds, by_item, trained_items, hard, unit_queries)]

    def _upcoming(self, config: ModelConfig, items: Artifact) -> UpcomingTerm:
        relation, edges = self.links.relation, config.transforms.edges
        hop = inference_hops(self.store, config, self.view(Split.TRAIN), "all")[0]
        assert edges and hop.history
        timeline = Timeline.of(self.store, self.links, hop.history.clock.ticks, self.count)
        number = edges.number_of(relation, relation.src_type) if relation.messages else None
        limits = sorted(set(map(timeline.limit_at, PLACED_AT))) if config.architecture.id_rows else []
        places = {limit: self._log(config).places(limit) for limit in limits}
        return UpcomingTerm(config.train, timeline, items, hop, number, places)

    def _log(self, config: ModelConfig) -> Log:
        return Log.of(self.store, config, self.view(Split.TRAIN), self.links.relation)

    def placed(self, learned: LearnedIds, config: ModelConfig) -> LearnedIds:
        if not config.architecture.reads_history:
            return learned
        return replace(
            learned, start=of_rows(self.store, self._log(config).places(), learned.chosen.column("node"))
        )

    @property
    def aggregator(self) -> str:
        """`history` where the edges are a log, unless the job asks for something that it cannot do."""
        if self.spectral_start:
            return "mean"
        model, train, relation = self.job.model, self.job.train, self.links.relation
        is_log = len(set(self.links.times)) >= _FEW_TIMES and relation.src_type != relation.dst_type
        fits = is_log and not relation.directed and train.loss == "softmax" and not train.hard_negatives
        if model.aggregator == "history":
            return "history" if fits else super().aggregator
        chosen = model.aggregator or model.layer or model.backend == "dgl"
        return "history" if fits and not chosen else super().aggregator

    @property
    def spectral_start(self) -> bool:
        """For undated edges, and a model that can hand the vectors on as they are.

        Within one node type, features often say more than edges do, so such a graph keeps to training.
        """
        job, model, relation = self.job, self.job.model, self.links.relation
        deep = len(model.fanouts or ()) > 1 or model.dense_layers or model.residual
        hands_on = model.aggregator in (None, "mean") and not (deep or model.layer or model.typed)
        lengths_count = model.normalize in (None, "none") and job.train.loss == "softmax"
        mutual = relation.messages and not relation.directed
        by_ids = self.allows_ids if relation.src_type != relation.dst_type else self.has_only_ids
        return by_ids and not self.links.times and mutual and hands_on and lengths_count

    @property
    def _takes_steps(self) -> bool:
        """Training rarely does better than the spectral start, so it follows only if the job says how."""
        asked = self.job.train.model_dump(exclude_defaults=True, include=_OF_STEPS)
        return bool(asked or self.parent or not self.spectral_start)

    def started(self, learned: LearnedIds, dim: int, transforms: Transforms) -> LearnedIds:
        """A refit goes on from the start before it."""
        store, seed, by_item = self.store, self.job.seed, self.positives(by_item=True)
        if self._start:
            start = self._start.refitted(self.edges, by_item)
        else:
            spectrum = Spectrum.find(store, self.edges, dim, seed, self.item_type)
            start = LinkStart(store, transforms, self.item_type, seed, self.edges, by_item, spectrum)
            if held_out := HeldOutLinks.find(store, self.links, Split.VAL, self.rosters):
                start = start.tuned(held_out, self.links.relation.src_type)
        self._start, learned = start, start.given_to(learned, dim)
        if not self.links.holdout:  # no refit follows
            start.spectrum.discard(store)
        return learned

    def model_defaults(self, features: int) -> dict[str, Any]:
        if self.spectral_start:
            dim = power_of_two(self.store.snapshot.node_type(self.item_type).count / 4, 128, 512)
            return {"fanouts": [20], "dim": dim, "input_dropout": 0, "normalize": "none"}
        if self.aggregator == "history":
            return {"fanouts": [200], "dim": 256, "input_dropout": 0, "normalize": "none"}
        return {"fanouts": [20], "dim": 128, "input_dropout": 0}

    def train_defaults(self, architecture: Architecture) -> dict[str, Any]:
        """A batch's edges carry no messages, so they must be a small share of all."""
        if architecture.reads_history:
            steps = round(
                between(self.count, {1e3: 150, 5e4: 300, 1e6: 500, 1e8: 5000})
            )  # no id has to get its turn
            return {
                "batch_size": power_of_two(self.count / 32, 32, 512),
                "steps": steps,
                "max_steps": None if self.job.train.epochs else steps,
                "learning_rate": 0.02,
                "average_weights": True,
                "negatives": 512,
                "temperature": TEMPERATURE,
            }
        own = {
            "batch_size": power_of_two(self.count / 32, 4, 8192),
            "steps": between(self.count, {1e3: 200, 1e5: 300, 1e6: 1000, 1e8: 20_000}),
            "learning_rate": 0.0005 if architecture.id_rows else 0.002,
            "negatives": {"softmax": 1024, "margin": 500}[self.job.train.loss],
            "temperature": 0.1,
        }
        if architecture.spectral_start:
            own["temperature"] = round(_START_TEMPERATURE * start_length(architecture.dim), 4)
            if not self._takes_steps:
                own["epochs"] = 0
        return own

    def id_types(self) -> list[str]:
        types = self.store.snapshot.manifest.node_types
        weak = [node_type.name for node_type in types if sum(node_type.features.values()) < WEAK_FEATURES]
        if self.aggregator == "history":  # a query's own vector would learn its future by heart
            return sorted({*weak, self.item_type} - {self.links.relation.src_type})
        return weak

    def id_edges(self) -> list[Adjacency]:
        return [self.edges, self.positives(by_item=False), self.positives(by_item=True)]

    def validation(self, split: Split, rosters: list[Roster]) -> Callable[[Reader], Validation] | None:
        if not (held_out := HeldOutLinks.find(self.store, self.links, split, rosters)):
            return None
        catalogue, brief = every_node(self.store, self.item_type), bool(self._start) and not self._takes_steps
        return partial(LinkValidation, held_out, catalogue, salt(self.job.seed, "val"), brief=brief)

    def can_score(self, card: ModelCard) -> bool:
        return super().can_score(card) and self._relation_of(card) == self._relation

    def evaluate(self, published: Published) -> dict[str, Any] | None:
        return evaluate(self, published) if self._relation else None
