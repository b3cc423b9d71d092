"""Which inputs a job's layers read, and their transforms."""

from shardsage.errors import JobError
from shardsage.features.events import fit_edge_transforms, fit_pace
from shardsage.features.sentences import with_sentences
from shardsage.features.transforms import Transforms, fit_transforms
from shardsage.job import Job
from shardsage.job.schema import SAGE_AGGREGATORS
from shardsage.nn.backend import EDGE_INPUTS, Backend
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.shard import Column


def fit_inputs(
    store: Store, splits: Column, view: GraphView, job: Job, aggregator: str, until: float | None = None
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
        raise JobError("PinSage's walks would show a dated question its future. Leave out model.kind.")
    edges = None
    if reads or until is not None:
        edges = fit_edge_transforms(store, view, job, ages="edge_feat" in reads, until=until)
    if edges and aggregator == "history":
        edges = edges.model_copy(update={"pace": fit_pace(store, view), "period": edges.period or 1.0})
    return with_sentences(fit_transforms(store, splits, job).model_copy(update={"edges": edges}), job)
