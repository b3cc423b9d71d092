"""What the report shows, from counts and bounded samples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from shardsage import progress, storage, summary
from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.nn.card import Model, ModelCard
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import first_rows, unit_length
from shardsage.report.charts import HEIGHT, WIDTH, Chart, Points, chart
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.edges import StoredEdges
from shardsage.store.files import as_numpy
from shardsage.store.ids import numbers
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.tables.display import displayed

_SAMPLE_VALUES = 1 << 22
_MAPPED, _COLOURS, _EXAMPLES, _NEIGHBORS = 1_500, 9, 6, 5
_OCTAVES = 42


@dataclass(frozen=True)
class _Example:
    name: str
    neighbors: list[tuple[str, float]]


@dataclass(frozen=True)
class _Explained:
    label: str  # empty if the job has only a node type's own
    curve: Chart | None
    contributions: dict[str, Any] | None


def write_report(
    job: Job, store: Store, run: RunManifest, scores: dict[str, Any] | None, seconds: dict[str, float]
) -> dict[str, Any]:
    """Returns the page's URL, and the id of a node worth asking `similar` about."""
    model = Model.find(store.workdir.models.entry(run.model))
    shown = job.labelled_type or (
        job.end_types(job.target_relation)[1] if job.target_relation else job.node_types[0]
    )
    sample = first_rows(store.workdir, run, shown, max(_MAPPED, _SAMPLE_VALUES // run.dim))
    # Display names would have a nightly run read the whole node table again, so only evaluated runs get them.
    ids, examples = _examples(job if scores else None, store, shown, sample)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        run=run,
        card=model and model.card,
        tables=list(summary.score_tables(scores)) if scores else [],
        notes=scores.get("notes", []) if scores else [],
        explained=list(_explained(scores)) if scores else [],
        shown_score=summary.shown,
        charts=[*(_curves(model.card) if model else ()), _degrees(store), _map(shown, sample[:_MAPPED])],
        shown=shown,
        sampled=len(sample),
        examples=examples,
        seconds=seconds,
        width=WIDTH,
        height=HEIGHT,
    )
    storage.write_bytes(url := store.workdir.report(run.run), page.encode(), flush=False)
    return {"report": url, "example": ids[0]}


def _explained(scores: dict[str, Any]) -> Iterator[_Explained]:
    for label, own in scores.get("labels", {"": scores}).items():
        curve = None
        if found := own.get("precision_recall"):
            series = {name.replace("_", " "): (found["recall"], y) for name, y in found["precision"].items()}
            curve = chart(f"Precision by recall, {'test' if 'test' in own else 'val'} split", series, "recall")
        if curve or "contributions" in own:
            yield _Explained(label, curve, own.get("contributions"))


def _curves(card: ModelCard) -> list[Chart]:
    if not card.history:
        return []
    epochs = [epoch.epoch for epoch in card.history]
    names = [name for name in card.history[-1].validation if name in card.history[0].validation]
    validation = {name: (epochs, [epoch.validation[name] for epoch in card.history]) for name in names}
    losses: dict[str, Points] = {"training": (epochs, [epoch.loss for epoch in card.history])}
    losses |= {"validation": validation.pop("loss")} if "loss" in validation else {}
    return [
        chart("Loss", losses, "epoch"),
        *(chart(f"Validation {n}", {n: v}, "epoch") for n, v in validation.items()),
    ]


def _degrees(store: Store) -> Chart:
    layout, relations = store.layout, GraphView(False).resolve(store).relations
    counts = np.array(store.map_parts("degrees", partial(_count_degrees, relations), layout.parts))
    series: dict[str, Points] = {}
    for name in layout.types:
        total = counts[layout.parts_of(name)].sum(axis=0)
        octaves = np.flatnonzero(total)
        series[f"{name} ({total[0]:,} isolated)"] = (octaves * np.log10(2), np.log10(total[octaves]))
    return chart("Nodes by degree", series, "1 + degree, in doublings", log=True)


def _count_degrees(relations: tuple[StoredEdges, ...], reader: Reader, part: int) -> Array:
    degrees = sum(stored.degrees(reader, reader.layout.numbers(part)) for stored in relations)
    return np.bincount(np.log2(1 + degrees).astype(np.int64), minlength=_OCTAVES)


def _map(node_type: str, sample: pa.RecordBatch) -> Chart:
    vectors = as_numpy(sample["embedding"]).astype(np.float32)
    vectors -= vectors.mean(axis=0)
    axes = np.random.default_rng(0).normal(size=(vectors.shape[1], 2))
    for _ in range(30):  # the two leading principal components, by subspace iteration
        axes = np.linalg.qr(vectors.T @ (vectors @ axes.astype(np.float32)))[0]
    places = np.pad(vectors @ axes, ((0, 0), (0, 2 - axes.shape[1])))
    groups = np.full(len(sample), node_type, object)
    if "prediction" in sample.schema.names and not pa.types.is_nested(kind := sample["prediction"].type):
        labels = np.array([f"predicted {value}" for value in sample["prediction"].to_pylist()], object)
        common = [label for label, _ in Counter(labels).most_common(_COLOURS)]
        groups = groups if pa.types.is_floating(kind) else np.where(np.isin(labels, common), labels, "other")
    series = {name: tuple(places[groups == name].T) for name in sorted(set(groups))}
    return chart(f"{len(sample):,} {node_type} embeddings, by principal components", series, style="dots")


def _examples(
    job: Job | None, store: Store, node_type: str, sample: pa.RecordBatch
) -> tuple[list[Any], list[_Example]]:
    """Well-connected nodes, which a reader is likeliest to know."""
    sizes = np.array(store.snapshot.node_type(node_type).rows)
    parts = np.repeat(
        store.layout.parts_of(node_type), np.diff(np.minimum(sizes.cumsum(), len(sample)), prepend=0)
    )
    nodes = numbers(parts, np.arange(len(parts)) - np.searchsorted(parts, parts))
    reader, relations = store.reader(), store.snapshot.manifest.relations
    degrees = sum(StoredEdges.of(store.snapshot, r.name).degrees(reader, nodes) for r in relations)
    vectors, chosen = (
        unit_length(as_numpy(sample["embedding"]).astype(np.float32)),
        np.argsort(-degrees, kind="stable")[:_EXAMPLES],
    )
    scores = vectors[chosen] @ vectors.T
    scores[np.arange(len(chosen)), chosen] = -np.inf
    nearest = np.argsort(-scores, axis=1)[:, : min(_NEIGHBORS, len(sample) - 1)]
    ids = {row: sample["id"][row].as_py() for row in [*chosen.tolist(), *nearest.ravel().tolist()]}
    try:
        titles = displayed(job, node_type, list(ids.values())) if job else {}
    except JobError as error:  # the run is published by now
        progress.say(f"The report shows ids alone: {error}")
        titles = {}
    names = {row: f"{titles[own]} ({own})" if titles.get(own) else str(own) for row, own in ids.items()}
    return [ids[row] for row in chosen.tolist()], [
        _Example(names[row], [(names[other], float(scores[i, other])) for other in nearest[i].tolist()])
        for i, row in enumerate(chosen.tolist())
    ]
