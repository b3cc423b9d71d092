"""The demo's graph: papers whose own words say little about their topic, while their citations say much."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage.errors import JobError

TOPICS = np.array(["biology", "chemistry", "economics", "history", "physics"])
_PAPERS, _CITATIONS, _FEATURES = 5_000, 30_000, 32

JOB = """\
# Written by `shardsage demo`. Copy it, and point it at your own tables.
workdir: out
nodes:
  paper: {path: nodes.parquet, id: id, features: [words], label: topic}
edges:
  cites: {path: edges.parquet, src: src, dst: dst}
model:
  dim: 64
  backend: {backend}  # `dgl` is DGL's stock SAGEConv; `fused`, the default, computes the same faster
train:
  epochs: 10
  workers: 2  # DDP trainers
graph:
  access: remote  # shard actors do the sampling, as they do across hosts
cluster:
  gpus: 0  # PyPI's DGL has no CUDA kernels
# Without `workers` and `access`, a graph this small runs in one process and starts no Ray.
"""


def write_example(folder: str) -> Path:
    """Write the tables and the job file, unless an earlier demo did, and return the job file."""
    root = Path(folder)
    job = root / "job.yaml"
    if job.exists() and job.read_text().startswith(JOB.splitlines()[0]):
        return job
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise JobError(f"{root} holds other files. Give the demo a new or empty folder.")
    rng = np.random.default_rng(0)
    topics = np.arange(_PAPERS) % len(TOPICS)
    words = 0.25 * rng.normal(size=(len(TOPICS), _FEATURES))[topics] + rng.normal(size=(_PAPERS, _FEATURES))
    src, dst = rng.integers(_PAPERS, size=(2, _CITATIONS))
    dst = np.where(rng.random(_CITATIONS) < 0.7, dst - topics[dst] + topics[src], dst)
    ids = np.char.mod("paper-%04d", np.arange(_PAPERS))
    vectors = pa.FixedSizeListArray.from_arrays(words.astype(np.float32).ravel(), _FEATURES)
    root.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"id": ids, "words": vectors, "topic": TOPICS[topics]}), root / "nodes.parquet")
    pq.write_table(pa.table({"src": ids[src], "dst": ids[dst]}), root / "edges.parquet")
    job.write_text(JOB.replace("{backend}", "dgl" if find_spec("dgl") else "fused"))
    return job
