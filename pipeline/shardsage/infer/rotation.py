"""Retraining keeps the space: a new model's output is rotated onto the run that LATEST names.

One orthogonal matrix serves all node types, so no inner product, length or ranking changes.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from shardsage import progress, storage
from shardsage.errors import DamagedError
from shardsage.infer.only import find_nodes
from shardsage.infer.passes import Batches, Inference
from shardsage.job import Job
from shardsage.nn.card import WEIGHTS, Model, ModelCard
from shardsage.nn.hops import training_hops
from shardsage.publish.checks import ENOUGH_NODES, SAMPLED_NODES
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import first_rows, unit_length
from shardsage.publish.stage import settings_of
from shardsage.store.cache import Store
from shardsage.store.files import as_numpy
from shardsage.store.ids import MISSING
from shardsage.store.native import Array
from shardsage.store.reader import Reader

_FEWEST_ANCHORS, _ANCHORS_PER_VALUE = 4096, 16
_RELUCTANCE = 1e-4  # to turn at all, as a share of the strongest evidence


def keep_space(job: Job, store: Store, model: Model) -> ModelCard:
    """Add the rotation to a model that nobody has used yet. Returns the card to write for it."""
    card, latest = model.card, RunManifest.whole(store.workdir, store.workdir.runs.current())
    if job.train.keep_space is False or not latest or latest.settings == settings_of(job, card):
        return card
    if latest.dim != card.architecture.dim:
        return _unrotated(
            card, f"the run {latest.run} has another width; model.dim: {latest.dim} would keep it"
        )
    try:
        nodes, targets = _anchors(store, latest)
    except DamagedError:
        return _unrotated(card, f"the run {latest.run} is damaged")
    if len(nodes) < ENOUGH_NODES:
        return _unrotated(
            card, f"fewer than {ENOUGH_NODES} sampled nodes of the run {latest.run} are still there"
        )
    inference, reader = Inference(job, store, model), store.reader()
    work = inference.batches
    if work.sampler.cost(reader, nodes, card.batch_limits) is None:  # the noise of sampling averages out
        hops = training_hops(store, inference.model.card, inference.view)
        work = replace(work, sampler=replace(work.sampler, hops=hops))
    task = partial(_rotated_weights, work, reader, nodes)
    (weights,) = store.executor.map("rotating", task, [targets], gpu=work.engine.gpu)
    store.workdir.lease.check()
    with storage.writing(f"{model.folder}/{WEIGHTS}") as path:
        Path(path).write_bytes(weights)
        storage.flush(path)
        checksum = storage.checksum(path)
    return card.model_copy(update={"weights_checksum": checksum, "rotated_onto": latest.run})


def _unrotated(card: ModelCard, reason: str) -> ModelCard:
    progress.say(f"The new model starts a new vector space, since {reason}")
    return card


def _anchors(store: Store, run: RunManifest) -> tuple[Array, Array]:
    """A sample of the run's nodes that are still in the graph, and their published vectors.

    Where a type has enough nodes, it leaves out those by which the next run will be judged.
    """
    each = -(-max(_FEWEST_ANCHORS, _ANCHORS_PER_VALUE * run.dim) // len(run.id_types))
    reader, nodes, targets = store.reader(), [np.empty(0, np.int64)], [np.empty((0, run.dim), np.float32)]
    for name in (name for name in run.id_types if name in store.layout.types):
        rows = first_rows(store.workdir, run, name, SAMPLED_NODES + each)
        found = find_nodes(store.snapshot, reader, name, rows["id"])[0]
        kept = np.flatnonzero(found != MISSING)[-each:]
        nodes.append(found[kept])
        targets.append(as_numpy(rows["embedding"])[kept])
    return np.concatenate(nodes), np.concatenate(targets)


def _rotated_weights(work: Batches, reader: Reader, nodes: Array, targets: Array) -> bytes:
    from shardsage.infer.layers import embedded
    from shardsage.nn.files import rotated_weights

    model = work.engine.model
    vectors = np.concatenate([rows for _, rows, *_ in embedded(work, reader, nodes)])
    turned = slice(-1 if model.card.architecture.reads_history else None)  # the trend stays the last value
    rotation = np.eye(vectors.shape[1], dtype=np.float32)
    rotation[turned, turned] = procrustes(vectors[:, turned], targets[:, turned])
    return rotated_weights(model.folder, model.card, rotation)


def procrustes(vectors: Array, targets: Array) -> Array:
    """The orthogonal R with the greatest sum of cosines between the rows of `vectors @ R` and `targets`.

    Directions in which the rows say nothing are turned as little as possible, not at rounding's whim.
    """
    evidence = unit_length(vectors).T.astype(np.float64) @ unit_length(targets)
    scale = np.linalg.norm(evidence, 2) or 1
    left, _, right = np.linalg.svd(evidence / scale + _RELUCTANCE * np.eye(len(evidence)))
    return left @ right
