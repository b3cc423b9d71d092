"""The neighbours that a model reads at each hop, outward from the target."""

from shardsage.nn.card import ModelConfig
from shardsage.sampling.batch import Hop
from shardsage.sampling.neighborhoods import Walks, neighborhoods
from shardsage.sampling.thinning import thinned
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Layout


def training_hops(store: Store, config: ModelConfig, view: GraphView) -> tuple[Hop, ...]:
    architecture, edges = config.architecture, _neighbors(store, config, view)
    shuffle = architecture.aggregator == "lstm"
    return tuple(Hop(edges, fanout, architecture.replace, shuffle) for fanout in architecture.fanouts)


def inference_hops(store: Store, config: ModelConfig, view: GraphView, neighbors: str) -> tuple[Hop, ...]:
    """Validation uses these too, so that its score is that of the published rows.

    An LSTM has only ever read lists as long as the fanout, so it gets such a list, in a fixed order.
    PinSage's neighbourhoods are bounded already.
    """
    architecture = config.architecture
    if architecture.kind == "pinsage" or (neighbors == "all" and architecture.aggregator != "lstm"):
        return (Hop(_neighbors(store, config, view)),) * len(architecture.fanouts)
    return tuple(map(Hop, thinned(store, view.neighbors(store), architecture.fanouts, config.train.seed)))


def _neighbors(store: Store, config: ModelConfig, view: GraphView) -> Adjacency:
    architecture, edges = config.architecture, view.neighbors(store)
    if architecture.kind != "pinsage":
        return edges
    walks, counted = walks_of(config, store.layout)
    return neighborhoods(
        store, edges, walks, counted, architecture.neighborhood, weighted=architecture.importance
    )


def walks_of(config: ModelConfig, layout: Layout) -> tuple[Walks, range]:
    """PinSage's walks, and the parts whose nodes they count."""
    architecture = config.architecture
    counted = layout.parts_of(config.item_type) if config.item_type in layout.types else layout.parts
    return Walks(architecture.walks, architecture.walk_length, architecture.restart, config.train.seed), counted
