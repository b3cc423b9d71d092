"""Which inputs a job's layers read, and their transforms."""

import math
from collections.abc import Collection

from shardsage.errors import JobError
from shardsage.features.events import fit_edge_transforms, fit_pace, senders_of
from shardsage.features.sentences import with_sentences
from shardsage.features.transforms import Transforms, fit_transforms, identities_of
from shardsage.job import Job
from shardsage.job.schema import SAGE_AGGREGATORS
from shardsage.nn.architecture import Architecture
from shardsage.nn.backend import EDGE_INPUTS, Backend
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.shard import Column

MAX_IDENTITIES = 256
_WIDEST_UNENCODED = 1024


def is_typed(job: Job, aggregator: str, *, wanted: bool) -> bool:
    """Whether the layers have weights for each relation and node type. `wanted` is the task's default."""
    if job.model.layer or job.model.kind == "pinsage" or aggregator in ("gcn", "history"):
        return False
    return aggregator not in SAGE_AGGREGATORS or (wanted if job.model.typed is None else job.model.typed)


def fit_inputs(
    store: Store,
    splits: Column,
    view: GraphView,
    job: Job,
    aggregator: str,
    until: float | None = None,
    *,
    typed: bool = False,
) -> Transforms:
    """On the training nodes of `splits`, and the edges of training's view.

    Where questions have times, `until` is that of the last one in training.
    """
    layer = Backend.of(job).layer
    reads = layer.inputs if layer else () if aggregator in SAGE_AGGREGATORS else EDGE_INPUTS
    if layer and job.has_edge_features and "edge_feat" not in reads:
        raise JobError(f"The job has edge features, but the forward method of {layer.name} takes no edge_feat.")
    if layer and reads and job.model.kind == "pinsage":
        raise JobError(
            f"{layer.name} takes {reads[0]}, but PinSage's neighbours come from walks, not from edges."
        )
    if until is not None and job.model.kind == "pinsage":
        raise JobError(
            "PinSage's walks would show a question its future, or a pair its own edge. Leave out model.kind."
        )
    if aggregator == "recency" and until is None:  # its lists are in time order, even if no question has a time
        until = math.inf
    edges = None
    if reads or typed or until is not None:
        edges = fit_edge_transforms(store, view, job, ages="edge_feat" in reads, until=until)
    if edges and aggregator == "history":
        edges = edges.model_copy(update={"pace": fit_pace(store, view), "period": edges.period or 1.0})
    transforms = with_sentences(
        fit_transforms(store, splits, job, until).model_copy(update={"edges": edges}), job
    )
    if not (transforms.edges and typed):
        return transforms
    edges = transforms.edges
    senders = [sender for name in edges.relations for sender in senders_of(store.snapshot.relation(name))]
    changed = {"edges": edges.model_copy(update={"senders": senders}), "reading": "own"}
    return transforms.model_copy(update=changed)


def with_identities(store: Store, transforms: Transforms, types: Collection[str]) -> Transforms:
    """Of these types, one with few nodes, such as venues or countries, becomes a category of its neighbours."""
    few = [name for name in types if store.snapshot.node_type(name).count <= MAX_IDENTITIES]
    return transforms.model_copy(update={"identities": {name: identities_of(store, name) for name in few}})


def fitted_to(transforms: Transforms, architecture: Architecture) -> tuple[Transforms, Architecture]:
    """Settles how a typed model reads its inputs.

    Without encoders, the first layer's weights read each type's columns, and owners average the outer hop. That
    works only for a mean or a sum, and wide rows of words are better left as codes. `recency` takes plain means
    of narrow rows too, if another layer follows.
    """
    if not (transforms.edges and transforms.edges.senders):
        return transforms, architecture.model_copy(update={"typed": False, "encoder": False})
    per_edge = transforms.edges.has_inputs and architecture.aggregator not in SAGE_AGGREGATORS
    architecture = architecture.model_copy(update={"typed": True, "edge_messages": per_edge})
    is_wide = transforms.has_codes and transforms.model_width > _WIDEST_UNENCODED
    is_linear = architecture.averages or (
        architecture.aggregator == "recency"
        and len(architecture.fanouts) > 1
        and transforms.model_width <= 2 * architecture.dim
    )
    encoder = architecture.encoder or bool(architecture.id_types) or is_wide or not is_linear
    return (
        transforms.model_copy(update={"reading": "encoded" if encoder else "own"}),
        architecture.model_copy(update={"encoder": encoder}),
    )
