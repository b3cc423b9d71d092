"""Training on dated questions about accounts that pay each other, beside stock DGL and PyG.

A question's label says whether the account's last four payments were large and went to risky accounts.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import measure
from benchmarks.generate import ROWS_PER_GROUP, SKEW

FEATURES = 16
SECONDS = 365 * 86_400
RECALLED = 4


def generate(folder: Path, nodes: int, edges: int) -> dict:
    """Returns the job's tables. Ids are row numbers."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    features = rng.standard_normal((nodes, FEATURES), np.float32)
    src, dst = rng.permutation(nodes)[(nodes * rng.random((2, edges)) ** (1 / (1 - SKEW))).astype(np.int64)]
    order = np.argsort(src * SECONDS + (times := rng.integers(SECONDS, size=edges)))
    order = order[(src != dst)[order]]
    src, dst, times, amounts = src[order], dst[order], times[order], rng.standard_normal(len(order), np.float32)
    asked = rng.choice(len(src), nodes // 4, replace=False)  # each a day after one of the account's payments
    stops = np.searchsorted(
        src * SECONDS + times, src[asked] * SECONDS + (times[asked] + 86_400).clip(0, SECONDS - 1)
    )
    recalled = stops[:, None] - np.arange(1, RECALLED + 1)
    risks = (features[dst[recalled], 0] + amounts[recalled]) * (src[recalled] == src[asked, None])
    vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), FEATURES)
    tables = {
        "accounts": {"id": np.arange(nodes), "features": vectors},
        "payments": {"src": src, "dst": dst, "time": times, "amount": amounts},
        "questions": {
            "id": src[asked],
            "time": (times[asked] + 86_400).clip(0, SECONDS - 1),
            "label": risks.sum(axis=1) + rng.standard_normal(len(asked)) > 2,
            "split": pa.array(["train", "val", "test"]).take(np.digitize(times[asked] / SECONDS, [0.9, 0.92])),
        },
    }
    for name, table in tables.items():
        pq.write_table(pa.table(table), folder / f"{name}.parquet", row_group_size=ROWS_PER_GROUP)
    return {
        "nodes": {"account": {"path": "accounts.parquet", "features": ["features"]}},
        "edges": {"paid": {"path": "payments.parquet", "timestamp": "time", "features": ["amount"]}},
        "labels": {
            "risky": {"path": "questions.parquet", "label": "label", "timestamp": "time", "split": "split"}
        },
    }


def write_job(nodes: int, edges: int, steps: int | None = None) -> Path:
    tables = generate(folder := measure.SCRATCH / "timed", nodes, edges)
    train = {"max_steps": steps, "batch_size": 512, "learning_rate": 0.003, "patience": None}
    job = {"workdir": "out", "model": {"fanouts": [16, 4], "dim": 64, "dropout": 0}, "train": train, **tables}
    (path := folder / "job.json").write_text(json.dumps(job))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--repeats", type=int, default=3, help="report the median of this many runs")
    arguments = parser.parse_args()
    path = write_job(arguments.nodes, arguments.edges, arguments.steps)
    measure.training_beside_peers(path, "benchmarks.timed_peer", "roc_auc", arguments.repeats)


if __name__ == "__main__":
    main()
