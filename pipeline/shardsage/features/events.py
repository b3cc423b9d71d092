"""Edges as inputs: the relation, time and features of each event that a view shows."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.encoders import Encoder, check_columns, entries_of, fit_encoder, rows_to_fit
from shardsage.features.sentences import in_part
from shardsage.job import Job
from shardsage.sampling.block import Events
from shardsage.sampling.history import Clock
from shardsage.sampling.views import GraphView, VisibleEdges, carries_messages
from shardsage.storage.records import Record
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, group_order, offsets_of, relative_weights
from shardsage.store.edges import PartEdges, StoredEdges
from shardsage.store.files import Table, as_numpy
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import HALF, Array
from shardsage.store.packed import Packed
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, PackedColumn, adjacency_columns
from shardsage.store.snapshot import FEATURE, Relation, Snapshot

_TICKS = 1 << 15
_MAX_TERMS = 512  # fewer than a node's, as a batch unpacks a row for each edge


class Pace(Record):
    """How a model's clock runs on any graph."""

    rate: float
    """The share of the events that are ticks."""
    unit: int
    """The ticks in training."""


class EdgeTransforms(Record):
    relations: dict[str, dict[str, Encoder]]
    """By relation and feature column, in input order. Each relation has its own columns of an edge's row."""
    period: float | None
    """From the first training event to the last: the unit of ages. None if the layers read no ages."""
    pace: Pace | None = None
    """If the layers read histories."""
    as_of: bool = False
    """Whether questions have times. An edge then dates from when it and both its ends were there."""

    @property
    def width(self) -> int:
        return sum(encoder.width for encoders in self.relations.values() for encoder in encoders.values())

    def number_of(self, relation: Relation, target_type: str) -> int:
        """For Block.relations. Within one type, an event's `outgoing` is still to be added."""
        return 2 * list(self.relations).index(relation.name) + (target_type != relation.dst_type)

    def entries(self, relation: str, columns: Mapping[str, pa.Array]) -> list[tuple[Array, Array, Array]]:
        """The row, position and value of each input that is not zero."""
        found, start = [], 0
        for name, encoders in self.relations.items():
            for column, encoder in encoders.items():
                if name == relation:
                    rows, positions, values = entries_of(encoder, columns[column])
                    found.append((rows, start + positions, values))
                start += encoder.width
        return found

    def check(self, snapshot: Snapshot) -> None:
        for relation in (relation for relation in snapshot.manifest.relations if relation.messages):
            if relation.name not in self.relations:
                known = ", ".join(self.relations)
                raise JobError(f"The model knows no relation '{relation.name}', only {known}. Train a new one.")
            check_columns(f"edges.{relation.name}", self.relations[relation.name], relation)


def _visible(visible: VisibleEdges, reader: Reader, part: int) -> list[tuple[StoredEdges, PartEdges, Array]]:
    """Each relation's visible events at the part, and where they stand in its file."""
    kept = [
        (stored, edges, keep & carries_messages(edges)) for stored, edges, keep in visible.read(reader, part)
    ]
    return [(stored, edges.where(keep), np.flatnonzero(keep)) for stored, edges, keep in kept]


def _features(stored: StoredEdges, part: int, places: Array) -> dict[str, pa.Array]:
    batch = stored.batch(part)
    assert batch is not None
    return {name: batch[FEATURE + name].values.take(places) for name in stored.relation.features}


def fit_edge_transforms(
    store: Store, view: GraphView, job: Job, *, ages: bool, until: float | None = None
) -> EdgeTransforms:
    """On a bounded random sample of the events that training sees: for dated questions, up to `until`."""
    visible, layout = view.resolve(store), store.layout
    node_times = None if until is None else times_of_nodes(store)
    sample = partial(_sample, visible, job.seed, node_times, np.inf if until is None else until)
    found = store.map_parts("edge features", sample, layout.parts)
    relations = {}
    for relation in (stored.relation for stored in visible.relations):
        samples = [own[relation.name] for own, _ in found if relation.name in own]
        relations[relation.name] = {
            name: fit_encoder(
                pa.concat_arrays([sample[name] for sample in samples]),
                relation.forms.get(name),
                job.edges[relation.name].kinds.get(name),
                _MAX_TERMS,
            )
            for name in relation.features
        }
    first, last = min(span[0] for _, span in found), max(span[1] for _, span in found)
    as_of, period = until is not None, last - first if first < last else 1.0
    return EdgeTransforms(
        relations=relations, period=period if as_of or (ages and first <= last) else None, as_of=as_of
    )


def _sample(
    visible: VisibleEdges, seed: int, node_times: Column | None, until: float, reader: Reader, part: int
) -> tuple[dict[str, dict[str, pa.Array]], tuple[float, float]]:
    """By relation, some events' features; and the first and last time."""
    samples, times = {}, []
    for stored, edges, places in _visible(visible, reader, part):
        known = ~((own := _times(edges, node_times)) > until)
        times.append(own[known])
        if (relation := stored.relation).features and reader.layout.type_of(part) == relation.dst_type:
            rate = rows_to_fit(relation) / max(1, relation.entries)
            turns = np.arange(len(edges)) - edges.lists.offsets[edges.lists.targets]  # tell repeats apart
            drawn = uniform(edges.keys + turns.view(np.uint64), salt(seed, "transforms")) < rate
            samples[relation.name] = _features(stored, part, places[drawn & known])
    return samples, _span(np.concatenate(times))


def _span(times: Array) -> tuple[float, float]:
    return float(np.fmin.reduce(times, initial=np.inf)), float(np.fmax.reduce(times, initial=-np.inf))


def visible_events(store: Store, view: GraphView, transforms: EdgeTransforms) -> tuple[Adjacency, Events]:
    """Each node's list of events, and the table that the lists point into."""
    transforms.check(store.snapshot)
    visible, layout = view.resolve(store), store.layout
    node_times = times_of_nodes(store) if transforms.as_of else None
    table = store.cached("events", partial(_events, visible, transforms, node_times)).table
    lists = store.cached("event-lists", partial(_event_lists, table, visible.weighted)).table
    now = 0.0
    if transforms.period:
        now = max(store.map_parts("times", partial(_last_time, table), layout.parts))
    rows = PackedColumn(table, "row", transforms.width, ((),), True) if transforms.width else None
    columns = (Column(table, name) for name in ("source", "relation", "time"))
    weight = Column(table, "weight") if visible.weighted else None
    events = Events(next(columns), next(columns), next(columns), weight, rows, now, transforms.period)
    return Adjacency(lists, Column(layout.nodes, "key"), visible.weighted), events


def times_of_nodes(store: Store) -> Column | None:
    """NaN for a node without one. None if no type has any."""
    dated = any("time" in node_type.attributes for node_type in store.snapshot.manifest.node_types)
    return store.cached("node-times", partial(_node_times)).column("time") if dated else None


def _node_times(reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.nodes.read(part)
    return {"time": nodes["time"] if "time" in nodes.schema.names else pa.array(np.full(len(nodes), np.nan))}


def _times(edges: PartEdges, node_times: Column | None) -> Array:
    if not node_times:
        return edges.times
    own = np.repeat(as_numpy(node_times.table.read(edges.part)[node_times.name]), edges.lists.counts)
    return np.fmax(edges.times, np.fmax(own, edges.reader.gather(node_times, edges.lists.nodes)))


def fit_pace(store: Store, view: GraphView) -> Pace:
    dated = [r for r in store.snapshot.manifest.relations if r.messages and "time" in r.attributes]
    rate = min(1, _TICKS / max(1, sum(relation.count for relation in dated)))
    return Pace(rate=rate, unit=max(1, len(_ticks(store, view, rate))))


def clock_of(store: Store, view: GraphView, pace: Pace) -> Clock:
    return Clock(_ticks(store, view, pace.rate), pace.unit)


def _ticks(store: Store, view: GraphView, rate: float) -> Array:
    ticks = store.cached("ticks", partial(_sampled_times, view.resolve(store), rate))
    return np.sort(store.reader().gather(ticks.column("time"), ticks.sample(len(ticks), salt("ticks"))))


def _sampled_times(visible: VisibleEdges, rate: float, reader: Reader, part: int) -> dict[str, pa.Array]:
    """An event is drawn by its ends and its time, so what came before a limit does not depend on the rest."""
    times = [np.empty(0)]
    for stored, edges, _ in _visible(visible, reader, part):
        if reader.layout.type_of(part) == stored.relation.dst_type:
            drawn = uniform(edges.keys + edges.times.view(np.uint64), salt("ticks")) < rate
            times.append(edges.times[drawn & ~np.isnan(edges.times) & (edges.columns.get("outgoing", 0) == 0)])
    return {"time": pa.array(np.concatenate(times))}


def _events(
    visible: VisibleEdges, transforms: EdgeTransforms, node_times: Column | None, reader: Reader, part: int
) -> dict[str, pa.Array]:
    """By target, relation and time."""
    found, node_type = _visible(visible, reader, part), reader.layout.type_of(part)
    pieces = [
        {
            "target": edges.lists.targets,
            "source": edges.lists.nodes,
            "relation": np.full(len(edges), transforms.number_of(stored.relation, node_type), np.int32)
            + edges.columns.get("outgoing", 0),
            "time": _times(edges, node_times),
            **({"weight": edges.weights} if visible.weighted else {}),
        }
        for stored, edges, _ in found
    ]
    joined = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    if transforms.as_of:  # which keeps the two directions apart, and whose times may be the ends'
        times = np.nan_to_num(joined["time"], nan=-np.inf)
        order = np.lexsort((times, joined["target"] * 2 * len(transforms.relations) + joined["relation"]))
    else:
        order, _ = group_order(joined["target"], len(found[0][1].lists))
    new_rows, entries = np.empty_like(order), []
    new_rows[order] = np.arange(len(order))
    for (stored, _, places), first in zip(
        found, offsets_of(np.array([len(p) for *_, p in found])), strict=False
    ):
        if stored.relation.features and len(places):
            own = in_part(transforms, part).entries(stored.relation.name, _features(stored, part, places))
            entries += [(new_rows[first + rows], positions, values) for rows, positions, values in own]
    packed = Packed.of(np.empty((len(order), 0), HALF), entries if transforms.width else None)
    return {name: pa.array(values[order]) for name, values in joined.items()} | packed.columns()


def _event_lists(events: Table, weighted: bool, reader: Reader, part: int) -> dict[str, pa.Array]:
    batch = events.read(part)
    offsets = offsets_of(np.bincount(as_numpy(batch["target"]), minlength=len(reader.layout.nodes.read(part))))
    weights = relative_weights(offsets, as_numpy(batch["weight"])) if weighted else None
    return adjacency_columns(CSR(offsets, ids.numbers(part, np.arange(len(batch))), weights))


def _last_time(events: Table, _: Reader, part: int) -> float:
    return _span(as_numpy(events.read(part)["time"]))[1]
