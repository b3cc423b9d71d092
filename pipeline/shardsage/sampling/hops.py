"""The neighbours that a model reads at each hop, outward from the target."""

from shardsage.derive.store import Store
from shardsage.derive.views import thinned
from shardsage.graph.shard import Adjacency
from shardsage.model.card import Design
from shardsage.sampling.batch import Hop


def training_hops(store: Store, design: Design, edges: Adjacency) -> tuple[Hop, ...]:
    architecture = design.architecture
    shuffle = architecture.aggregator == "lstm"
    return tuple(Hop(edges, fanout, architecture.replace, shuffle) for fanout in architecture.fanouts)


def inference_hops(store: Store, design: Design, edges: Adjacency, neighbors: str) -> tuple[Hop, ...]:
    """Validation uses these too, so that its score is that of the published rows.

    An LSTM has only ever read lists as long as the fanout, so it gets such a list, in a fixed order.
    """
    architecture = design.architecture
    if neighbors == "all" and architecture.aggregator != "lstm":
        return (Hop(edges),) * len(architecture.fanouts)
    return tuple(Hop(thinned(store, edges, fanout, design.recipe.seed)) for fanout in architecture.fanouts)
