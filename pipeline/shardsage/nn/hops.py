"""The neighbours that a model reads at each hop, outward from the target."""

from dataclasses import replace

import numpy as np

from shardsage.features.events import clock_of, most_runs, neighbors_by_relation, times_of_nodes, visible_events
from shardsage.features.transforms import Transforms
from shardsage.nn.card import ModelConfig
from shardsage.sampling.ages import DateColumn
from shardsage.sampling.block import Hop, Past, Schema
from shardsage.sampling.history import History
from shardsage.sampling.neighborhoods import Walks, neighborhoods
from shardsage.sampling.thinning import thinned
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.ids import MISSING
from shardsage.store.shard import Column
from shardsage.store.snapshot import FEATURE, Layout

MAX_UNREDUCED = 4096  # edges in one list that inference holds for a layer whose owners cannot reduce them


def training_hops(store: Store, config: ModelConfig, view: GraphView) -> tuple[Hop, ...]:
    architecture, everything = config.architecture, _all_neighbors(store, config, view)
    return tuple(
        replace(everything, fanout=fanout, replace=architecture.replace, shuffle=architecture.traits.ordered)
        for fanout in architecture.fanouts
    )


def inference_hops(store: Store, config: ModelConfig, view: GraphView, neighbors: str) -> tuple[Hop, ...]:
    """Validation uses these too, so that its score is that of the published rows.

    An LSTM has only ever read lists as long as the fanout, so it gets such a list, in a fixed order.
    Histories, the past of a dated question and PinSage's neighbourhoods are bounded already.
    """
    architecture, everything = config.architecture, _all_neighbors(store, config, view)
    if everything.history or everything.past:
        return tuple(replace(everything, fanout=fanout, fixed=True) for fanout in architecture.fanouts)
    if architecture.kind == "pinsage" or (neighbors == "all" and architecture.traits.reducer):
        return (everything,) * len(architecture.fanouts)
    if neighbors == "all" and not architecture.traits.ordered:
        return (replace(everything, fanout=MAX_UNREDUCED, fixed=True),) * len(architecture.fanouts)
    if everything.edges.most_runs:
        return tuple(replace(everything, fanout=fanout, fixed=True) for fanout in architecture.fanouts)
    return tuple(map(Hop, thinned(store, everything.edges, architecture.fanouts, config.train.seed)))


def _all_neighbors(store: Store, config: ModelConfig, view: GraphView) -> Hop:
    if transforms := config.transforms.edges:
        schema = _schema(store, config)
        if not transforms.has_inputs:
            return Hop(neighbors_by_relation(store, view, transforms), schema=schema)
        lists, events = visible_events(store, view, transforms)
        if transforms.as_of:
            return Hop(lists, events=events, past=past_of(store, config.transforms), schema=schema)
        return Hop(lists, events=events, history=_history(store, config, view), schema=schema)
    architecture, edges = config.architecture, view.neighbors(store)
    if architecture.kind != "pinsage":
        return Hop(edges)
    walks, counted = walks_of(config, store.layout)
    top, weighted = architecture.neighborhood, architecture.importance
    return Hop(neighborhoods(store, edges, walks, counted, top, weighted=weighted))


def past_of(store: Store, transforms: Transforms) -> Past:
    assert transforms.edges and transforms.edges.period
    dates = tuple(
        DateColumn(
            Column(store.layout.nodes_of(node_type), FEATURE + column), position, transforms.edges.period
        )
        for node_type, name in transforms.names_in(store.snapshot).items()
        for column, position in transforms.dates_of(name).items()
    )
    return Past(most_runs(store), times_of_nodes(store), dates)


def _schema(store: Store, config: ModelConfig) -> Schema | None:
    transforms, layout = config.transforms, store.layout
    names, numbers = transforms.names_in(store.snapshot), {name: i for i, name in enumerate(transforms.types)}
    if not (transforms.edges and transforms.edges.senders):
        return None
    types = tuple(numbers[names[layout.type_of(part)]] for part in layout.parts)
    return Schema(types, len(transforms.edges.senders))


def _history(store: Store, config: ModelConfig, view: GraphView) -> History | None:
    transforms, layout = config.transforms, store.layout
    if not (transforms.edges and transforms.pace):
        return None
    numbers = np.full((len(layout.parts), len(transforms.edges.relations)), MISSING)
    listed = np.zeros(numbers.shape, bool)
    for relation in (relation for relation in store.snapshot.manifest.relations if relation.messages):
        for own in relation.stored_at:
            number = transforms.edges.number_of(relation, own)
            other = relation.src_type if own == relation.dst_type else relation.dst_type
            place = layout.parts_of(own), number // 2
            numbers[place], listed[place] = (
                number,
                bool(transforms.types[other]) or other in config.architecture.id_types,
            )
    roles = np.array([1 if layout.type_of(part) == config.item_type else -1 for part in layout.parts])
    return History(clock_of(store, view, transforms.pace), numbers, listed, roles)


def walks_of(config: ModelConfig, layout: Layout) -> tuple[Walks, range]:
    """PinSage's walks, and the parts whose nodes they count."""
    architecture = config.architecture
    counted = layout.parts_of(config.item_type) if config.item_type in layout.types else layout.parts
    return Walks(architecture.walks, architecture.walk_length, architecture.restart, config.train.seed), counted
