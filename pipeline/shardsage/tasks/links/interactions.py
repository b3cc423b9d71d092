"""What a baseline may know before a split: the pairs that the model could read or learn from, and no others."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.sampling.links import Links, by_source, distinct_pairs, splits_of
from shardsage.sampling.views import GraphView, VisibleEdges, carries_messages
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.edges import PartEdges, StoredEdges, merged
from shardsage.store.files import vectors
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import Split

HALF_LIVES = (np.inf, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002)  # as shares of the log's pairs
MAX_PAIRS = 4_000_000  # of the sample, and at most about as many again of the queries
_LONGEST = (100, 1_000)  # the bounds of the number of pairs that one node brings
_TICKS = 4_096


@dataclass(frozen=True)
class Interactions:
    """The pairs as one of their ends lists them, in all relations."""

    links: Links
    visible: VisibleEdges
    other_type: str
    unread: StoredEdges | None  # the predicted pairs, if this end gets no messages along them
    learned: Split  # the highest split of those that the model knows

    @staticmethod
    def before(store: Store, links: Links, split: Split, view: GraphView, *, by_item: bool) -> "Interactions":
        relation, unread = links.relation, None
        if relation.directed or not relation.messages:
            unread = (distinct_pairs if by_item else by_source)(store, relation)
        other_type = relation.src_type if by_item else relation.dst_type
        learned = Split(split - 1) if relation.messages else Split.TRAIN
        return Interactions(links, view.resolve(store), other_type, unread, learned)

    def read(self, reader: Reader, part: int) -> PartEdges:
        """Each pair once, with its newest time. It weighs 1 if it is of the predicted kind, and otherwise 0."""
        target, pieces = self.links.relation, []
        for stored, edges, keep in self.visible.read(reader, part):
            pieces.append((edges, keep, stored.relation.name == target.name and not self.unread))
        if self.unread:
            edges = self.unread.read(reader, part)
            pieces.append((edges, splits_of(edges, self.links.holdout) <= self.learned, True))
        low, high = ids.bounds_of(reader.layout.parts_of(self.other_type))
        kept = []
        for edges, keep, is_target in pieces:
            columns = {"time": -edges.times, "weight": 1.0 * is_target * edges.weighs(target.min_weight)}
            fits = (low <= edges.lists.nodes) & (edges.lists.nodes < high)
            kept.append(replace(edges, columns=columns).where(keep & carries_messages(edges) & fits))
        pairs = merged(kept, self.visible.packing)  # which keeps the least time
        return replace(pairs, columns={"time": -pairs.times, "weight": pairs.weights})


@dataclass(frozen=True)
class Log:
    """All pairs of some nodes, less the oldest of a node that has very many."""

    owners: Array  # int64 [pairs]: node numbers
    items: Array
    times: Array
    liked: Array  # bool [pairs]: whether of the predicted kind
    share: float  # of all nodes that are here by chance

    @staticmethod
    def draw(store: Store, interactions: Interactions, queries: Array) -> "Log":
        """The queries' pairs, and those of a bounded random sample of the others.

        Where items are themselves the queries, nodes of every type tell which of them go together.
        """
        target = interactions.links.relation
        parts = (
            store.layout.parts if target.src_type == target.dst_type else store.layout.parts_of(target.src_type)
        )
        relations = store.snapshot.manifest.relations
        pairs = sum(own.entries for own in relations if target.dst_type in (own.src_type, own.dst_type))
        share, longest = (
            min(1, MAX_PAIRS / max(1, pairs)),
            int(np.clip(2 * MAX_PAIRS // len(queries), *_LONGEST)),
        )
        found = store.map_parts("baselines", partial(_draw, interactions, queries, share, longest), parts)
        owners, items, times, liked = map(np.concatenate, zip(*found, strict=True))
        return Log(owners, items, times, liked, share)

    @property
    def ticks(self) -> Array:
        """Rising times that cut the log into even shares. Empty without times."""
        known = np.sort(self.times[~np.isnan(self.times)])
        return known[:: -len(known) // _TICKS or 1][::-1].copy()


def _draw(
    interactions: Interactions, queries: Array, share: float, longest: int, reader: Reader, part: int
) -> tuple[Array, Array, Array, Array]:
    nodes, pairs = reader.layout.numbers(part), interactions.read(reader, part)
    drawn = (uniform(reader.gather(reader.keys, nodes), salt("baselines")) < share) | np.isin(nodes, queries)
    pairs = pairs.where(drawn[pairs.lists.targets])
    rows = pairs.lists.targets
    newest = np.lexsort((-pairs.times, rows))[np.arange(len(rows)) - pairs.lists.offsets[rows] < longest]
    return nodes[rows[newest]], pairs.lists.nodes[newest], pairs.times[newest], pairs.weights[newest] > 0


def ages_of(times: Array, ticks: Array) -> Array:
    """The share of the log that is newer, which no unit or stray date upsets. Without a time, all of it."""
    newer = 1 - np.searchsorted(ticks, times, side="right") / max(1, len(ticks))
    return np.where(np.isnan(times), 1, newer)


def popularity(store: Store, interactions: Interactions, ticks: Array) -> Column:
    """float32 [2 · half-lives] for each item: its pairs of the predicted kind at each decay, then all pairs."""
    parts = store.layout.parts_of(interactions.links.relation.dst_type)
    return store.cached("popularity", partial(_popularity, interactions, ticks), parts).column("counts")


def _popularity(interactions: Interactions, ticks: Array, reader: Reader, part: int) -> dict[str, pa.Array]:
    pairs = interactions.read(reader, part)
    rows, ages = pairs.lists.targets, ages_of(pairs.times, ticks)
    counts = np.empty((len(pairs.lists), 2, len(HALF_LIVES)), np.float32)
    for i, half_life in enumerate(HALF_LIVES):
        decayed = np.exp2(-ages / half_life)
        for j, weights in enumerate((decayed * pairs.weights, decayed)):
            counts[:, j, i] = np.bincount(rows, weights, len(counts))
    return {"counts": vectors(counts.reshape(len(counts), 2 * len(HALF_LIVES)))}
