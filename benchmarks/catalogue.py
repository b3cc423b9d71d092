"""A catalogue of millions of items without features, each with its own learned vector: time and memory.

There is a user for every five items. Each item is bought twice and the popular ones more often, mostly by
users of its own taste. Only the length of training is not the default.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file
from shardsage.nn.card import Model

from benchmarks.generate import SKEW
from benchmarks.measure import SCRATCH, print_header, print_row, run

TASTES, OWN_TASTE = 100, 0.9
_ITEMS_PER_FILE = 1 << 20


def write_purchases(folder: Path, items: int, *, dated: bool) -> None:
    users = items // 5 // TASTES * TASTES
    for start in range(0, items, _ITEMS_PER_FILE):
        rng, own = np.random.default_rng(start), np.arange(start, min(start + _ITEMS_PER_FILE, items))
        popular = (items * rng.random(len(own) // 2) ** (1 / (1 - SKEW))).astype(np.int64)
        item = np.concatenate([own, own, popular])
        user = rng.integers(users, size=len(item))
        user = np.where(rng.random(len(item)) < OWN_TASTE, user - user % TASTES + item % TASTES, user)
        columns = {"user": user, "item": item} | (
            {"time": rng.integers(10**7, size=len(item))} if dated else {}
        )
        pq.write_table(pa.table(columns), folder / f"{start:012d}.parquet", use_dictionary=False)


def learned_vectors(model: Model) -> int:
    """Those in the model's files that are not zero."""
    parts = (load_file(f"{model.folder}/{part.file}") for part in model.card.id_parts)
    return sum(int(part["ids.vectors"].any(axis=1).sum()) for part in parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, default=100, help="train.max_steps")
    parser.add_argument("--dated", action="store_true", help="give the purchases times")
    arguments = parser.parse_args()
    shutil.rmtree(folder := SCRATCH / "catalogue", ignore_errors=True)
    (folder / "bought").mkdir(parents=True)
    write_purchases(folder / "bought", arguments.items, dated=arguments.dated)
    edges = {"path": "bought", "src": "user", "dst": "item", "src_type": "user", "dst_type": "item"}
    edges |= {"timestamp": "time"} if arguments.dated else {}
    job = {"workdir": "out", "edges": {"bought": edges}, "train": {"max_steps": arguments.steps}}
    (folder / "job.json").write_text(json.dumps(job))
    print_header("stage", "seconds", "peak memory, GB", "most mapped by a process, GB", "disk, GB")
    for verb in ("ingest", "train", "embed"):
        result = run(["-m", "shardsage", verb, str(folder / "job.json"), "--json"])
        whole = result["whole"]
        print_row(
            verb, f"{whole['seconds']:.0f}", *(f"{whole[key]:.1f}" for key in ("memory", "mapped", "disk"))
        )
    model = Model.find(str(folder / "out"))
    architecture = model.card.architecture
    print(
        f"{learned_vectors(model):,} learned vectors of {architecture.dim} values for {architecture.id_types}, "
        f"in {len(model.card.id_parts)} parts; {result['embed']['rows']:,} rows published"
    )
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
