"""The model's input: features under transforms that are fitted once and saved with the model.

All node types share one input row, in which each type has its own columns and leaves the others zero. A node
stores only its own type's numbers, and its words as codes.
"""

from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.encoders import Dense, Encoder, Words, check_columns, fit_encoder, rows_to_fit
from shardsage.features.events import EdgeTransforms, Pace
from shardsage.features.sentences import in_part
from shardsage.job import Job
from shardsage.sampling.splits import members
from shardsage.storage.records import Record
from shardsage.store.cache import Store
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.hashing import salt
from shardsage.store.ids import by_part, rows_of
from shardsage.store.native import HALF, QUARTER, Array
from shardsage.store.packed import Packed, Spans
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, PackedColumn
from shardsage.store.snapshot import FEATURE, Snapshot, Split

DEGREE_WIDTH = 32


class Transforms(Record):
    types: dict[str, dict[str, Encoder]]
    """By node type and feature column, in input order. A type without columns has degree features."""
    edges: EdgeTransforms | None = None
    """If the layers read events."""

    @property
    def pace(self) -> Pace | None:
        return self.edges.pace if self.edges else None

    @property
    def has_degrees(self) -> bool:
        """Where layers read edges up to a time, degree features would tell of later ones, so they stay zero."""
        return not (self.edges and (self.edges.pace or self.edges.as_of))

    def width_of(self, node_type: str) -> int:
        own = sum(encoder.width for encoder in self.types[node_type].values()) or DEGREE_WIDTH
        return own + (len(self.types) > 1)  # a constant 1 tells the types apart

    @property
    def width(self) -> int:
        return sum(map(self.width_of, self.types))

    def start_of(self, node_type: str) -> int:
        return sum(map(self.width_of, list(self.types)[: list(self.types).index(node_type)]))

    @property
    def has_words(self) -> bool:
        return any(isinstance(e, Words) for encoders in self.types.values() for e in encoders.values())

    def spans_of(self, node_type: str) -> Spans:
        """Where the type's numbers stand in the input row."""
        numbers = np.ones(self.width_of(node_type), bool)
        for start, encoder in zip(self._starts(node_type), self.types[node_type].values(), strict=False):
            numbers[start : start + encoder.width] = isinstance(encoder, Dense)
        firsts, stops = np.flatnonzero(np.diff(numbers, prepend=False, append=False)).reshape(-1, 2).T
        return tuple(zip((firsts + self.start_of(node_type)).tolist(), (stops - firsts).tolist(), strict=True))

    def _starts(self, node_type: str) -> list[int]:
        return list(accumulate((encoder.width for encoder in self.types[node_type].values()), initial=0))

    def encode(self, node_type: str, nodes: pa.RecordBatch, degrees: Array | None) -> Packed:
        """From the store's feature columns, or for a type that has none from the `degrees`."""
        dense = np.zeros((len(nodes), sum(length for _, length in self.spans_of(node_type))), np.float16)
        entries, filled = [], 0
        for start, (name, encoder) in zip(self._starts(node_type), self.types[node_type].items(), strict=False):
            if isinstance(encoder, Dense):
                encoder.encode(nodes[FEATURE + name], dense, filled)
                filled += encoder.width
            else:
                rows, positions, values = encoder.entries(nodes[FEATURE + name])
                entries.append((rows, self.start_of(node_type) + start + positions, values))
        if self.has_degrees and not self.types[node_type] and degrees is not None:
            _degrees_into(degrees, dense[:, :DEGREE_WIDTH])
        if len(self.types) > 1 and not self.pace:  # there it would let ids learn popularity by heart
            dense[:, -1] = 1
        return Packed.of(dense.view(HALF), entries if self.has_words else None)

    def names_in(self, snapshot: Snapshot) -> dict[str, str]:
        """The model's name for each of a graph's node types. Refuses features that differ from the model's."""
        if self.edges:
            self.edges.check(snapshot)
        found = snapshot.manifest.node_types
        if len(found) == len(self.types) == 1:
            names = {found[0].name: next(iter(self.types))}
        else:
            names = {node_type.name: node_type.name for node_type in found}
        for node_type in found:
            if names[node_type.name] not in self.types:
                raise JobError(
                    f"The model knows no node type '{node_type.name}', only {', '.join(self.types)}."
                )
            check_columns(f"nodes.{node_type.name}", self.types[names[node_type.name]], node_type)
        return names


def fit_transforms(store: Store, splits: Column, job: Job) -> Transforms:
    """One pass over the parts draws a bounded random sample of the training nodes."""
    types: dict[str, dict[str, Encoder]] = {}
    for node_type in store.snapshot.manifest.node_types:
        types[node_type.name] = {}
        if not node_type.features:
            continue
        train = members(store, splits, node_type.name, Split.TRAIN, labelled=False)
        limit = rows_to_fit(node_type)
        rows = by_part(np.sort(train.sample(limit, salt(job.seed, "transforms"))))
        parts = list(rows) or [train.table.parts.start]
        drawn = store.map_parts("features", partial(_drawn, train.table, rows), parts)
        sample, kinds = pa.concat_batches(drawn), job.nodes[node_type.name].kinds
        types[node_type.name] = {
            name: fit_encoder(sample[FEATURE + name], node_type.forms.get(name), kinds.get(name))
            for name in node_type.features
        }
    return Transforms(types=types)


def _drawn(members: Table, rows: dict[int, Array], reader: Reader, part: int) -> pa.RecordBatch:
    nodes = as_numpy(members.read(part)["node"])[rows.get(part, slice(0))]
    return reader.layout.nodes.read(part).take(rows_of(nodes))


def model_inputs(store: Store, transforms: Transforms, edges: Adjacency) -> Column:
    """Every node's input row, in float16. Degree features count the neighbours in `edges`."""
    names = transforms.names_in(store.snapshot)
    counted = edges if transforms.has_degrees and not all(transforms.types.values()) else None
    rows = store.cached("features", partial(_inputs, transforms, names, counted)).column("row")
    if len(transforms.types) == 1 and not transforms.has_words:
        return rows
    spans = tuple(transforms.spans_of(names[name]) for name in store.layout.types)
    return PackedColumn(rows.table, rows.name, transforms.width, spans, transforms.has_words)


def _inputs(
    transforms: Transforms, names: dict[str, str], edges: Adjacency | None, reader: Reader, part: int
) -> dict[str, pa.Array]:
    layout = reader.layout
    degrees = reader.degrees(edges, layout.numbers(part)) if edges else None
    return (
        in_part(transforms, part)
        .encode(names[layout.type_of(part)], layout.nodes.read(part), degrees)
        .columns()
    )


def coarse_inputs(store: Store, inputs: Column) -> Column:
    """The rows in 8-bit floats. A mean of drawn neighbours varies far more by the draw than by rounding."""
    if isinstance(inputs, PackedColumn):  # those are short already
        return inputs
    return store.cached("coarse", partial(_coarse, inputs)).column("row")


def _coarse(inputs: Column, reader: Reader, part: int) -> dict[str, pa.Array]:
    return {"row": vectors(reader.gather(inputs, reader.layout.numbers(part), QUARTER))}


def _degrees_into(degrees: Array, out: Array) -> None:
    """log(1 + degree), and the degree spread over the two nearest of a row of half-octave buckets."""
    octaves = np.log2(1 + degrees)
    position = np.minimum(2 * octaves, DEGREE_WIDTH - 3)
    rows, bucket = np.arange(len(degrees)), position.astype(np.int64)
    out[:, 0] = octaves / 4
    out[rows, 1 + bucket] = 1 - (position - bucket)
    out[rows, 2 + bucket] = position - bucket
