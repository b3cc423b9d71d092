"""How well the embeddings predict labels, or without labels how well they keep neighbours together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardsage.evaluate.published import published_rows
from shardsage.features.labels import Labels, examples, fit_labels
from shardsage.features.transforms import model_inputs
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest
from shardsage.sampling.splits import node_splits
from shardsage.sampling.views import GraphView
from shardsage.sampling.walks import Connected
from shardsage.store.cache import Store
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.snapshot import Split

MAX_ROWS = {Split.TRAIN: 20_000, Split.VAL: 100_000, Split.TEST: 100_000}
_MAX_VALUES = 1 << 25  # of one split's features, embeddings and logits
_PAIRS = 10_000


@dataclass(frozen=True)
class _Sample:
    vectors: Array
    targets: Array
    of: int


def score_labels(job: Job, store: Store, run: RunManifest, model: Model) -> dict[str, Any]:
    card, node_type = model.card, job.labelled_type
    assert node_type
    splits = node_splits(store, job.seed, inductive=job.train.inductive)
    has_head = card.labels and card.labels.node_type == card.transforms.names_in(store.snapshot)[node_type]
    if card.labels and has_head:
        labels = card.labels.model_copy(update={"node_type": node_type})
    else:
        labels = fit_labels(store, splits, node_type, job.nodes[node_type].task)
    inputs = model_inputs(store, card.transforms, GraphView(card.architecture.weighted).neighbors(store))
    tables = {split: examples(store, splits, labels, split) for split in MAX_ROWS}
    limit = _MAX_VALUES // (card.transforms.width + run.dim + labels.outputs)
    reader = store.reader()
    rows = {s: t.sample(min(limit, MAX_ROWS[s]), salt(job.seed, "evaluate")) for s, t in tables.items()}
    nodes = {split: reader.gather(tables[split].column("node"), rows[split]) for split in tables}
    # A model with its own head needs no probe, and so no training rows.
    embedded = [n[:0] if has_head and split == Split.TRAIN else n for split, n in nodes.items()]
    embeddings = np.split(
        published_rows(store, store.workdir.runs.entry(run.run), run.dim, np.concatenate(embedded)),
        np.cumsum(list(map(len, embedded))),
    )
    features = [reader.gather(inputs, own, np.float32) for own in nodes.values()]
    targets = {split: reader.gather(table.column("target"), rows[split]) for split, table in tables.items()}

    def samples(vectors: list[Array]) -> dict[Split, _Sample]:
        return {s: _Sample(own, targets[s], len(tables[s])) for s, own in zip(tables, vectors, strict=False)}

    work = [(samples(features), None), (samples(embeddings), model if has_head else None)]
    baseline, own = store.cluster.map("scoring", partial(_score_labels, labels), work)
    return {"task": labels.task, "method": "head" if has_head else "probe", **own, "features_only": baseline}


def _score_labels(labels: Labels, work: tuple[dict[Split, _Sample], Model | None]) -> dict[str, Any]:
    """By the model's head, or without one by a probe."""
    from shardsage.evaluate.probe import fit_probe
    from shardsage.evaluate.scores import label_scores

    samples, model = work
    train, val = samples[Split.TRAIN], samples[Split.VAL]
    held_out = {
        split.name.lower(): samples[split] for split in (Split.VAL, Split.TEST) if len(samples[split].targets)
    }
    predict: Callable[[Array], Array]
    if model:
        predict = partial(_by_head, model)
    elif held_out and len(train.targets):
        predict = fit_probe(labels, (train.vectors, train.targets), (val.vectors, val.targets))
    else:
        return {}
    return {
        name: label_scores(labels, predict(sample.vectors), sample.targets)
        | {"nodes": len(sample.targets), "of": sample.of}
        for name, sample in held_out.items()
    }


def _by_head(model: Model, embeddings: Array) -> Array:
    from shardsage.nn.files import load_network
    from shardsage.nn.tensors import to_tensor

    return load_network(model.folder, model.card).logits(to_tensor(embeddings)).numpy()


def score_neighbors(job: Job, store: Store, run: RunManifest, model: Model) -> dict[str, Any]:
    """On edges that the model has seen, so it shows that training worked, not that it generalises."""
    from shardsage.evaluate.scores import neighbor_auc

    edges = GraphView(model.card.architecture.weighted).neighbors(store)
    connected, inputs = Connected.find(store, edges), model_inputs(store, model.card.transforms, edges)
    if not connected.nodes:
        return {"task": "neighbors"}
    reader, rng_key = store.reader(), salt(job.seed, "evaluate")
    limit = min(_PAIRS, _MAX_VALUES // 3 // model.card.transforms.width)
    nodes = reader.gather(connected.nodes.column("node"), connected.nodes.sample(limit, rng_key))
    near = reader.step(edges, nodes, hashed(reader.gather(reader.keys, nodes), rng_key))
    triples = np.concatenate([nodes, near, np.roll(near, 1)])
    features = np.split(reader.gather(inputs, triples, np.float32), 3)
    embeddings = published_rows(store, store.workdir.runs.entry(run.run), run.dim, triples)
    scores = {"roc_auc": neighbor_auc(*np.split(embeddings, 3))}
    return {
        "task": "neighbors",
        "edges": scores | {"nodes": len(nodes), "of": len(connected.nodes)},
        "features_only": {"edges": {"roc_auc": neighbor_auc(*features)}},
    }
