"""Questions as a flat table: their own columns, and what a user would aggregate over each end's neighbours.

The neighbours come from a Sampler, so a row holds only what the model may see of the graph.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from shardsage.features.events import fit_edge_transforms
from shardsage.features.places import edge_places, joined
from shardsage.features.questions import Asked
from shardsage.features.transforms import Transforms, model_inputs
from shardsage.nn.card import ModelConfig
from shardsage.nn.hops import training_hops
from shardsage.sampling.batch import EdgeSet, Sampler, StoredFeatures
from shardsage.sampling.block import Block, Hop
from shardsage.sampling.times import Frontier, Times
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, offsets_of, row_chunks
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column, PackedColumn
from shardsage.store.snapshot import Split

if TYPE_CHECKING:
    from shardsage.tasks.labels.task import LabelTask

FANOUT = 64  # for each relation. Of a past, the draws stand for all of it
_MEMORIES = (1.5, 6, 24)  # of the running means: the newer events after which one counts 1/e
_HALF_LIVES = (0.003, 0.02, 0.15)  # of the counts, as shares of the training period
_RUN_VALUES, _EDGE_VALUES = 1 << 23, 32  # at once; and what an edge takes beside its features


@dataclass(frozen=True)
class _Way:
    """One relation in one direction, as seen from a question's end."""

    number: int  # as in Block.relations
    sent: Column | None  # the neighbours' own columns
    edge_columns: slice
    is_dated: bool


@dataclass(frozen=True)
class _End:
    own: Column | None
    ways: tuple[_Way, ...]


@dataclass(frozen=True)
class Aggregates:
    hop: Hop
    ends: tuple[_End, ...]
    widest: int  # the most features that an edge brings

    @staticmethod
    def of(store: Store, config: ModelConfig, view: GraphView, types: list[str]) -> "Aggregates":
        """`config` is from `reading_relations`."""
        transforms, edges, snapshot = config.transforms, config.transforms.edges, store.snapshot
        inputs, names = model_inputs(store, transforms, view.neighbors(store)), transforms.names_in(snapshot)
        columns = {name: _own_columns(inputs, transforms, theirs) for name, theirs in names.items()}
        dated = {own.name for own in snapshot.manifest.node_types if "time" in own.attributes}

        def ways(end: str) -> Iterator[_Way]:
            for relation in snapshot.manifest.relations:
                if not (relation.messages and end in relation.stored_at):
                    continue
                other = relation.src_type if end == relation.dst_type else relation.dst_type
                if not edges:
                    yield _Way(0, columns[other], slice(0), False)
                    continue
                timed = "time" in relation.attributes or (edges.as_of and {end, other} & dated)
                places = joined(list(edge_places(edges, relation.name).values()))
                for outgoing in range(1 + ("outgoing" in relation.attributes)):
                    number = edges.number_of(relation, end) + outgoing
                    yield _Way(number, columns[other], places, bool(timed and edges.period))

        # Samplers then put a date's age among the type's own columns.
        config = config.model_copy(update={"transforms": transforms.model_copy(update={"reading": "own"})})
        hop = replace(
            training_hops(store, config, view)[0], fanout=FANOUT, replace=False, shuffle=False, schema=None
        )
        widest = (edges.width if edges else 0) + bool(hop.past) * max(
            map(transforms.width_of, transforms.types)
        )
        return Aggregates(hop, tuple(_End(columns[end], tuple(ways(end))) for end in types), widest)

    @property
    def own_columns(self) -> "Aggregates":
        """Without the neighbours."""
        return replace(self, ends=tuple(_End(end.own, ()) for end in self.ends))

    def width(self, reader: Reader, asked: Asked) -> int:
        return int(self._rows(reader, asked[:0]).shape[1])

    def runs(self, reader: Reader, asked: Asked) -> Iterator[Array]:
        """float32 [rows, columns], for one run of the questions after another."""
        edges = np.zeros(len(asked), np.int64)
        for end, nodes in zip(self.ends, asked.ends, strict=True):
            edges += self.hop.sizes(reader, nodes)[0] if end.ways else 0
        most_rows = 1 + _RUN_VALUES // self.width(reader, asked)
        runs = list(row_chunks(offsets_of(edges), most_rows, _RUN_VALUES // (_EDGE_VALUES + self.widest)))
        return (self._rows(reader, asked[run]) for run in runs or [slice(0)])

    def _rows(self, reader: Reader, asked: Asked) -> Array:
        columns = [np.zeros((len(asked), 1), np.float32) if asked.inputs is None else asked.inputs]
        for end, nodes in zip(self.ends, asked.ends, strict=True):
            columns += [self._inputs(reader, end.own, Frontier(nodes, asked.times))] if end.own else []
        if not any(end.ways for end in self.ends):
            return np.hstack(columns)
        blocks = [self._neighbors(reader, nodes, asked) for nodes in asked.ends]
        for index, (end, block) in enumerate(zip(self.ends, blocks, strict=True)):
            other = blocks[-1 - index]
            around = EdgeSet(other.targets, other.nodes, directed=True) if len(blocks) > 1 else None
            for way in end.ways:
                own = block if block.relations is None else block.where(block.relations == way.number)
                columns += [*_counts(own, way), *self._means(reader, own, way, asked)]
                columns += _of_pairs(own, way, asked.ends[-1 - index], around) if around else ()
        return np.hstack(columns, dtype=np.float32)

    def _sampler(self, column: Column) -> Sampler:
        return Sampler((self.hop,), StoredFeatures(column, np.float32), average_outer=False)

    def _inputs(self, reader: Reader, column: Column, frontier: Frontier) -> Array:
        return self._sampler(column).inputs(reader, frontier)[0]

    def _neighbors(self, reader: Reader, nodes: Array, asked: Asked) -> Block:
        """A list for each question, with node numbers and strata."""
        sampler = self._sampler(reader.keys)
        seeds, rows = sampler.frontier(nodes, asked.times)
        frontier, (block,) = sampler.expand(reader, seeds)
        block = replace(block, nodes=frontier.nodes[block.nodes])
        if block.strata is None:
            strata = np.maximum(reader.degrees(self.hop.edges, seeds.nodes) / FANOUT, 1)
            block = replace(block, strata=np.repeat(strata, block.counts))
        return block.of_targets(rows)

    def _means(self, reader: Reader, block: Block, way: _Way, asked: Asked) -> Iterator[Array]:
        sent = [] if block.edge_rows is None else [block.edge_rows[:, way.edge_columns]]
        if way.sent and self.hop.past:
            times = asked.times and Times(asked.times.before[block.targets])
            sent.append(self._inputs(reader, way.sent, Frontier(block.nodes, times)))
        elif way.sent:
            yield reader.reduce(way.sent, CSR(block.offsets, block.nodes, block.weights), "mean")
        if not (sent and (rows := np.hstack(sent)).shape[1]):
            return
        weights = np.ones(len(rows), np.float32) if block.weights is None else block.weights
        yield _mean(block, weights, rows)
        if self.hop.past and way.is_dated:  # whose lists have the oldest first
            assert block.strata is not None
            passed = np.cumsum(block.strata, dtype=np.float64)
            newer = passed[block.offsets[1:][block.targets] - 1] - passed + (block.strata - 1) / 2
            yield from (_mean(block, weights * np.exp(-newer / memory), rows) for memory in _MEMORIES)


def reading_relations(task: "LabelTask", *, dated: bool) -> ModelConfig:
    """The model's transforms, with those of the edges fitted now if it cannot tell relations or times apart."""
    assert task.model
    store, card, edges = task.store, task.model.card, task.model.card.transforms.edges
    several = sum(relation.messages for relation in store.snapshot.manifest.relations) > 1
    if (dated and not (edges and edges.as_of)) or (several and not edges):
        until = task.last_time if dated else None
        edges = fit_edge_transforms(store, task.view(Split.TRAIN), task.job, ages=True, until=until)
    changed = {
        "transforms": card.transforms.model_copy(update={"edges": edges}),
        "architecture": card.architecture.model_copy(update={"kind": "graphsage"}),  # neighbours, and no walks
    }
    return card.model_copy(update=changed)


def _own_columns(inputs: Column, transforms: Transforms, node_type: str) -> Column | None:
    """For nodes of this type alone: their share of the row that all types have."""
    if not (transforms.types[node_type] or transforms.has_degrees or node_type in transforms.identities):
        return None
    if not isinstance(inputs, PackedColumn):
        return inputs
    start, types = transforms.start_of(node_type), len(inputs.spans)
    spans = tuple((first - start, length) for first, length in transforms.spans_of(node_type))
    width = transforms.width_of(node_type)
    return PackedColumn(inputs.table, inputs.name, width, (spans,) * types, inputs.has_codes, (start,) * types)


def _mean(block: Block, weights: Array, rows: Array) -> Array:
    """[targets, columns] of the edges' rows. Zeros for a target without weight."""
    shares = (weights * CSR(block.offsets, block.nodes, weights).mean_scales()[block.targets]).astype(
        np.float32
    )
    return sparse.csr_array((shares, np.arange(len(rows)), block.offsets), (len(block), len(rows))) @ rows


def _log_count(block: Block, shares: Array | float = 1) -> Array:
    assert block.strata is not None
    return np.log1p(np.bincount(block.targets, block.strata * shares, len(block)))[:, None]


def _counts(block: Block, way: _Way) -> Iterator[Array]:
    """With times, also the recent counts, and how near the last event is: from 1, down to 0 without any."""
    yield _log_count(block)
    if way.is_dated:
        assert block.ages is not None
        ages, nearness = np.nan_to_num(block.ages, nan=np.inf, posinf=np.inf), np.zeros(len(block), np.float32)
        np.maximum.at(nearness, block.targets, 1 / (1 + ages / _HALF_LIVES[1]))
        yield nearness[:, None]
        yield from (_log_count(block, np.exp2(-ages / half_life)) for half_life in _HALF_LIVES)


def _of_pairs(block: Block, way: _Way, others: Array, around_others: EdgeSet) -> Iterator[Array]:
    """The events with the question's other end, and those with a neighbour of that end."""
    between = block.nodes == others[block.targets]
    yield _log_count(block, between)
    yield _log_count(block, around_others.has(block.targets, block.nodes))
    if block.edge_rows is not None:
        yield _mean(block, between.astype(np.float32), block.edge_rows[:, way.edge_columns])
