"""Training on a graph of three node types: beside stock DGL and PyG, and as its relations grow in number.

A user's class is the commonest colour among its neighbours in the first relation. The others are noise.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import measure
from benchmarks.generate import CLASSES, ROWS_PER_GROUP, SKEW, TELLING_EDGES

TYPES = {"user": (0.6, 128), "item": (0.3, 64), "shop": (0.1, 32)}  # share of the nodes, features
ENDS = (("user", "item"), ("item", "shop"), ("user", "shop"))  # relations take turns among them


def generate(folder: Path, nodes: int, edges: int, relations: int) -> dict:
    """`edges` in each relation. Returns the job's `nodes` and `edges`. Ids are row numbers."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rng, job = np.random.default_rng(0), {"nodes": {}, "edges": {}}
    counts = {name: int(share * nodes) // CLASSES * CLASSES for name, (share, _) in TYPES.items()}
    shuffled = {name: rng.permutation(count) for name, count in counts.items()}  # so that hubs lie scattered
    for name, (_, width) in TYPES.items():
        colours = np.argsort(shuffled[name]) % CLASSES
        features = rng.standard_normal((counts[name], width), np.float32)
        table = {"id": np.arange(counts[name])}
        job["nodes"][name] = {"path": f"{name}.parquet", "features": ["features"]}
        if name == "user":
            splits = pa.array(["train"] * 33 + ["val"] + ["test"] * 5 + [None] * 61)
            table |= {"label": colours, "split": splits.take(table["id"] % 100)}
            job["nodes"][name] |= {"label": "label", "split": "split"}
        else:
            features += rng.standard_normal((CLASSES, width), np.float32)[colours] * np.float32(6 / width**0.5)
        table["features"] = pa.FixedSizeListArray.from_arrays(features.ravel(), width)
        pq.write_table(pa.table(table), folder / f"{name}.parquet", row_group_size=1 << 16)
    for index in range(relations):
        ends, name = ENDS[index % len(ENDS)], f"r{index:02d}"
        src, dst = ((counts[end] * rng.random(edges) ** (1 / (1 - SKEW))).astype(np.int64) for end in ends)
        if not index:
            dst = np.where(rng.random(edges) < TELLING_EDGES, dst - dst % CLASSES + src % CLASSES, dst)
        src, dst = np.divmod(np.unique(src * nodes + dst), nodes)
        table = pa.table({"src": shuffled[ends[0]][src], "dst": shuffled[ends[1]][dst]})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=ROWS_PER_GROUP, use_dictionary=False)
        job["edges"][name] = {"path": f"{name}.parquet", "src_type": ends[0], "dst_type": ends[1]}
    return job


def beside_peers(folder: Path, arguments: argparse.Namespace) -> None:
    tables = generate(folder, arguments.nodes, arguments.edges // 4, 4)
    job = measure.reference_job(
        folder, train={"max_steps": arguments.steps, "workers": os.cpu_count()}, **tables
    )
    measure.training_beside_peers(job, "benchmarks.typed_peer", "accuracy", arguments.repeats)


def by_relations(folder: Path, arguments: argparse.Namespace) -> None:
    """With default settings. Each relation adds as many edges, unless they share the `same_edges`."""
    measure.print_header("relations", "training, µs a seed", "embedding, s", "peak memory, GB", "test accuracy")
    for relations in (3, 9, 30):
        tables = generate(
            folder, arguments.nodes, arguments.edges // (relations if arguments.same_edges else 30), relations
        )
        job = {"workdir": "out", "train": {"max_steps": arguments.steps}, **tables}
        (path := folder / "job.json").write_text(json.dumps(job))
        runs = [measure.ours("run", path) for _ in range(arguments.repeats)]
        keys = "train.examples_per_second", "embed.seconds", "whole.memory", "evaluate.test.accuracy"
        speed, seconds, memory, accuracy = (measure.middle(runs, key) for key in keys)
        measure.print_row(relations, f"{1e6 / speed:.0f}", f"{seconds:.1f}", f"{memory:.2f}", f"{accuracy:.3f}")


TABLES = {"peers": beside_peers, "relations": by_relations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--edges", type=int, default=25_000_000, help="in all relations of the largest graph")
    parser.add_argument("--same-edges", action="store_true", help="as many for any number of relations")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3, help="report the median of this many runs")
    arguments = parser.parse_args()
    TABLES[arguments.table](measure.SCRATCH / "typed", arguments)


if __name__ == "__main__":
    main()
