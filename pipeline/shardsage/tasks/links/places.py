"""The id vectors of a model of histories: each node's place among the leading eigenvectors of the log.

They are computed, not learned, since learned ones get a log's past by heart. Places that had seen the edges
that a step predicts would earn too much trust, so a step reads those of the log up to some earlier time. All
places begin from the same random rows, and so have about the same axes, which is what features are mapped to.

A place has two pieces, which the layer weighs. The smooth one keeps only what many queries have in common,
which is all that a small catalogue can show. In the sharp one all eigenvectors count alike.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.features.events import visible_events
from shardsage.features.spectral import Projection, Spectrum
from shardsage.nn.card import ModelConfig
from shardsage.nn.hops import walks_of
from shardsage.sampling.batch import IdVectors
from shardsage.sampling.block import Events
from shardsage.sampling.history import smooth_width
from shardsage.sampling.neighborhoods import neighborhoods
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, offsets_of, relative_weights
from shardsage.store.files import as_numpy, vectors
from shardsage.store.native import Array
from shardsage.store.pairs import Packing
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, adjacency_columns
from shardsage.store.snapshot import Relation

_LENGTH_POWER = 0.5  # a place is short where few edges vouch for it
_SMOOTHNESS = 0.5
_POOLED_GAIN = 0.5
_CHUNK_NODES = 1 << 13


@dataclass(frozen=True)
class Log:
    """The events that one view shows, for one model."""

    store: Store
    config: ModelConfig
    events: Events
    weights: tuple[float, ...]  # of each relation's events

    @staticmethod
    def of(store: Store, config: ModelConfig, view: GraphView, predicted: Relation) -> "Log":
        """No relation weighs more in all than the predicted one, however many clicks go to a purchase."""
        transforms = config.transforms.edges
        assert transforms
        counts = {relation.name: relation.count for relation in store.snapshot.manifest.relations}
        weights = (min(1, predicted.count / max(1, counts.get(name, 0))) for name in transforms.relations)
        return Log(store, config, visible_events(store, view, transforms)[1], tuple(weights))

    def places(self, limit: float = np.inf) -> IdVectors:
        """From the events before the limit."""
        store, architecture = self.store, self.config.architecture
        parts = tuple(part for name in architecture.id_types for part in store.layout.parts_of(name))
        pairs = partial(_pairs, self.events, self.weights, limit, store.snapshot.packing)
        weighted = bool(self.events.weight) or min(self.weights) < 1
        edges = Adjacency(store.cached("earlier", pairs).table, Column(store.layout.nodes, "key"), weighted)
        rows = self._spectral(edges, parts)
        if architecture.kind == "pinsage":
            walks, top = walks_of(self.config, store.layout), architecture.neighborhood
            near = neighborhoods(store, edges, *walks, top, weighted=architecture.importance)
            rows = store.cached("pooled-places", partial(_pooled, rows, near)).column("row")
        return IdVectors(rows, parts, architecture.dim)

    def _spectral(self, edges: Adjacency, parts: tuple[int, ...]) -> Column:
        store, dim, seed = self.store, self.config.architecture.dim, self.config.train.seed
        item_type, smooth = self.config.item_type, smooth_width(dim)
        if not store.holds(table := store.table("places", (edges, parts, dim, seed, item_type))):
            spectrum = Spectrum.find(store, edges, max(1, dim - 1 - smooth), seed, item_type)
            firsts = {store.layout.type_of(part): part for part in parts}
            pieces = {name: _pieces(store, spectrum, part, smooth) for name, part in firsts.items()}
            store.fill("places", table, partial(_places, pieces, dim))
            spectrum.discard(store)
        return Column(table, "row")


def of_rows(store: Store, places: IdVectors, wanted: Column) -> Column:
    """For each row of a column of node numbers."""
    return store.cached("id-places", partial(_gathered, places, wanted)).column("row")


def _pairs(
    events: Events, weights: tuple[float, ...], limit: float, packing: Packing, reader: Reader, part: int
) -> dict[str, pa.Array]:
    """Each pair from before the limit once, with the largest weight of any of its events."""
    batch = events.source.table.read(part)
    rows = np.flatnonzero(~(as_numpy(batch["time"]) >= limit))  # what has no time is always there
    pairs = packing.pack(*(as_numpy(batch[name])[rows] for name in ("target", "source")))
    rows, pairs = rows[order := np.argsort(pairs)], pairs[order]
    targets, sources, relations = (as_numpy(batch[name])[rows] for name in ("target", "source", "relation"))
    each = np.array(weights)[relations // 2] * (as_numpy(batch["weight"])[rows] if events.weight else 1)
    firsts = np.flatnonzero(np.diff(pairs, prepend=~pairs[:1]))
    offsets = offsets_of(np.bincount(targets[firsts], minlength=len(reader.layout.numbers(part))))
    largest = relative_weights(offsets, np.maximum.reduceat(each, firsts))
    return adjacency_columns(CSR(offsets, sources[firsts], largest))


def _pieces(store: Store, spectrum: Spectrum, part: int, smooth: int) -> tuple[Projection, Projection]:
    """The smooth piece has the leading eigenvectors alone, on axes that their signs and order do not move."""
    width = len(values := spectrum.values)
    leading = replace(spectrum, values=(values - values[-min(smooth + 1, width)]).clip(0))
    wide = leading.projection(store, part, _SMOOTHNESS, width)
    spanning = spectrum.directions * leading.values @ spectrum.directions[:smooth].T
    left, _, right = np.linalg.svd(spanning, full_matrices=False)
    narrow = replace(wide, mixing=(wide.mixing @ left @ right).astype(np.float32))
    return narrow, spectrum.projection(store, part, 0, width)


def _places(
    pieces: dict[str, tuple[Projection, Projection]], dim: int, reader: Reader, part: int
) -> dict[str, pa.Array]:
    """The last value stays zero: the layer puts the trend there."""
    own = pieces.get(reader.layout.type_of(part), ())
    nodes = reader.layout.numbers(part)[: None if own else 0]
    out = np.zeros((len(nodes), dim), np.float32)
    for run in _runs(nodes):
        out[run, :-1] = np.hstack([piece.of(reader, nodes[run], _LENGTH_POWER) for piece in own])[:, : dim - 1]
    return {"row": vectors(out)}


def _pooled(places: Column, near: Adjacency, reader: Reader, part: int) -> dict[str, pa.Array]:
    """PinSage's share in a place: the weighted mean over the items that walks from the node visit most."""
    out = as_numpy(places.table.read(part)[places.name]).copy()
    for run in _runs(nodes := reader.layout.numbers(part)[: len(out)]):
        out[run] += _POOLED_GAIN * reader.reduce(places, reader.sample(near, nodes[run]), "mean")
    return {"row": vectors(out)}


def _gathered(places: IdVectors, wanted: Column, reader: Reader, part: int) -> dict[str, pa.Array]:
    return {"row": vectors(places.of(reader, as_numpy(wanted.table.read(part)[wanted.name])))}


def _runs(nodes: Array) -> list[slice]:
    return [slice(start, start + _CHUNK_NODES) for start in range(0, len(nodes), _CHUNK_NODES)]
