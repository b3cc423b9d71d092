"""Graphs of the reference graph's kind that are too large for memory, written part file by part file.

Node number r of n has the id r · STRIDE mod 2^⌈log2 n⌉. Ids are delta-encoded, and features are float16.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.generate import CLASSES, draw_edges

STRIDE = 2_654_435_761
FEATURES, DIM = 16, 32
TRAINING_NODES = 500_000
_NODES_PER_FILE, _EDGES_PER_FILE = 1 << 20, 1 << 22


def id_space(nodes: int) -> int:
    """Leaves room for the nodes that later nights add."""
    return 1 << int(1.3 * nodes).bit_length()


def _ids(ranks: np.ndarray, base: int) -> np.ndarray:
    return (ranks * STRIDE & id_space(base) - 1).astype(np.int32)


def _write(path: Path, columns: dict, packed: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    encoding = dict.fromkeys(packed, "DELTA_BINARY_PACKED")
    pq.write_table(
        pa.table(columns),
        path,
        row_group_size=_EDGES_PER_FILE,
        compression="none",
        use_dictionary=["split"],
        column_encoding=encoding,
    )


def _node_file(folder: Path, base: int, features: int, stop: int, start: int) -> None:
    ranks, rng = np.arange(start, min(start + _NODES_PER_FILE, stop)), np.random.default_rng(start)
    values = rng.standard_normal((len(ranks), features), np.float32)
    looks = np.random.default_rng(0).standard_normal((CLASSES, features), np.float32)
    values += looks[ranks // CLASSES % CLASSES] * np.float32(6 / np.sqrt(features))
    lots = rng.random(len(ranks)) * max(1, base / TRAINING_NODES)
    splits = np.digitize(lots, [1, 1.01, 1.05])
    columns = {
        "id": _ids(ranks, base),
        "features": pa.FixedSizeListArray.from_arrays(values.astype(np.float16).ravel(), features),
        "label": pa.array((ranks % CLASSES).astype(np.int8), mask=splits == 3),
        "split": pa.array(["train", "val", "test", None]).take(splits),
    }
    _write(folder / f"nodes/{start:012d}.parquet", columns, ["id"])


def _edge_file(folder: Path, base: int, nodes: int, stop: int, start: int) -> None:
    src, dst = draw_edges(np.random.default_rng(start), nodes, min(_EDGES_PER_FILE, stop - start))
    _write(
        folder / f"edges/{start:012d}.parquet", {"src": _ids(src, base), "dst": _ids(dst, base)}, ["src", "dst"]
    )


def write_rows(folder: Path, nodes: range, edges: range, base: int, features: int = FEATURES) -> None:
    """These nodes, and these edges among all nodes up to them, of a graph that began with `base` nodes."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_node_file, folder, base, features, nodes.stop), nodes[::_NODES_PER_FILE]))
        list(pool.map(partial(_edge_file, folder, base, nodes.stop, edges.stop), edges[::_EDGES_PER_FILE]))


def large_job(folder: Path, *, directed: bool, dim: int = DIM, **sections) -> Path:
    job = {
        "workdir": "out",
        "nodes": {"node": {"path": "nodes", "features": ["features"], "label": "label", "split": "split"}},
        "edges": {"link": {"path": "edges", "directed": directed}},
        "model": {"dim": dim, "fanouts": [10, 25], "dropout": 0},
        "train": {"epochs": 1, "batch_size": 1024},
        **sections,
    }
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"
