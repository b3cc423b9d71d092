"""Accuracy on public data, from the job files in jobs/. Expects each data set's tables in data/."""

import argparse
import shutil
from pathlib import Path
from statistics import mean

import shardsage

from benchmarks import measure

JOBS = Path(__file__).parent.parent / "jobs"

PAPER = {  # micro-F1 on PPI, table 1 of Hamilton, Ying and Leskovec (2017)
    "ppi-paper": {"gcn": 0.500, "mean": 0.598, "lstm": 0.612, "pool": 0.600},
    "ppi-paper-unsupervised": {"gcn": 0.465, "mean": 0.486, "lstm": 0.482, "pool": 0.502},
}
PINSAGE = {"model.kind": "pinsage", "model.aggregator": "meanpool", "train.loss": "margin"}

# A table's rows: (job, overrides, metric, the published figure).
TABLES = {
    "defaults": [
        ("cora", {}, "accuracy", ""),
        ("amazon-photo", {}, "accuracy", ""),
        ("dblp", {}, "micro_f1", ""),
        ("imdb", {}, "micro_f1", ""),
        ("fdcompcn", {}, "roc_auc", ""),
        ("cora", {"train.objective": "unsupervised"}, "accuracy", ""),
        ("movietweetings", {}, "hit_rate@10", ""),
    ],
    "dated": [
        ("f1-dnf", {}, "roc_auc", ""),
        ("f1-position", {}, "mae", ""),
        ("bitcoin-alpha", {}, "roc_auc", ""),
    ],
    "ppi": [
        (job, {"model.aggregator": aggregator}, "micro_f1", PAPER[job][aggregator])
        for aggregator in ("gcn", "mean", "pool", "lstm")
        for job in PAPER
    ],
    "fanouts": [
        ("ppi-paper", {"model.fanouts": fanouts}, "micro_f1", "")
        for fanouts in ([25], [2, 2], [5, 5], [10, 25], [25, 25])
    ],
    "pinsage": [
        ("gowalla-defaults", PINSAGE | {"train.epochs": 3, "model.dim": 64} | overrides, "recall@20", "")
        for overrides in (
            {"model.importance": False},
            {},
            {"train.hard_negatives": 6},
            {"train.loss": "softmax"},
        )
    ],
}


def run(job: str, overrides: dict, seed: int) -> dict:
    workdir = measure.SCRATCH / job
    for name in ("models", "embeddings", "predictions", "evaluations"):
        shutil.rmtree(workdir / name, ignore_errors=True)
    return shardsage.run(JOBS / f"{job}.yaml", overrides | {"workdir": str(workdir), "seed": seed})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="stop after this many rows")
    parser.add_argument("--jobs", nargs="+", help="only the rows of these job files")
    arguments = parser.parse_args()
    rows = [row for row in TABLES[arguments.table] if not arguments.jobs or row[0] in arguments.jobs]
    measure.print_header("job", "settings", "metric", "mean", "range", "baseline", "published", "steps, s")
    with shardsage.connect():
        for job, overrides, metric, published in rows[: arguments.rows]:
            results = [run(job, overrides, seed) for seed in range(arguments.seeds)]
            scores = [result["evaluate"]["test"][metric] for result in results]
            baselines = [r["evaluate"].get("features_only") or r["evaluate"]["popularity"] for r in results]
            measure.print_row(
                job,
                " ".join(f"{key}={value}" for key, value in overrides.items()),
                metric,
                f"{mean(scores):.4f}",
                f"{min(scores):.3f}–{max(scores):.3f}",
                f"{mean(baseline['test'][metric] for baseline in baselines):.3f}",
                published,
                f"{mean(r['train']['examples'] / r['train']['examples_per_second'] for r in results):.0f}",
            )


if __name__ == "__main__":
    main()
