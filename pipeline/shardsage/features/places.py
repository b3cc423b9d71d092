"""Where each feature column stands among a model's inputs."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np

from shardsage.features.encoders import Encoder
from shardsage.features.events import EdgeTransforms
from shardsage.features.transforms import Transforms
from shardsage.store.native import Array


def places_of(encoders: Mapping[str, Encoder], start: int = 0) -> dict[str, slice]:
    bounds = accumulate((encoder.width for encoder in encoders.values()), initial=start)
    return {name: slice(*own) for name, own in zip(encoders, pairwise(bounds), strict=True)}


def node_places(transforms: Transforms, node_type: str) -> dict[str, slice]:
    """In the row that all types share."""
    return places_of(transforms.types[node_type], transforms.start_of(node_type))


def model_places(transforms: Transforms, node_type: str, places: slice) -> Array:
    """From the shared row to the matrix that the model gets, which may lack what is stored as codes."""
    wanted = np.arange(places.start, places.stop)
    if transforms.reading != "encoded":
        return wanted - transforms.start_of(node_type) * (transforms.reading == "own")
    numbers = [first + i for first, length in transforms.spans_of(node_type) for i in range(length)]
    return np.flatnonzero(np.isin(numbers, wanted))


def edge_places(edges: EdgeTransforms, relation: str) -> dict[str, slice]:
    """In Block.edge_rows."""
    index = list(edges.relations).index(relation := edges.name_of(relation))
    earlier = [] if edges.senders else list(edges.relations.values())[:index]
    return places_of(edges.relations[relation], sum(e.width for own in earlier for e in own.values()))


def joined(places: list[slice]) -> slice:
    """Of neighbouring columns."""
    return slice(places[0].start, places[-1].stop) if places else slice(0)
