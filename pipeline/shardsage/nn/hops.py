"""The neighbours that a model reads at each hop, outward from the target."""

from dataclasses import replace

from shardsage.features.events import visible_events
from shardsage.nn.card import ModelConfig
from shardsage.sampling.block import Hop
from shardsage.sampling.neighborhoods import Walks, neighborhoods
from shardsage.sampling.thinning import thinned
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.snapshot import Layout

MAX_UNREDUCED = 4096  # edges of one node that inference holds for a layer whose owners cannot reduce them


def training_hops(store: Store, config: ModelConfig, view: GraphView) -> tuple[Hop, ...]:
    architecture, everything = config.architecture, _all_neighbors(store, config, view)
    return tuple(
        replace(everything, fanout=fanout, replace=architecture.replace, shuffle=architecture.traits.ordered)
        for fanout in architecture.fanouts
    )


def inference_hops(store: Store, config: ModelConfig, view: GraphView, neighbors: str) -> tuple[Hop, ...]:
    """Validation uses these too, so that its score is that of the published rows.

    An LSTM has only ever read lists as long as the fanout, so it gets such a list, in a fixed order.
    PinSage's neighbourhoods are bounded already.
    """
    architecture, everything = config.architecture, _all_neighbors(store, config, view)
    if architecture.kind == "pinsage" or (neighbors == "all" and architecture.traits.reducer):
        return (everything,) * len(architecture.fanouts)
    if neighbors == "all" and not architecture.traits.ordered:
        return (replace(everything, fanout=MAX_UNREDUCED, fixed=True),) * len(architecture.fanouts)
    if everything.events:
        return tuple(replace(everything, fanout=fanout, fixed=True) for fanout in architecture.fanouts)
    return tuple(map(Hop, thinned(store, everything.edges, architecture.fanouts, config.train.seed)))


def _all_neighbors(store: Store, config: ModelConfig, view: GraphView) -> Hop:
    if config.transforms.edges:
        lists, events = visible_events(store, view, config.transforms.edges)
        return Hop(lists, events=events)
    architecture, edges = config.architecture, view.neighbors(store)
    if architecture.kind != "pinsage":
        return Hop(edges)
    walks, counted = walks_of(config, store.layout)
    top, weighted = architecture.neighborhood, architecture.importance
    return Hop(neighborhoods(store, edges, walks, counted, top, weighted=weighted))


def walks_of(config: ModelConfig, layout: Layout) -> tuple[Walks, range]:
    """PinSage's walks, and the parts whose nodes they count."""
    architecture = config.architecture
    counted = layout.parts_of(config.item_type) if config.item_type in layout.types else layout.parts
    return Walks(architecture.walks, architecture.walk_length, architecture.restart, config.train.seed), counted
