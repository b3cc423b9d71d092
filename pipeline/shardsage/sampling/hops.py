"""The neighbours that a model reads at each hop, outward from the target."""

from shardsage.derive.store import Store
from shardsage.derive.views import thinned
from shardsage.graph.shard import Adjacency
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
    return tuple(Hop(thinned(store, edges, fanout, design.recipe.seed)) for fanout in architecture.fanouts)


def _neighbors(store: Store, design: Design, edges: Adjacency) -> Adjacency:
    architecture, layout = design.architecture, store.layout
    if architecture.kind != "pinsage":
        return edges
    counted = layout.parts_of(design.item_type) if design.item_type in layout.types else layout.parts
    walks = Walks(architecture.walks, architecture.walk_length, architecture.restart, design.recipe.seed)
    return neighborhoods(
        store, edges, walks, counted, architecture.neighborhood, weighted=architecture.importance
    )
