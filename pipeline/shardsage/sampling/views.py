"""The graph as one reader may see it. Every guard that keeps held-out data from a model is here."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.sampling.links import Fold, Links, by_source, distinct_pairs, splits_of
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, relative_weights
from shardsage.store.edges import PartEdges, StoredEdges, merged
from shardsage.store.files import as_numpy
from shardsage.store.native import Array
from shardsage.store.pairs import Packing
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, adjacency_columns
from shardsage.store.snapshot import Relation, Split


@dataclass(frozen=True)
class Withheld:
    """What a model must not see while the links of the split `lowest`, or a higher one, are to be predicted.

    That is everything from the split's cut-off on, in all relations; a held-out pair in any relation between
    its ends, either way round, unless it is dated before the held-out edge; and the pairs of a `fold`.
    """

    links: Links
    lowest: Split
    fold: Fold | None = None

    def joins_same_types(self, relation: Relation) -> bool:
        target = self.links.relation
        return {relation.src_type, relation.dst_type} == {target.src_type, target.dst_type}

    def echoes_in(self, relation: Relation) -> bool:
        """Whether a held-out pair can stand in the relation as an entry other than the held-out one."""
        if relation.name != self.links.relation.name:
            return self.joins_same_types(relation)
        return relation.events or (relation.directed and relation.src_type == relation.dst_type)

    def touches(self, relation: Relation) -> bool:
        if not (self.links.holdout or self.fold or "split" in self.links.relation.attributes):
            return False
        if relation.name == self.links.relation.name and not (self.links.holdout or self.fold):
            return self.echoes_in(relation)  # its marked edges carry no message in any view
        dated = "time" in relation.attributes and bool(self.links.cutoff(self.lowest))
        return dated or self.joins_same_types(relation)

    def covers(
        self, relation: Relation, edges: PartEdges, held_out: PartEdges | None, packing: Packing
    ) -> Array:
        """`held_out` has the held-out pairs at the same nodes, if any can echo here."""
        covered, links = np.zeros(len(edges), bool), self.links
        if relation.name == links.relation.name and not relation.events:
            covered |= splits_of(edges, links.holdout) >= self.lowest
        if "time" in relation.attributes and links.cutoff(self.lowest):
            covered |= links.is_past_cutoff(self.lowest, edges)
        if self.fold and self.joins_same_types(relation):
            covered |= self.fold.covers(edges)
        if held_out and self.echoes_in(relation):
            pairs, wanted = (packing.pack(e.lists.targets, e.lists.nodes) for e in (held_out, edges))
            places = np.minimum(np.searchsorted(pairs, wanted), len(pairs) - 1)
            covered |= (pairs[places] == wanted) & ~(edges.times < held_out.times[places])
        return covered


@dataclass(frozen=True)
class WithheldPairs:
    """The pairs of a fold in every relation, or with `others` all but those."""

    fold: Fold
    others: bool = False

    def touches(self, _: Relation) -> bool:
        return True

    def covers(self, _: Relation, edges: PartEdges, *__: object) -> Array:
        return self.fold.covers(edges) != self.others


@dataclass(frozen=True)
class HiddenNodes:
    """The nodes of the split `lowest` or a higher one."""

    splits: Column
    lowest: Split

    def covers(self, edges: PartEdges) -> Array:
        own = as_numpy(self.splits.table.read(edges.part)[self.splits.name])
        theirs = edges.reader.gather(self.splits, edges.lists.nodes)
        return np.maximum(np.repeat(own, edges.lists.counts), theirs) >= self.lowest


@dataclass(frozen=True)
class GraphView:
    """The edges that carry messages: all but those marked val or test, of weight zero, or hidden here.

    `GraphView(weighted)` is what published embeddings see.
    """

    weighted: bool
    hidden: HiddenNodes | None = None
    withheld: Withheld | WithheldPairs | None = None

    def neighbors(self, store: Store) -> Adjacency:
        """Each node's distinct neighbours, over all relations, in key order."""
        visible, keys = self.resolve(store), Column(store.layout.nodes, "key")
        first, *others = visible.relations
        altered = (
            others or visible.hidden or visible.withheld or first.relation.attributes or first.relation.events
        )
        if not altered and len(first.tables) == len(store.layout.types):
            return Adjacency(store.layout.edges(first.relation.name), keys)
        return Adjacency(store.cached("neighbors", partial(_neighbors, visible)).table, keys, visible.weighted)

    def resolve(self, store: Store) -> "VisibleEdges":
        """Settings that make no difference to this graph are dropped, so equal views share their tables."""
        relations = [relation for relation in store.snapshot.manifest.relations if relation.messages]
        withheld = self.withheld if self.withheld and any(map(self.withheld.touches, relations)) else None
        targets: tuple[StoredEdges, ...] = ()
        if isinstance(withheld, Withheld) and any(map(withheld.echoes_in, relations)):
            target = withheld.links.relation
            targets = (distinct_pairs(store, target), *([by_source(store, target)] * target.directed))
        return VisibleEdges(
            relations=tuple(StoredEdges.of(store.snapshot, relation.name) for relation in relations),
            weighted=self.weighted and any("weight" in relation.attributes for relation in relations),
            hidden=self.hidden,
            withheld=withheld,
            targets=targets,
            packing=store.snapshot.packing,
        )


@dataclass(frozen=True)
class VisibleEdges:
    """A view of one graph, as a task reads it."""

    relations: tuple[StoredEdges, ...]
    weighted: bool
    hidden: HiddenNodes | None
    withheld: Withheld | WithheldPairs | None
    targets: tuple[StoredEdges, ...]  # the predicted pairs from both ends, if other entries can repeat them
    packing: Packing

    def read(self, reader: Reader, part: int) -> list[tuple[StoredEdges, PartEdges, Array]]:
        """Each relation's entries at the part, and which of them are neither hidden nor withheld."""
        found, held_out = [], self._held_out(reader, part)
        for stored in self.relations:
            edges = stored.read(reader, part)
            keep = np.ones(len(edges), bool)
            if self.hidden:
                keep &= ~self.hidden.covers(edges)
            if self.withheld and self.withheld.touches(stored.relation):
                keep &= ~self.withheld.covers(stored.relation, edges, held_out, self.packing)
            found.append((stored, edges, keep))
        return found

    def _held_out(self, reader: Reader, part: int) -> PartEdges | None:
        if not (isinstance(self.withheld, Withheld) and self.targets):
            return None
        holdout, lowest = self.withheld.links.holdout, self.withheld.lowest
        pieces = [stored.read(reader, part) for stored in self.targets]
        return merged([edges.where(splits_of(edges, holdout) >= lowest) for edges in pieces], self.packing)


def carries_messages(edges: PartEdges) -> Array:
    return edges.weighs() & (edges.splits == Split.TRAIN)


def _neighbors(visible: VisibleEdges, reader: Reader, part: int) -> dict[str, pa.Array]:
    kept = []
    for stored, edges, keep in visible.read(reader, part):
        if stored.relation.events:  # within one type, a pair counts as held out if any of its events is
            keep &= carries_messages(edges) | (not stored.relation.recurring)
            edges = merged([edges.where(keep)], visible.packing)
            keep = np.ones(len(edges), bool)
        kept.append(edges.where(keep & carries_messages(edges)))
    present = [edges for edges in kept if len(edges)] or kept[:1]
    edges = merged(present, visible.packing) if len(present) > 1 else present[0]
    offsets, nodes = edges.lists.offsets, edges.lists.nodes
    return adjacency_columns(
        CSR(offsets, nodes, relative_weights(offsets, edges.weights) if visible.weighted else None)
    )
