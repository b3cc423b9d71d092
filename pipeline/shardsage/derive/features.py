"""The model's input: features under transforms that are fitted once and saved with the model.

All node types share one input row, in which each type has its own columns and leaves the others zero.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.cluster.reader import Reader
from shardsage.derive.splits import members
from shardsage.derive.store import Store, name_of
from shardsage.errors import JobError
from shardsage.graph.files import as_numpy, vectors
from shardsage.graph.hashing import salt
from shardsage.graph.native import HALF, Array, kernel, narrow
from shardsage.graph.shard import Adjacency, Column
from shardsage.graph.snapshot import FEATURE, NodeType, Snapshot, Split
from shardsage.records import Record

DEGREE_WIDTH = 32
_FIT_ROWS, _FIT_VALUES = 20_000, 1 << 24
_LINEAR_RANGE = 3.0  # beyond this many scales from the centre, values grow as a logarithm


class Scaling(Record):
    """(value − center) / scale for each element of one feature column."""

    center: list[float]
    scale: list[float]

    @staticmethod
    def fit(sample: Array) -> "Scaling":
        """Median and spread, which outliers do not move. Flags and mostly-zero elements keep their zeros."""
        sample = sample[~np.isnan(sample[:, 0])].astype(np.float64) if len(sample) else sample
        if not len(sample):
            return Scaling(center=[0.0] * sample.shape[1], scale=[1.0] * sample.shape[1])
        low, median, high = np.percentile(sample, [25, 50, 75], axis=0)
        flags = ((sample == 0) | (sample == sample.max(axis=0))).all(axis=0) & (sample == 0).any(axis=0)
        center = np.where(((sample != 0).mean(axis=0) > 0.5) & ~flags, median, 0)
        distances = np.sort(np.abs(sample - center), axis=0)
        moved = (distances > 0).sum(axis=0)
        typical = distances[len(sample) - 1 - moved // 2, np.arange(sample.shape[1])]  # median of the nonzero
        scale = np.where((center != 0) & (high > low), (high - low) / 1.349, typical)
        # An element that never varied in training is given the scale of its neighbours in the vector.
        scale[scale == 0] = np.median(scale[scale > 0]) if scale.any() else 1
        return Scaling(center=center.tolist(), scale=scale.tolist())


class Transforms(Record):
    types: dict[str, dict[str, Scaling]]
    """By node type and feature column, in input order. A type without columns has degree features."""

    def width_of(self, node_type: str) -> int:
        own = sum(len(scaling.center) for scaling in self.types[node_type].values()) or DEGREE_WIDTH
        return own + (len(self.types) > 1)  # a constant 1 tells the types apart

    @property
    def width(self) -> int:
        return sum(map(self.width_of, self.types))

    def start_of(self, node_type: str) -> int:
        return sum(map(self.width_of, list(self.types)[: list(self.types).index(node_type)]))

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


def _check_columns(node_type: NodeType, trained: Mapping[str, Scaling]) -> None:
    problems = [f"'{name}' is missing" for name in trained if name not in node_type.features]
    for name, width in node_type.features.items():
        if name not in trained:
            problems.append(f"the model was trained without '{name}'")
        elif width != len(trained[name].center):
            problems.append(f"'{name}' has {width} values where the model expects {len(trained[name].center)}")
    if problems:
        raise JobError(
            f"nodes.{node_type.name}.features do not match the model: {'; '.join(problems)}. "
            "Supply the model's features, or train a new model."
        )


def fit_transforms(store: Store, splits: Column, seed: int) -> Transforms:
    """Fit on a bounded random sample of the training nodes."""
    types: dict[str, dict[str, Scaling]] = {}
    for node_type in store.snapshot.manifest.node_types:
        types[node_type.name] = {}
        if not node_type.features:
            continue
        train = members(store, splits, node_type.name, Split.TRAIN, labelled=False)
        reader, table = store.reader(), store.layout.nodes_of(node_type.name)
        limit = min(_FIT_ROWS, _FIT_VALUES // max(node_type.features.values()))
        nodes = reader.gather(train.column("node"), train.sample(limit, salt(seed, "transforms")))
        for name in node_type.features:
            types[node_type.name][name] = Scaling.fit(reader.gather(Column(table, FEATURE + name), nodes))
    return Transforms(types=types)


def model_inputs(store: Store, transforms: Transforms, edges: Adjacency) -> Column:
    """Every node's input row, in float16. Degree features count the neighbours in `edges`."""
    names = transforms.names_in(store.snapshot)
    key = (transforms, None if all(transforms.types.values()) else name_of(edges.table))
    return store.derive("features", key, partial(_inputs, transforms, names, edges)).column("row")


def _inputs(
    transforms: Transforms, names: dict[str, str], edges: Adjacency, reader: Reader, part: int
) -> dict[str, pa.Array]:
    nodes, name = reader.layout.nodes.read(part), names[reader.layout.type_of(part)]
    out = np.zeros((len(nodes), transforms.width), np.float16)
    start = transforms.start_of(name)
    for column, scaling in transforms.types[name].items():
        center, scale = np.array(scaling.center), np.array(scaling.scale)
        _scale_into(as_numpy(nodes[FEATURE + column]), center, 1 / scale, out.view(HALF), start)
        start += len(center)
    if not transforms.types[name]:
        degrees = reader.degrees(edges, reader.layout.numbers(part))
        _degrees_into(degrees, out[:, start : start + DEGREE_WIDTH])
        start += DEGREE_WIDTH
    if len(transforms.types) > 1:
        out[:, start] = 1
    return {"row": vectors(out.view(HALF))}


@kernel
def _scale_into(values: Array, center: Array, factor: Array, out: Array, start: int) -> None:
    for i in range(len(values)):
        for j in range(len(center)):
            z = (values[i, j] - center[j]) * factor[j]
            if np.isnan(z):  # a node that only edges know
                z = 0.0
            elif abs(z) > _LINEAR_RANGE:
                z = np.sign(z) * (_LINEAR_RANGE + np.log1p(min(abs(z), 1e300) - _LINEAR_RANGE))
            out[i, start + j] = narrow(np.float32(z), out)


def _degrees_into(degrees: Array, out: Array) -> None:
    """log(1 + degree), and the degree spread over the two nearest of a row of half-octave buckets."""
    octaves = np.log2(1 + degrees)
    position = np.minimum(2 * octaves, DEGREE_WIDTH - 3)
    rows, bucket = np.arange(len(degrees)), position.astype(np.int64)
    out[:, 0] = octaves / 4
    out[rows, 1 + bucket] = 1 - (position - bucket)
    out[rows, 2 + bucket] = position - bucket
