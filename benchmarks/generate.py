"""The reference graph: power-law degrees, sparse ids, and classes that only the neighbours reveal.

Each node has a class and, independently, a colour; its features show only the colour. A share of the edges
join (class a, colour b) to (class b, colour a), so a node's class is its neighbours' most common colour.
"""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CLASSES = 32
TELLING_EDGES = 0.4
SKEW = 0.6  # a node's expected degree falls as rank^-SKEW
ROWS_PER_GROUP = 1 << 20


@dataclass(frozen=True)
class Shape:
    nodes: int = 1_000_000
    edges: int = 25_000_000
    features: int = 128
    string_ids: bool = False
    hub: bool = False  # one node also has an edge to every other
    seed: int = 0


def generate(folder: Path, shape: Shape) -> None:
    """Write nodes.parquet and edges.parquet, unless the folder already holds this graph."""
    stamp = folder / "shape.json"
    if stamp.exists() and json.loads(stamp.read_text()) == asdict(shape):
        return
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(shape.seed)
    ids = pa.array(rng.permutation(shape.nodes) * 1_000_003 + rng.integers(1_000_003, size=shape.nodes))
    if shape.string_ids:
        ids = ids.cast(pa.string())
    src, dst = _edges(rng, shape)
    if shape.hub:
        src, dst = src[src > 0], dst[src > 0]
        src, dst = np.append(src, np.zeros(shape.nodes - 1, int)), np.append(dst, np.arange(1, shape.nodes))
    edges = pa.table({"src": ids.take(src), "dst": ids.take(dst)})
    pq.write_table(edges, folder / "edges.parquet", row_group_size=ROWS_PER_GROUP, use_dictionary=False)

    order = rng.permutation(shape.nodes)
    features = rng.standard_normal((shape.nodes, shape.features), np.float32)
    looks = rng.standard_normal((CLASSES, shape.features), np.float32)
    features += looks[order // CLASSES % CLASSES] * np.float32(6 / np.sqrt(shape.features))
    nodes = {
        "id": ids.take(order),
        "features": pa.FixedSizeListArray.from_arrays(features.ravel(), shape.features),
        "label": order % CLASSES,
        "split": pa.array(["train"] * 20 + ["val"] + ["test"] * 5 + [None] * 74).take(
            np.arange(shape.nodes) % 100
        ),
    }
    pq.write_table(pa.table(nodes), folder / "nodes.parquet", row_group_size=1 << 16, use_dictionary=["split"])
    stamp.write_text(json.dumps(asdict(shape)))


def draw_edges(rng: np.random.Generator, nodes: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Between nodes named by their rank; a few are repeats or loops."""
    src, dst = (nodes * rng.random((2, count)) ** (1 / (1 - SKEW))).astype(np.int64)
    mirrored = dst - dst % CLASSES**2 + src % CLASSES * CLASSES + src // CLASSES % CLASSES
    return src, np.where((rng.random(count) < TELLING_EDGES) & (mirrored < nodes), mirrored, dst)


def _edges(rng: np.random.Generator, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Distinct undirected edges without loops."""
    pairs = np.empty(0, np.int64)
    while len(pairs) < shape.edges:
        count = int(1.05 * (shape.edges - len(pairs))) + 1000
        src, dst = draw_edges(rng, shape.nodes, count)
        fresh = (np.minimum(src, dst) * shape.nodes + np.maximum(src, dst))[src != dst]
        pairs = np.sort(np.concatenate([pairs, fresh]))
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return np.divmod(rng.permutation(pairs)[: shape.edges], shape.nodes)


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("nodes", "edges", "features"):
        parser.add_argument(f"--{name}", type=int, default=getattr(Shape, name))
    parser.add_argument("--string-ids", action="store_true")


def shape_of(arguments: argparse.Namespace) -> Shape:
    return Shape(arguments.nodes, arguments.edges, arguments.features, arguments.string_ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    add_shape_arguments(parser)
    arguments = parser.parse_args()
    generate(arguments.folder, shape_of(arguments))
