"""The neighbours that a model reads at each hop, outward from the target."""

from shardsage.derive.store import Store
from shardsage.derive.views import thinned
from shardsage.graph.shard import Adjacency
from shardsage.graph.snapshot import Layout
from shardsage.model.card import Design
from shardsage.sampling.batch import Hop
from shardsage.sampling.neighborhoods import Walks, neighborhoods


def training_hops(store: Store, design: Design, edges: Adjacency) -> tuple[Hop, ...]:
    architecture, edges = design.architecture, _neighbors(store, design, edges)
    shuffle = architecture.aggregator == "lstm"
    return tuple(Hop(edges, fanout, architecture.replace, shuffle) for fanout in architecture.fanouts)


def inference_hops(store: Store, design: Design, edges: Adjacency, neighbors: str) -> tuple[Hop, ...]:
    """Validation uses these too, so that its score is that of the published rows.

    An LSTM has only ever read lists as long as the fanout, so it gets such a list, in a fixed order.
    PinSage's neighbourhoods are bounded already.
    """
    architecture = design.architecture
    if architecture.kind == "pinsage" or (neighbors == "all" and architecture.aggregator != "lstm"):
        return (Hop(_neighbors(store, design, edges)),) * len(architecture.fanouts)
    return tuple(map(Hop, thinned(store, edges, architecture.fanouts, design.recipe.seed)))


def _neighbors(store: Store, design: Design, edges: Adjacency) -> Adjacency:
    architecture = design.architecture
    if architecture.kind != "pinsage":
        return edges
    walks, counted = walks_of(design, store.layout)
    return neighborhoods(
        store, edges, walks, counted, architecture.neighborhood, weighted=architecture.importance
    )


def walks_of(design: Design, layout: Layout) -> tuple[Walks, range]:
    """PinSage's walks, and the parts whose nodes they count."""
    architecture = design.architecture
    counted = layout.parts_of(design.item_type) if design.item_type in layout.types else layout.parts
    return Walks(
        architecture.walks, architecture.walk_length, architecture.restart, design.recipe.seed
    ), counted
