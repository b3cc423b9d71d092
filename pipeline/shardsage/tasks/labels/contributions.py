"""What a model owes to each relation and feature: how far its score falls when that one is shuffled.

Shuffling keeps an input's usual values. Leaving it out would show the model rows unlike any that it knows.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import batched
from typing import TYPE_CHECKING, Any, override

import numpy as np

from shardsage.features.labels import Labels
from shardsage.features.places import edge_places, joined, model_places, node_places, places_of
from shardsage.features.questions import Asked, Questions
from shardsage.nn.answers import Answering
from shardsage.nn.card import ModelCard
from shardsage.sampling.ages import DateColumn
from shardsage.sampling.batch import StoredFeatures
from shardsage.sampling.block import Block, Hop
from shardsage.sampling.times import Frontier, Times
from shardsage.store import packed
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, group_order
from shardsage.store.ids import parts_of
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Reducer
from shardsage.store.snapshot import Layout, Split
from shardsage.tasks.labels.metrics import LabelMetrics
from shardsage.tasks.labels.samples import Sample
from shardsage.tasks.labels.subtask import Subtask
from shardsage.tasks.scoring import merit

if TYPE_CHECKING:
    from shardsage.nn.network import Network
    from shardsage.tasks.labels.task import LabelTask

type Answer = Callable[[Array, Asked], Array]  # the logits, from the embeddings of the seeds

_MAX_FEATURES = 48  # beyond about this many, a table's neighbouring columns are shuffled together
_SHARE = 0.05  # of the examples that training took, for all shuffles together
_ROWS = (400, 4_000)  # the bounds of the sample


def _donors(groups: Array) -> Array:
    """For each element another of its group, at random. Those of a negative group stay."""
    donors, rng = np.arange(len(groups)), np.random.default_rng(0)
    for group in np.unique(groups[groups >= 0]):
        members = rng.permutation(np.flatnonzero(groups == group))
        donors[members] = np.roll(members, 1)
    return donors


def _donors_within(parts: range, nodes: Array) -> Array:
    return _donors(np.isin(parts_of(nodes), parts) - 1)


def _with_shuffled(rows: Array, columns: Array | slice, donors: Array) -> Array:
    rows = np.array(rows)
    rows[:, columns] = rows[:, columns][donors]
    return rows


def _regrouped[T: CSR](lists: T, moving: Array, donors: Array, by: Array | None = None) -> T:
    """The `moving` entries go to their list's donor. Within a list, entries are then in the order of `by`."""
    order = np.arange(len(moving)) if by is None else np.argsort(by, kind="stable")
    by_target, offsets = group_order(np.where(moving, donors[lists.targets], lists.targets)[order], len(lists))
    return lists.take(offsets, order[by_target])


@dataclass(frozen=True, kw_only=True)
class _ShuffledHop(Hop):
    """Targets of one type swap their lists in one relation, or its edges swap some of their features."""

    types: Array  # by part
    relation: int | None  # its index. None is all
    columns: slice | None

    @override
    def draw(self, reader: Reader, targets: Array, rng_key: Any = 0, times: Times | None = None) -> Block:
        block = super().draw(reader, targets, rng_key, times)
        indices = np.zeros(len(block.nodes), np.int64) if block.relations is None else block.relations // 2
        chosen = (indices == self.relation) | (self.relation is None)
        if not self.columns:
            return _regrouped(block, chosen, _donors(self.types[parts_of(targets)]), indices)
        assert block.edge_rows is not None
        return replace(block, edge_rows=_with_shuffled(block.edge_rows, self.columns, _donors(chosen - 1)))


@dataclass(frozen=True, kw_only=True)
class _ShuffledFeatures(StoredFeatures):
    """Nodes of one type swap some of their inputs."""

    parts: range
    places: slice  # in the row that all types share, and so among the codes
    columns: Array  # in the matrix that the model gets

    @override
    def rows(self, reader: Reader, nodes: Array) -> Array:
        return _with_shuffled(super().rows(reader, nodes), self.columns, _donors_within(self.parts, nodes))

    @override
    def reduce(self, reader: Reader, lists: CSR, reducer: Reducer = "mean") -> Array:
        swapped = replace(lists, nodes=lists.nodes[_donors_within(self.parts, lists.nodes)])
        reduced = np.array(super().reduce(reader, lists, reducer))
        reduced[:, self.columns] = super().reduce(reader, swapped, reducer)[:, self.columns]
        return reduced

    @override
    def codes(self, reader: Reader, nodes: Array) -> CSR | None:
        if (codes := super().codes(reader, nodes)) is None:
            return None
        positions = packed.decoded(codes.nodes)[0]
        return _regrouped(
            codes,
            (self.places.start <= positions) & (positions < self.places.stop),
            _donors_within(self.parts, nodes),
        )


class _ShuffledDates(DateColumn):
    @override
    def put_ages(self, reader: Reader, frontier: Frontier, rows: Any) -> None:
        swapped = frontier.nodes[_donors_within(self.dates.table.parts, frontier.nodes)]
        super().put_ages(reader, replace(frontier, nodes=swapped), rows)


@dataclass(frozen=True)
class _Shuffle:
    answering: Answering | None = None  # if it is of the graph
    own: slice = field(default_factory=lambda: slice(0))  # of the questions' own features


@dataclass(frozen=True)
class Contributions:
    metrics: LabelMetrics
    sample: Sample
    whole: Answering
    relations: dict[str, _Shuffle]
    features: dict[str, _Shuffle]  # by the job's key for the table, and the column

    @staticmethod
    def of(task: "LabelTask", subtask: Subtask) -> "Contributions":
        assert task.model
        store, card = task.store, task.model.card
        whole = Answering.published(store, card)
        relations = dict(_relations(store, card, whole))
        features = dict(_features(store, card, whole, subtask.questions, subtask.labels))
        taken = min(task.count * len(card.history), (card.train.max_steps or math.inf) * card.train.batch_size)
        rows = int(np.clip(_SHARE * taken / (1 + len(relations) + len(features)), *_ROWS))
        sample = Sample.draw(task, subtask, Split.VAL, rows, thinned=True)
        return Contributions(subtask.metrics, sample, whole, relations, features)

    def measure(self, network: "Network", answer: Answer, reader: Reader) -> dict[str, Any]:
        """Each one's fall in the main metric, the largest first. Empty without validation rows."""
        metrics, sample = self.metrics, self.sample
        if not len(sample):
            return {}

        def embedded(answering: Answering) -> Array:
            runs = answering.runs(sample.asked)
            return np.concatenate(
                [answering.embed(network, reader, r.seeds, r.seed_times).numpy() for r in runs]
            )

        def score(shuffle: _Shuffle) -> float:
            if (asked := sample.asked).inputs is not None:
                donors = _donors(np.zeros(len(asked), np.int64))
                asked = replace(asked, inputs=_with_shuffled(asked.inputs, shuffle.own, donors))
            embeddings = embedded(shuffle.answering) if shuffle.answering else unshuffled
            return sample.merit(metrics, answer(embeddings, asked))

        def falls(shuffles: dict[str, _Shuffle]) -> dict[str, float]:
            found = {name: whole - score(own) for name, own in shuffles.items()}
            return dict(sorted(found.items(), key=lambda entry: -entry[1]))

        unshuffled = embedded(self.whole)
        whole = score(_Shuffle())
        facts = {"metric": metrics.main, "score": merit(metrics.main, whole), "nodes": len(sample)}
        return facts | {"relations": falls(self.relations), "features": falls(self.features)}


def _with_hops(
    whole: Answering, layout: Layout, relation: int | None, columns: slice | None = None
) -> _Shuffle:
    types = np.array([layout.types.index(layout.type_of(part)) for part in layout.parts])
    hops = tuple(
        _ShuffledHop(**_fields(hop), types=types, relation=relation, columns=columns)
        for hop in whole.sampler.hops
    )
    return _Shuffle(replace(whole, sampler=replace(whole.sampler, hops=hops)))


def _with_features(whole: Answering, parts: range, places: slice, columns: Array) -> _Shuffle:
    def dated(hop: Hop) -> Hop:
        if not hop.past:
            return hop
        dates = tuple(
            _ShuffledDates(**_fields(own))
            if own.dates.table.parts == parts and own.position in columns
            else own
            for own in hop.past.dates
        )
        return replace(hop, past=replace(hop.past, dates=dates))

    sampler = whole.sampler
    features = _ShuffledFeatures(**_fields(sampler.features), parts=parts, places=places, columns=columns)
    return _Shuffle(
        replace(whole, sampler=replace(sampler, features=features, hops=tuple(map(dated, sampler.hops))))
    )


def _fields(instance: Any) -> dict[str, Any]:
    return {own.name: getattr(instance, own.name) for own in fields(instance)}


def _relations(store: Store, card: ModelCard, whole: Answering) -> Iterator[tuple[str, _Shuffle]]:
    """A model that cannot tell them apart has one for all."""
    if edges := card.transforms.edges:
        yield from (
            (name, _with_hops(whole, store.layout, index)) for index, name in enumerate(edges.relations)
        )
    else:
        names = [relation.name for relation in store.snapshot.manifest.relations if relation.messages]
        yield " and ".join(names), _with_hops(whole, store.layout, None)


def _features(
    store: Store, card: ModelCard, whole: Answering, questions: Questions, labels: Labels
) -> Iterator[tuple[str, _Shuffle]]:
    transforms, edges = card.transforms, card.transforms.edges
    tables = [labels.features, *transforms.types.values(), *(edges.relations.values() if edges else ())]
    size = -(-sum(map(len, tables)) // _MAX_FEATURES) or 1

    def groups(key: str, places: dict[str, slice]) -> Iterator[tuple[str, slice]]:
        for names in batched(places, size):
            yield (
                f"{key}.{names[0]}{f' to {names[-1]}' * (len(names) > 1)}",
                joined([places[name] for name in names]),
            )

    for name, places in groups(questions.key, places_of(labels.features)):
        yield name, _Shuffle(own=places)
    for node_type, theirs in transforms.names_in(store.snapshot).items():
        for name, places in groups(f"nodes.{node_type}", node_places(transforms, theirs)):
            yield (
                name,
                _with_features(
                    whole, store.layout.parts_of(node_type), places, model_places(transforms, theirs, places)
                ),
            )
    for index, relation in enumerate(edges.relations if edges else ()):
        assert edges
        for name, places in groups(f"edges.{relation}", edge_places(edges, relation)):
            yield name, _with_hops(whole, store.layout, index, places)
