"""Edges as inputs: the relation, time and features of each event that a view shows."""

from collections import Counter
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
from shardsage.store.shard import Adjacency, Column, PackedColumn, adjacency_columns, columns_by_relation
from shardsage.store.snapshot import FEATURE, Relation, Snapshot

_TICKS = 1 << 15
_WIDEST_DENSE = 32  # inputs of an event, which then take one cache line where codes would take two
_MAX_TERMS = 512  # fewer than a node's, as a batch unpacks a row for each edge


class Pace(Record):
    """How a model's clock runs on any graph."""

    rate: float
    """The share of the events that are ticks."""
    unit: int
    """The ticks in training."""


class EdgeTransforms(Record):
    relations: dict[str, dict[str, Encoder]]
    """By relation and feature column, in input order. Unless the model is typed, each has its own columns."""
    period: float | None
    """From the first training event to the last: the unit of ages. None if the layers read no ages."""
    pace: Pace | None = None
    """If the layers read histories."""
    as_of: bool = False
    """Whether questions have times. An edge then dates from when it and both its ends were there."""
    senders: list[str | None] = []
    """For a typed model, the source type under each number of Block.relations, if any edge can have that."""

    @property
    def width(self) -> int:
        widths = [sum(encoder.width for encoder in own.values()) for own in self.relations.values()]
        return max(widths) if self.senders else sum(widths)

    @property
    def has_inputs(self) -> bool:
        """Whether layers read more of an edge than its ends, its relation and its weight."""
        return bool(self.width or self.period)

    def name_of(self, relation: str) -> str:
        """The model's. A graph's only relation may have any name."""
        return next(iter(self.relations)) if len(self.relations) == 1 else relation

    def number_of(self, relation: Relation, target_type: str) -> int:
        """For Block.relations. Within one type, an event's `outgoing` is still to be added."""
        return 2 * list(self.relations).index(self.name_of(relation.name)) + (target_type != relation.dst_type)

    def entries(self, relation: str, columns: Mapping[str, pa.Array]) -> list[tuple[Array, Array, Array]]:
        """The row, position and value of each input that is not zero."""
        found, start, relation = [], 0, self.name_of(relation)
        for name, encoders in self.relations.items():
            start = 0 if self.senders else start
            for column, encoder in encoders.items():
                if name == relation:
                    rows, positions, values = entries_of(encoder, columns[column])
                    found.append((rows, start + positions, values))
                start += encoder.width
        return found

    def check(self, snapshot: Snapshot, types: Mapping[str, str]) -> None:
        """`types` has the model's name for each node type."""
        found = [relation for relation in snapshot.manifest.relations if relation.messages]
        for relation in found:
            if (
                name := self.name_of(relation.name) if len(found) == 1 else relation.name
            ) not in self.relations:
                known = ", ".join(self.relations)
                raise JobError(f"The model knows no relation '{name}', only {known}. Train a new one.")
            check_columns(f"edges.{relation.name}", self.relations[name], relation)
            trained = self.senders[2 * list(self.relations).index(name) :]
            if any(
                own and types[own] != theirs for own, theirs in zip(senders_of(relation), trained, strict=False)
            ):
                raise JobError(
                    f"edges.{relation.name} leads between other node types, or in other directions, than when "
                    "the model was trained. Restore its settings, or train a new model."
                )


def senders_of(relation: Relation) -> tuple[str, str | None]:
    """The type that sends along the relation, and the one that sends against it, if that can be told apart."""
    backward = not relation.directed and (relation.recurring or "outgoing" in relation.attributes)
    return relation.src_type, relation.dst_type if backward else None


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
    if not (ages or job.has_edge_features) and until is None:
        return EdgeTransforms(relations={stored.relation.name: {} for stored in visible.relations}, period=None)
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
                quantiles=job.quantiles(relation.features[name]),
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
    visible, layout = view.resolve(store), store.layout
    node_times = times_of_nodes(store) if transforms.as_of else None
    table = store.cached("events", partial(_events, visible, transforms, node_times)).table
    runs = 0 if transforms.pace or transforms.as_of else most_runs(store)  # those search the events by time
    lists = store.cached("event-lists", partial(_event_lists, table, visible.weighted, bool(runs))).table
    now = 0.0
    if transforms.period:
        now = max(store.map_parts("times", partial(_last_time, table), layout.parts))
    rows = Column(table, "row") if transforms.width else None
    if transforms.width > _WIDEST_DENSE:
        rows = PackedColumn(table, "row", transforms.width, ((),), True)
    columns = (Column(table, name) for name in ("source", "relation", "time"))
    weight = Column(table, "weight") if visible.weighted else None
    events = Events(next(columns), next(columns), next(columns), weight, rows, now, transforms.period)
    return Adjacency(lists, Column(layout.nodes, "key"), visible.weighted, most_runs=runs), events


def neighbors_by_relation(store: Store, view: GraphView, transforms: EdgeTransforms) -> Adjacency:
    """In place of `visible_events`, where edges have no inputs: each event's source."""
    visible, keys = view.resolve(store), Column(store.layout.nodes, "key")
    table = store.cached("relations", partial(_by_relation, visible, transforms)).table
    return Adjacency(table, keys, visible.weighted, most_runs=most_runs(store))


def most_runs(store: Store) -> int:
    """The most relations that one node has, each direction apart."""
    relations = [relation for relation in store.snapshot.manifest.relations if relation.messages]
    return max(
        Counter(end for relation in relations for end in (relation.src_type, relation.dst_type)).values()
    )


def times_of_nodes(store: Store) -> Column | None:
    """NaN for a node without one. None if no type has any."""
    dated = any("time" in node_type.attributes for node_type in store.snapshot.manifest.node_types)
    return store.cached("node-times", partial(_node_times)).column("time") if dated else None


def _node_times(reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.nodes.read(part)
    return {"time": nodes["time"] if "time" in nodes.schema.names else pa.array(np.full(len(nodes), np.nan))}


def last_time(store: Store) -> float:
    """Of any node or edge; 0 if none has one."""
    relations = [
        StoredEdges.of(store.snapshot, relation.name) for relation in store.snapshot.manifest.relations
    ]
    last = max(store.map_parts("times", partial(_last_stored_time, relations), store.layout.parts))
    return last if np.isfinite(last) else 0


def _last_stored_time(relations: list[StoredEdges], reader: Reader, part: int) -> float:
    batches = [reader.layout.nodes.read(part), *(stored.batch(part) for stored in relations)]
    times = [as_numpy(batch["time"]) for batch in batches if batch is not None and "time" in batch.schema.names]
    return max((_span(own)[1] for own in times), default=-np.inf)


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


def _joined(
    found: list[tuple[StoredEdges, PartEdges, Array]], transforms: EdgeTransforms, *, weighted: bool
) -> dict[str, Array]:
    """The events of one part, relation after relation."""
    pieces = [
        {
            "target": edges.lists.targets,
            "source": edges.lists.nodes,
            "relation": np.full(len(edges), number, np.int32) + edges.columns.get("outgoing", 0),
            **({"weight": edges.weights} if weighted else {}),
        }
        for stored, edges, _ in found
        for number in [transforms.number_of(stored.relation, edges.reader.layout.type_of(edges.part))]
    ]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _into_runs(joined: dict[str, Array], transforms: EdgeTransforms, nodes: int) -> tuple[Array, Array]:
    """The order by target and by relation's number, and each target's first place in it."""
    by_relation, _ = group_order(joined["relation"], 2 * len(transforms.relations))
    by_target, offsets = group_order(joined["target"][by_relation], nodes)
    return by_relation[by_target], offsets


def _by_relation(
    visible: VisibleEdges, transforms: EdgeTransforms, reader: Reader, part: int
) -> dict[str, pa.Array]:
    joined = _joined(found := _visible(visible, reader, part), transforms, weighted=visible.weighted)
    order, offsets = _into_runs(joined, transforms, len(found[0][1].lists))
    lists = CSR(offsets, joined["source"], joined.get("weight")).take(offsets, order)
    return columns_by_relation(lists, joined["relation"][order])


def _events(
    visible: VisibleEdges, transforms: EdgeTransforms, node_times: Column | None, reader: Reader, part: int
) -> dict[str, pa.Array]:
    """By target, relation and time. Only histories mix a relation's two directions."""
    joined = _joined(found := _visible(visible, reader, part), transforms, weighted=visible.weighted)
    joined["time"] = np.concatenate([_times(edges, node_times) for _, edges, _ in found])
    if transforms.as_of:  # whose times may be the ends'
        times = np.nan_to_num(joined["time"], nan=-np.inf)
        order = np.lexsort((times, joined["target"] * 2 * len(transforms.relations) + joined["relation"]))
    elif transforms.pace:
        order, _ = group_order(joined["target"], len(found[0][1].lists))
    else:
        order, _ = _into_runs(joined, transforms, len(found[0][1].lists))
    new_rows, entries = np.empty_like(order), []
    new_rows[order] = np.arange(len(order))
    for (stored, _, places), first in zip(
        found, offsets_of(np.array([len(p) for *_, p in found])), strict=False
    ):
        if stored.relation.features and len(places):
            own = in_part(transforms, part).entries(stored.relation.name, _features(stored, part, places))
            entries += [(new_rows[first + rows], positions, values) for rows, positions, values in own]
    if transforms.width > _WIDEST_DENSE:
        packed = Packed.of(np.empty((len(order), 0), HALF), entries)
    else:
        dense = np.zeros((len(order), transforms.width), np.float16)
        for rows, positions, values in entries:
            dense[rows, positions] = values
        packed = Packed(dense.view(HALF), None)
    return {name: pa.array(values[order]) for name, values in joined.items()} | packed.columns()


def _event_lists(
    events: Table, weighted: bool, by_relation: bool, reader: Reader, part: int
) -> dict[str, pa.Array]:
    batch = events.read(part)
    offsets = offsets_of(np.bincount(as_numpy(batch["target"]), minlength=len(reader.layout.nodes.read(part))))
    rows, weights = ids.numbers(part, np.arange(len(batch))), as_numpy(batch["weight"]) if weighted else None
    if by_relation:
        return columns_by_relation(CSR(offsets, rows, weights), as_numpy(batch["relation"]))
    return adjacency_columns(
        CSR(offsets, rows, None if weights is None else relative_weights(offsets, weights))
    )


def _last_time(events: Table, _: Reader, part: int) -> float:
    return _span(as_numpy(events.read(part)["time"]))[1]
