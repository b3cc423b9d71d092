"""The relation that link training predicts: its held-out edges, and its lists from either end."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.sampling.splits import CUT_SAMPLE, HELD_OUT, MIN_TO_CARVE, Holdout
from shardsage.storage.records import FileChecksum
from shardsage.store import exchange, ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.edges import PartEdges, StoredEdges, merged
from shardsage.store.files import ragged
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.pairs import Packing
from shardsage.store.reader import Reader
from shardsage.store.sending import send
from shardsage.store.shard import Adjacency, Column, adjacency_columns
from shardsage.store.shuffle import EdgeShuffle
from shardsage.store.snapshot import EDGE_COLUMNS, Relation, Split

MAX_HELD_OUT = 20_000  # edges for validation, and as many for testing; more would only starve training


def splits_of(edges: PartEdges, holdout: Holdout | None) -> Array:
    """Each pair's Split: as the table marks it, or as shardsage holds it out."""
    return holdout.apply(edges.splits, edges.columns.get("time"), edges.keys) if holdout else edges.splits


@dataclass(frozen=True)
class Links:
    relation: Relation
    holdout: Holdout | None  # of shardsage's own making
    times: tuple[float, ...] = ()  # evenly spaced quantiles of the training edges' times
    marked_from: tuple[tuple[Split, float], ...] = ()  # when each marked split starts, if it follows the others

    @property
    def own_test(self) -> bool:
        return bool(self.holdout and self.holdout.test_from)

    def cutoff(self, split: Split) -> Holdout | None:
        """What divides dated edges into those before the split and the rest, if the split is by time."""
        own = self.holdout if "time" in self.relation.attributes else None
        if own and (mark := own.val_from if split == Split.VAL else own.test_from):
            return Holdout(own.seed, mark, None)
        start = dict(self.marked_from).get(split)
        return None if start is None else Holdout(0, (start, 0.0), None)

    def is_past_cutoff(self, split: Split, edges: PartEdges) -> Array:
        cutoff, training = self.cutoff(split), np.full(len(edges), Split.TRAIN, np.uint8)
        assert cutoff
        return cutoff.apply(training, edges.times, edges.keys) != Split.TRAIN


@dataclass(frozen=True)
class Fold:
    """One of `count` random shares of the pairs of nodes."""

    index: int
    count: int

    def covers(self, edges: PartEdges) -> Array:
        return (uniform(edges.keys, salt("fold")) * self.count).astype(np.int64) == self.index


def distinct_pairs(store: Store, relation: Relation) -> StoredEdges:
    """The relation with each pair once. Repeated events become one edge, as old as the first."""
    stored = StoredEdges.of(store.snapshot, relation.name)
    if not relation.events:
        return stored
    build = partial(_distinct_pairs, stored, store.snapshot.packing)
    return StoredEdges(relation, tuple(store.cached("distinct", build, t.parts).table for t in stored.tables))


def _distinct_pairs(stored: StoredEdges, packing: Packing, reader: Reader, part: int) -> dict[str, pa.Array]:
    edges = merged([stored.read(reader, part)], packing, recurring=stored.relation.recurring)
    columns = {"neighbors": edges.lists.nodes, **edges.columns}
    return {name: ragged(edges.lists.offsets, values) for name, values in columns.items()}


def find_links(store: Store, name: str, seed: int) -> Links:
    """Hold out val and test edges if the table has no split, and val edges if its split has none."""
    relation = store.snapshot.relation(name)
    look = partial(_look, distinct_pairs(store, relation), CUT_SAMPLE / max(1, relation.entries))
    found = store.map_parts("splits", look, store.layout.parts_of(relation.dst_type))
    counts, times, keys, spans = zip(*found, strict=True)
    both_ends = relation.src_type == relation.dst_type and not relation.directed
    _, train, val, _ = np.sum(counts, axis=0) // (1 + both_ends)
    marked = "split" in relation.attributes
    sample_times = np.concatenate(times) if "time" in relation.attributes else None
    known = np.empty(0) if sample_times is None else sample_times[~np.isnan(sample_times)]
    quantiles = (
        tuple(np.quantile(known, np.linspace(0, 1, 33)).tolist()) if len(known) and np.ptp(known) else ()
    )
    first, last = np.min(spans, axis=0)[0], np.max(spans, axis=0)[1]
    starts = ((split, float(first[split:].min())) for split in (Split.VAL, Split.TEST))
    marked_from = tuple((split, start) for split, start in starts if np.inf > start >= last[:split].max())
    if marked and (val or train < MIN_TO_CARVE):
        return Links(relation, None, quantiles, marked_from)
    share = min(HELD_OUT, MAX_HELD_OUT / max(1, int(train)))
    holdout = Holdout.fit(seed, sample_times, np.concatenate(keys), test=not marked, share=share)
    return Links(relation, holdout, quantiles, marked_from)


def _look(stored: StoredEdges, rate: float, reader: Reader, part: int) -> tuple[Array, Array, Array, Array]:
    """Each split's size; the times and keys of a sample of training edges; each split's first and last time."""
    edges = stored.read(reader, part)
    splits, times = edges.splits, edges.times
    sample = (splits == Split.TRAIN) & (uniform(edges.keys, salt("cut")) < rate)
    dated = [times[(splits == split) & ~np.isnan(times)] for split in Split]
    spans = [[own.min(initial=np.inf) for own in dated], [own.max(initial=-np.inf) for own in dated]]
    return np.bincount(splits, minlength=len(Split)), times[sample], edges.keys[sample], np.array(spans)


def seen_before(store: Store, links: Links, split: Split, *, by_item: bool = False) -> Adjacency:
    earlier = [other for other in (Split.TRAIN, Split.VAL) if other < split]
    return link_lists(store, links, earlier, positive=False, by_item=by_item)


def link_lists(
    store: Store, links: Links, splits: list[Split], *, positive: bool, by_item: bool = False
) -> Adjacency:
    """Each query's items, or each item's queries, in some splits: all that it has seen, or the positives."""
    stored = (distinct_pairs if by_item else by_source)(store, links.relation)
    lists = store.cached("links", partial(_link_lists, stored, links, splits, positive))
    return Adjacency(lists.table, Column(store.layout.nodes, "key"))


def _chosen(edges: PartEdges, links: Links, splits: list[Split], positive: bool) -> Array:
    chosen = np.isin(splits_of(edges, links.holdout), splits)
    return chosen & edges.weighs(links.relation.min_weight) if positive else chosen


def _link_lists(
    stored: StoredEdges, links: Links, splits: list[Split], positive: bool, reader: Reader, part: int
) -> dict[str, pa.Array]:
    edges = stored.read(reader, part)
    return adjacency_columns(edges.lists.where(_chosen(edges, links, splits, positive)))


def positive_pairs(store: Store, links: Links, split: Split, fold: Fold | None = None) -> Artifact:
    """A split's positive edges: `query`, `item`, and `age`: the share of edges that are newer, or 0."""
    build = partial(_positive_pairs, distinct_pairs(store, links.relation), links, split, fold)
    return store.cached("pairs", build, store.layout.parts_of(links.relation.dst_type))


def _positive_pairs(
    stored: StoredEdges, links: Links, split: Split, fold: Fold | None, reader: Reader, part: int
) -> dict[str, pa.Array]:
    edges = stored.read(reader, part)
    chosen = _chosen(edges, links, [split], True)
    edges = edges.where(chosen & fold.covers(edges) if fold else chosen)
    ages = np.zeros(len(edges))
    if links.times:
        ages = np.interp(edges.times, links.times, np.linspace(1, 0, len(links.times)))
    return {
        "query": pa.array(edges.lists.nodes),
        "item": pa.array(ids.numbers(part, edges.lists.targets)),
        "age": pa.array(np.nan_to_num(ages, nan=1).astype(np.float32)),
    }


def by_source(store: Store, relation: Relation) -> StoredEdges:
    """`distinct_pairs` at their sources. The store lists a directed edge at its destination only."""
    stored, layout = distinct_pairs(store, relation), store.layout
    if not relation.directed:
        return stored
    transposed = store.table("transposed", stored, layout.parts_of(relation.src_type))
    folder = store.folder("transposing", stored)
    if not store.holds(transposed):
        columns = pa.schema([(name, pa.from_numpy_dtype(EDGE_COLUMNS[name])) for name in relation.attributes])
        shuffle = EdgeShuffle(store.snapshot.packing, transposed.parts, columns, events=False)
        reader, parts = store.reader(), layout.parts_of(relation.dst_type)
        task, hosts = partial(_scatter_transposed, stored, shuffle, reader), list(map(reader.host_of, parts))
        with store.workdir.lease.holding("store"):  # a training and an evaluation may both come here
            inbox, _ = send(
                store.executor,
                store.workdir,
                "transposing edges",
                folder,
                len(shuffle.parts),
                task,
                parts,
                hosts,
            )
            store.fill("sources", transposed, partial(_build_transposed, shuffle, inbox))
            store.workdir.clear(folder)
    return StoredEdges(relation, (transposed,))


def _scatter_transposed(
    stored: StoredEdges, shuffle: EdgeShuffle, reader: Reader, url: str, part: int
) -> dict[str, FileChecksum]:
    edges = stored.read(reader, part)
    columns = {field.name: pa.array(edges.columns[field.name], field.type) for field in shuffle.columns}
    return {url: shuffle.scatter(url, edges.lists.nodes, ids.numbers(part, edges.lists.targets), columns)}


def _build_transposed(
    shuffle: EdgeShuffle, inbox: exchange.Inbox, reader: Reader, part: int
) -> dict[str, pa.Array]:
    return shuffle.collect(inbox, part, len(reader.layout.nodes.read(part)))
