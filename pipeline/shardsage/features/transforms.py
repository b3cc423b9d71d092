"""The model's input: features under transforms that are fitted once and saved with the model.

All node types share one input row, in which each type has its own columns and leaves the others zero.
"""

from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.encoders import Scaling, WordKind, Words
from shardsage.job import Job
from shardsage.sampling.splits import members
from shardsage.storage.records import Record
from shardsage.store.cache import Store
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.hashing import salt
from shardsage.store.ids import ROW_MASK, by_part
from shardsage.store.native import HALF, QUARTER, Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import FEATURE, NodeType, Snapshot, Split

DEGREE_WIDTH = 32
_FIT_ROWS, _FIT_VALUES = 20_000, 1 << 24

Encoder = Scaling | Words


class Transforms(Record):
    types: dict[str, dict[str, Encoder]]
    """By node type and feature column, in input order. A type without columns has degree features."""

    def width_of(self, node_type: str) -> int:
        own = sum(encoder.width for encoder in self.types[node_type].values()) or DEGREE_WIDTH
        return own + (len(self.types) > 1)  # a constant 1 tells the types apart

    @property
    def width(self) -> int:
        return sum(map(self.width_of, self.types))

    def start_of(self, node_type: str) -> int:
        return sum(map(self.width_of, list(self.types)[: list(self.types).index(node_type)]))

    def encode(self, node_type: str, nodes: pa.RecordBatch, degrees: Array | None) -> Array:
        """HALF [nodes, width], from the store's feature columns."""
        out, start = np.zeros((len(nodes), self.width), np.float16), self.start_of(node_type)
        for column, encoder in self.types[node_type].items():
            encoder.encode(nodes[FEATURE + column], out, start)
            start += encoder.width
        if not self.types[node_type] and degrees is not None:
            _degrees_into(degrees, out[:, start : start + DEGREE_WIDTH])
            start += DEGREE_WIDTH
        if len(self.types) > 1:
            out[:, start] = 1
        return out.view(HALF)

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
            _check_columns(node_type, self.types[names[node_type.name]])
        return names


def _check_columns(node_type: NodeType, trained: Mapping[str, Encoder]) -> None:
    problems = [f"'{name}' is missing" for name in trained if name not in node_type.features]
    for name, width in node_type.features.items():
        if name not in trained:
            problems.append(f"the model was trained without '{name}'")
        elif not (encoder := trained[name]).reads(holds := node_type.forms.get(name, "numbers")):
            problems.append(f"'{name}' holds {holds}, unlike in training (`kinds` settles how text is read)")
        elif isinstance(encoder, Scaling) and width != len(encoder.center):
            problems.append(f"'{name}' has {width} values where the model expects {len(encoder.center)}")
    if problems:
        raise JobError(
            f"nodes.{node_type.name}.features do not match the model: {'; '.join(problems)}. "
            "Supply the model's features, or train a new model."
        )


def fit_transforms(store: Store, splits: Column, job: Job) -> Transforms:
    """One pass over the parts draws a bounded random sample of the training nodes."""
    types: dict[str, dict[str, Encoder]] = {}
    for node_type in store.snapshot.manifest.node_types:
        types[node_type.name] = {}
        if not node_type.features:
            continue
        train = members(store, splits, node_type.name, Split.TRAIN, labelled=False)
        limit = min(_FIT_ROWS, _FIT_VALUES // sum(node_type.features.values()))
        rows = by_part(np.sort(train.sample(limit, salt(job.seed, "transforms"))))
        parts = list(rows) or [train.table.parts.start]
        drawn = store.cluster.map_parts("features", partial(_drawn, train.table, rows), store.layout, parts)
        sample, kinds = pa.concat_batches(drawn), job.nodes[node_type.name].kinds
        for name in node_type.features:
            column, holds = sample[FEATURE + name], node_type.forms.get(name)
            if holds == "words":
                types[node_type.name][name] = Words.fit(column, cast(WordKind | None, kinds.get(name)))
            else:
                types[node_type.name][name] = Scaling.fit(column, is_time=holds == "time")
    return Transforms(types=types)


def _drawn(members: Table, rows: dict[int, Array], reader: Reader, part: int) -> pa.RecordBatch:
    nodes = as_numpy(members.read(part)["node"])[rows.get(part, slice(0))]
    return reader.layout.nodes.read(part).take(nodes & ROW_MASK)


def model_inputs(store: Store, transforms: Transforms, edges: Adjacency) -> Column:
    """Every node's input row, in float16. Degree features count the neighbours in `edges`."""
    names = transforms.names_in(store.snapshot)
    counted = None if all(transforms.types.values()) else edges
    return store.cached("features", partial(_inputs, transforms, names, counted)).column("row")


def _inputs(
    transforms: Transforms, names: dict[str, str], edges: Adjacency | None, reader: Reader, part: int
) -> dict[str, pa.Array]:
    layout = reader.layout
    degrees = reader.degrees(edges, layout.numbers(part)) if edges else None
    return {"row": vectors(transforms.encode(names[layout.type_of(part)], layout.nodes.read(part), degrees))}


def coarse_inputs(store: Store, inputs: Column) -> Column:
    """The rows in 8-bit floats. A mean of drawn neighbours varies far more by the draw than by rounding."""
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
