"""The model's input: features under transforms that are fitted once and saved with the model.

All node types share one input row, in which each type has its own columns and leaves the others zero. A node
stores only its own type's numbers, and its words as codes. A typed model reads no more than that.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Literal

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.encoders import (
    Dense,
    Encoder,
    Scaling,
    check_columns,
    entries_of,
    fit_encoder,
    rows_to_fit,
)
from shardsage.features.events import EdgeTransforms, Pace, last_time
from shardsage.features.sentences import in_part
from shardsage.job import Job
from shardsage.sampling.ages import age_input
from shardsage.sampling.batch import TypedColumn, model_column
from shardsage.sampling.splits import members
from shardsage.storage.records import Record
from shardsage.store.cache import Store
from shardsage.store.csr import CSR
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.hashing import salt
from shardsage.store.ids import MISSING, KeyIndex, by_part, keys_of, rows_of
from shardsage.store.native import HALF, QUARTER, Array
from shardsage.store.packed import Packed, Spans
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, Mapped, PackedColumn
from shardsage.store.snapshot import FEATURE, Snapshot, Split

Reading = Literal["shared", "own", "encoded"]

DEGREE_WIDTH = 32
_SPARSE_WIDTH, _SPARSE_SHARE = 256, 0.1
_IDENTITY = salt("identity")


class Transforms(Record):
    types: dict[str, dict[str, Encoder]]
    """By node type and feature column, in input order. A type without columns has degree features."""
    edges: EdgeTransforms | None = None
    """If the layers read relations."""
    reading: Reading = "shared"
    """How the model gets a row: with all types' columns; with only its own type's; or with only that type's
    numbers, and the codes apart, for an encoder."""
    sparse: dict[str, list[str]] = {}
    """By node type, the columns of numbers that are mostly zero, and so are stored as codes."""
    identities: dict[str, list[int]] = {}
    """For a type with few nodes, the rising hashes of their ids. Each has an input, like a category."""

    @property
    def pace(self) -> Pace | None:
        return self.edges.pace if self.edges else None

    @property
    def has_degrees(self) -> bool:
        """Where layers read edges up to a time, degree features would tell of later ones, so they stay zero."""
        return not (self.edges and (self.edges.pace or self.edges.as_of))

    def _pieces(self, node_type: str) -> list[tuple[int, bool]]:
        """The width of each piece of the type's columns, and whether it is stored as codes."""
        sparse = self.sparse.get(node_type, ())
        pieces = [
            (e.width, not isinstance(e, Dense) or name in sparse) for name, e in self.types[node_type].items()
        ]
        constant = len(self.types) > 1  # a 1 that tells the types apart
        return [
            *(pieces or [(DEGREE_WIDTH, False)]),
            (len(self.identities.get(node_type, ())), True),
            (constant, False),
        ]

    def width_of(self, node_type: str) -> int:
        return sum(width for width, _ in self._pieces(node_type))

    @property
    def width(self) -> int:
        return sum(map(self.width_of, self.types))

    @property
    def own_widths(self) -> tuple[int, ...]:
        """By node type, the columns that a typed model gets as a matrix."""
        coded = self.reading == "encoded"
        return tuple(sum(w for w, codes in self._pieces(name) if not (coded and codes)) for name in self.types)

    @property
    def model_width(self) -> int:
        """Of the matrix that the model gets."""
        return self.width if self.reading == "shared" else max(self.own_widths)

    def start_of(self, node_type: str) -> int:
        return sum(map(self.width_of, list(self.types)[: list(self.types).index(node_type)]))

    @property
    def has_codes(self) -> bool:
        return any(width and codes for name in self.types for width, codes in self._pieces(name))

    @property
    def identity_inputs(self) -> Array:
        """bool [width]: which inputs stand for a node's id."""
        each = [self._pieces(name) for name in self.types]
        flags = [index == len(pieces) - 2 for pieces in each for index in range(len(pieces))]
        return np.repeat(flags, [width for pieces in each for width, _ in pieces])

    def spans_of(self, node_type: str) -> Spans:
        """Where the type's numbers stand in the input row."""
        widths, codes = zip(*self._pieces(node_type), strict=True)
        numbers = ~np.repeat(codes, widths)
        firsts, stops = np.flatnonzero(np.diff(numbers, prepend=False, append=False)).reshape(-1, 2).T
        return tuple(zip((firsts + self.start_of(node_type)).tolist(), (stops - firsts).tolist(), strict=True))

    def own_spans_of(self, node_type: str) -> Spans:
        """The same in the row of a typed model."""
        spans = self.spans_of(node_type)
        if self.reading == "encoded":
            return ((0, sum(length for _, length in spans)),) if spans else ()
        return tuple((first - self.start_of(node_type), length) for first, length in spans)

    def dates_of(self, node_type: str) -> dict[str, int]:
        """The columns that are read as ages, and where each stands in the row that the model gets."""
        found, pieces = {}, self._pieces(node_type)
        position = self.start_of(node_type) if self.reading == "shared" else 0
        for (width, codes), (name, encoder) in zip(pieces, self.types[node_type].items(), strict=False):
            if isinstance(encoder, Scaling) and encoder.is_time and self.edges and self.edges.as_of:
                found[name] = position
            position += width * (self.reading != "encoded" or not codes)
        return found

    def encode(self, node_type: str, nodes: pa.RecordBatch, degrees: Array | None, now: float = 0) -> Packed:
        """From the store's feature columns, or for a type that has none from the `degrees`. Ages are `now`."""
        dense = np.zeros((len(nodes), sum(length for _, length in self.spans_of(node_type))), np.float16)
        entries, filled, pieces = [], 0, self._pieces(node_type)
        starts = list(accumulate((width for width, _ in pieces), initial=self.start_of(node_type)))
        for start, (_, codes), (name, encoder) in zip(
            starts, pieces, self.types[node_type].items(), strict=False
        ):
            if codes or not isinstance(encoder, Dense):
                rows, positions, values = entries_of(encoder, nodes[FEATURE + name])
                entries.append((rows, start + positions, values))
            else:
                encoder.encode(nodes[FEATURE + name], dense, filled)
                if name in self.dates_of(node_type):
                    assert self.edges and self.edges.period
                    dense[:, filled] = age_input(
                        (now - as_numpy(nodes[FEATURE + name])[:, 0]) / self.edges.period
                    )
                filled += encoder.width
        if known := self.identities.get(node_type):
            places = KeyIndex(np.array(known, np.uint64)).find(keys_of(nodes["id"], _IDENTITY))
            rows = np.flatnonzero(places != MISSING)
            entries.append((rows, starts[-3] + places[rows], np.ones(len(rows))))
        if self.has_degrees and not self.types[node_type] and degrees is not None:
            _degrees_into(degrees, dense[:, :DEGREE_WIDTH])
        if len(self.types) > 1 and not self.pace:  # there it would let ids learn popularity by heart
            dense[:, -1] = 1
        return Packed.of(dense.view(HALF), entries if self.has_codes else None)

    def for_model(self, node_type: str, rows: Packed) -> tuple[Array, CSR | None]:
        """The float32 inputs and the codes of a batch, from what `encode` gave."""
        if self.reading == "encoded":
            return Packed(rows.dense, None).unpacked(self.own_spans_of(node_type), self.model_width), rows.codes
        first = self.start_of(node_type) if self.reading == "own" else 0
        wide = rows.unpacked(self.spans_of(node_type), self.width + self.model_width)
        return np.ascontiguousarray(wide[:, first : first + self.model_width]), None

    def names_in(self, snapshot: Snapshot) -> dict[str, str]:
        """The model's name for each of a graph's node types. Refuses features that differ from the model's."""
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
        if self.edges:
            self.edges.check(snapshot, names)
        return names


def fit_transforms(store: Store, splits: Column, job: Job, until: float | None = None) -> Transforms:
    """One pass over the parts draws a bounded random sample of the training nodes that are there by `until`."""
    types: dict[str, dict[str, Encoder]] = {}
    sparse = {}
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
        if until is not None and "time" in node_type.attributes:
            sample = sample.filter(~(as_numpy(sample["time"]) > until))
        types[node_type.name] = {
            name: fit_encoder(
                sample[FEATURE + name],
                node_type.forms.get(name),
                kinds.get(name),
                quantiles=job.quantiles(node_type.features[name]),
            )
            for name in node_type.features
        }
        if found := [n for n, e in types[node_type.name].items() if _is_sparse(e, sample[FEATURE + n][:512])]:
            sparse[node_type.name] = found
    return Transforms(types=types, sparse=sparse)


def _is_sparse(encoder: Encoder, sample: pa.Array) -> bool:
    if not isinstance(encoder, Scaling) or encoder.width < _SPARSE_WIDTH:
        return False
    return len(entries_of(encoder, sample)[0]) < _SPARSE_SHARE * encoder.width * len(sample)


def identities_of(store: Store, node_type: str) -> list[int]:
    """For Transforms.identities."""
    hashes = store.map_parts("features", _identities, store.layout.parts_of(node_type))
    return np.unique(np.concatenate(hashes)).tolist()


def _identities(reader: Reader, part: int) -> Array:
    return keys_of(reader.layout.nodes.read(part)["id"], _IDENTITY)


def _drawn(members: Table, rows: dict[int, Array], reader: Reader, part: int) -> pa.RecordBatch:
    nodes = as_numpy(members.read(part)["node"])[rows.get(part, slice(0))]
    return reader.layout.nodes.read(part).take(rows_of(nodes))


def ages_at(store: Store, transforms: Transforms) -> float:
    """The time as of which stored rows hold their ages, if they have any."""
    return last_time(store) if any(map(transforms.dates_of, transforms.types)) else 0


def model_inputs(store: Store, transforms: Transforms, edges: Adjacency) -> Column:
    """Every node's input row, in float16. Degree features count the neighbours in `edges`."""
    names = transforms.names_in(store.snapshot)
    counted = edges if transforms.has_degrees and not all(transforms.types.values()) else None
    now = ages_at(store, transforms)
    rows = store.cached("features", partial(_inputs, transforms, names, counted, now)).column("row")
    if len(transforms.types) == 1 and not transforms.has_codes:
        return rows
    order = [names[name] for name in store.layout.types]
    shared = (
        rows.table,
        rows.name,
        transforms.width,
        tuple(map(transforms.spans_of, order)),
        transforms.has_codes,
    )
    if transforms.reading == "shared":
        return PackedColumn(*shared)
    spans, apart = tuple(map(transforms.own_spans_of, order)), transforms.reading == "encoded"
    own, shifts = rows, tuple(map(transforms.start_of, order))
    if set(spans) != {((0, transforms.model_width),)} or (transforms.has_codes and not apart):
        own = PackedColumn(
            rows.table, rows.name, transforms.model_width, spans, transforms.has_codes and not apart, shifts
        )
    codes = Adjacency(rows.table, Column(store.layout.nodes, "key"), column="codes")
    return TypedColumn(*shared, own=own, codes=codes if transforms.has_codes and apart else None)


def _inputs(
    transforms: Transforms,
    names: dict[str, str],
    edges: Adjacency | None,
    now: float,
    reader: Reader,
    part: int,
) -> dict[str, pa.Array]:
    layout = reader.layout
    degrees = reader.degrees(edges, layout.numbers(part)) if edges else None
    return (
        in_part(transforms, part)
        .encode(names[layout.type_of(part)], layout.nodes.read(part), degrees, now)
        .columns()
    )


def coarse_inputs(store: Store, inputs: Column) -> Column:
    """The rows in 8-bit floats. A mean of drawn neighbours varies far more by the draw than by rounding."""
    if isinstance(inputs := model_column(inputs), PackedColumn) and inputs.has_codes:  # those are short already
        return inputs
    return replace(inputs, table=store.cached("coarse", partial(_coarse, inputs.table)).table)


def _coarse(inputs: Table, _: Reader, part: int) -> dict[str, pa.Array]:
    rows = as_numpy(inputs.read(part)["row"])
    return {"row": vectors(Mapped.of({0: rows}).gather(np.arange(len(rows)), QUARTER))}


def _degrees_into(degrees: Array, out: Array) -> None:
    """log(1 + degree), and the degree spread over the two nearest of a row of half-octave buckets."""
    octaves = np.log2(1 + degrees)
    position = np.minimum(2 * octaves, DEGREE_WIDTH - 3)
    rows, bucket = np.arange(len(degrees)), position.astype(np.int64)
    out[:, 0] = octaves / 4
    out[rows, 1 + bucket] = 1 - (position - bucket)
    out[rows, 2 + bucket] = position - bucket
