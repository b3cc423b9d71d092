"""The relation that link training predicts: its held-out edges, and its lists from either end."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.sampling.splits import CUT_SAMPLE, HELD_OUT, MIN_TO_CARVE, Holdout
from shardsage.storage.records import FileChecksum
from shardsage.store import exchange, ids
from shardsage.store.cache import Artifact, Store, name_of
from shardsage.store.csr import CSR
from shardsage.store.files import Table, as_numpy, ragged
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.pairs import Packing
from shardsage.store.reader import Reader
from shardsage.store.sending import send
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Relation, Split

MAX_HELD_OUT = 20_000  # edges for validation, and as many for testing; more would only starve training


class StoredEdges:
    """One part of a relation's table. Every array here has an element for each list entry."""

    def __init__(self, reader: Reader, table: Table, part: int) -> None:
        batch = table.read(part)
        self._reader, self.part = reader, part
        self.attributes = {name: as_numpy(batch[name]) for name in batch.schema.names[1:]}
        offsets, nodes = as_numpy(batch["neighbors"].offsets), as_numpy(batch["neighbors"])
        self.lists = CSR(offsets, nodes, self.attributes.get("weight"))

    @cached_property
    def keys(self) -> Array:
        """The same from both ends of an edge, and every night."""
        own = as_numpy(self._reader.layout.nodes.read(self.part)["key"])
        return np.repeat(own, self.lists.counts) + self._reader.gather(self._reader.keys, self.lists.nodes)

    def weighs(self, least: float | None) -> Array:
        """Whether the weight is above zero, and at least `least`."""
        weights = self.lists.weights
        return (
            np.ones(len(self.lists.nodes), bool)
            if weights is None
            else (weights > 0) & (weights >= (least or 0))
        )

    def splits(self, holdout: Holdout | None) -> Array:
        given = self.attributes.get("split", np.zeros(len(self.lists.nodes), np.uint8))
        splits = np.maximum(given, np.uint8(Split.TRAIN))
        return holdout.apply(splits, self.attributes.get("time"), self.keys) if holdout else splits


@dataclass(frozen=True)
class Links:
    relation: Relation
    holdout: Holdout | None  # of shardsage's own making
    times: tuple[float, ...] = ()  # evenly spaced quantiles of the training edges' times

    @property
    def own_test(self) -> bool:
        return bool(self.holdout and self.holdout.test_from)


@dataclass(frozen=True)
class Fold:
    """One of `count` random shares of the edges."""

    index: int
    count: int

    def covers(self, edges: StoredEdges) -> Array:
        return (uniform(edges.keys, salt("fold")) * self.count).astype(np.int64) == self.index


@dataclass(frozen=True)
class Withheld:
    """Edges that carry no messages for now: shardsage's own hold-outs from a split up, and a fold."""

    links: Links
    lowest: Split
    fold: Fold | None = None

    def covers(self, edges: StoredEdges) -> Array:
        held_out = edges.splits(self.links.holdout) >= self.lowest
        return held_out | self.fold.covers(edges) if self.fold else held_out


def find_links(store: Store, name: str, seed: int) -> Links:
    """Hold out val and test edges if the table has no split, and val edges if its split has none."""
    relation = store.snapshot.relation(name)
    look = partial(_look, store.layout.edges(name), CUT_SAMPLE / max(1, relation.entries))
    found = store.cluster.map_parts("splits", look, store.layout, store.layout.parts_of(relation.dst_type))
    counts, times, keys = zip(*found, strict=True)
    both_ends = relation.src_type == relation.dst_type and not relation.directed
    _, train, val, _ = np.sum(counts, axis=0) // (1 + both_ends)
    marked = "split" in relation.attributes
    sample_times = np.concatenate(times) if "time" in relation.attributes else None
    known = np.empty(0) if sample_times is None else sample_times[~np.isnan(sample_times)]
    quantiles = (
        tuple(np.quantile(known, np.linspace(0, 1, 33)).tolist()) if len(known) and np.ptp(known) else ()
    )
    if marked and (val or train < MIN_TO_CARVE):
        return Links(relation, None, quantiles)
    share = min(HELD_OUT, MAX_HELD_OUT / max(1, int(train)))
    holdout = Holdout.fit(seed, sample_times, np.concatenate(keys), test=not marked, share=share)
    return Links(relation, holdout, quantiles)


def _look(table: Table, rate: float, reader: Reader, part: int) -> tuple[Array, Array | None, Array]:
    """The number of edges in each split, and the times and keys of a sample of the training edges."""
    edges = StoredEdges(reader, table, part)
    splits, times = edges.splits(None), edges.attributes.get("time")
    sample = (splits == Split.TRAIN) & (uniform(edges.keys, salt("cut")) < rate)
    return (
        np.bincount(splits, minlength=len(Split)),
        None if times is None else times[sample],
        edges.keys[sample],
    )


def seen_before(store: Store, links: Links, split: Split, *, by_item: bool = False) -> Adjacency:
    earlier = [other for other in (Split.TRAIN, Split.VAL) if other < split]
    return link_lists(store, links, earlier, positive=False, by_item=by_item)


def link_lists(
    store: Store, links: Links, splits: list[Split], *, positive: bool, by_item: bool = False
) -> Adjacency:
    """Each query's items, or each item's queries, in some splits: all that it has seen, or the positives."""
    table = store.layout.edges(links.relation.name) if by_item else _by_source(store, links.relation)
    key = (name_of(table), links, splits, positive)
    derived = store.cached("links", key, partial(_link_lists, table, links, splits, positive))
    return Adjacency(derived.table, Column(store.layout.nodes, "key"))


def _chosen(edges: StoredEdges, links: Links, splits: list[Split], positive: bool) -> Array:
    chosen = np.isin(edges.splits(links.holdout), splits)
    return chosen & edges.weighs(links.relation.min_weight) if positive else chosen


def _link_lists(
    table: Table, links: Links, splits: list[Split], positive: bool, reader: Reader, part: int
) -> dict[str, pa.Array]:
    edges = StoredEdges(reader, table, part)
    lists = edges.lists.where(_chosen(edges, links, splits, positive))
    return {"neighbors": ragged(lists.offsets, lists.nodes)}


def training_pairs(store: Store, links: Links, fold: Fold | None) -> Artifact:
    """The positive training edges: `query`, `item`, and `age`: the share of edges that are newer, or 0."""
    build = partial(_training_pairs, store.layout.edges(links.relation.name), links, fold)
    return store.cached("pairs", (links, fold), build, store.layout.parts_of(links.relation.dst_type))


def _training_pairs(
    table: Table, links: Links, fold: Fold | None, reader: Reader, part: int
) -> dict[str, pa.Array]:
    edges = StoredEdges(reader, table, part)
    chosen = _chosen(edges, links, [Split.TRAIN], True)
    chosen = chosen & fold.covers(edges) if fold else chosen
    lists, ages = edges.lists.where(chosen), np.zeros(chosen.sum())
    if links.times:
        ages = np.interp(edges.attributes["time"][chosen], links.times, np.linspace(1, 0, len(links.times)))
    return {
        "query": pa.array(lists.nodes),
        "item": pa.array(ids.numbers(part, lists.targets)),
        "age": pa.array(np.nan_to_num(ages, nan=1).astype(np.float32)),
    }


def _by_source(store: Store, relation: Relation) -> Table:
    """The store lists a directed edge at its destination only, so this turns such a relation round."""
    stored, layout, packing = store.layout.edges(relation.name), store.layout, store.snapshot.packing
    if not relation.directed:
        return stored
    folder, transposed = store.folder("turning", relation.name), store.table("sources", relation.name)
    if not store.holds(transposed):
        reader, parts = store.reader(), layout.parts_of(relation.dst_type)
        task, hosts = partial(_scatter_transposed, stored, packing, reader), list(map(reader.host_of, parts))
        inbox, _ = send(store.cluster, "turning edges", folder, len(layout.parts), task, parts, hosts)
        store.fill("sources", transposed, partial(_build_transposed, packing, inbox, list(relation.attributes)))
    storage.remove(folder)
    return transposed


def _scatter_transposed(
    stored: Table, packing: Packing, reader: Reader, url: str, part: int
) -> dict[str, FileChecksum]:
    edges = StoredEdges(reader, stored, part)
    sources, targets = edges.lists.nodes, ids.numbers(part, edges.lists.targets)
    return {url: exchange.scatter_edges(url, packing, sources, targets, edges.attributes, len(stored.parts))}


def _build_transposed(
    packing: Packing, inbox: exchange.Inbox, attributes: list[str], reader: Reader, part: int
) -> dict[str, pa.Array]:
    return exchange.collect_edges(inbox, packing, part, len(reader.layout.nodes.read(part)), attributes)
