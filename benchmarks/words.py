"""What each way of reading text is worth: a product's log price from its description alone."""

import argparse
import shutil
from contextlib import nullcontext
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import duckdb
import pyarrow as pa
import shardsage
from shardsage.features.words import Terms, Words

from benchmarks import measure

PRODUCTS = """SELECT id, description, ln(median(price)) AS price
    FROM read_parquet($items) JOIN read_parquet($log) ON item = id WHERE price > 0 GROUP BY ALL ORDER BY id"""
HASHED = Words(kind="text", vocabulary=[], buckets=256)  # as models of version 1 have it
WAYS = {
    "256 hashed words": (None, lambda: patch.object(Terms, "commonest", return_value=HASHED)),
    "vocabulary": (None, nullcontext),
    "all-MiniLM-L6-v2": ("Xenova/all-MiniLM-L6-v2", nullcontext),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/online-retail"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    files = {"items": f"{arguments.data}/items.parquet", "log": f"{arguments.data}/interactions.parquet"}
    products = duckdb.sql(PRODUCTS, params=files).to_arrow_table()
    columns = {"features": ["description"], "label": "price", "task": "regression"}
    one_edge = pa.table({"src": products["id"][:1], "dst": products["id"][1:2]})
    workdir = measure.SCRATCH / "words"
    job = {
        "workdir": str(workdir),
        "nodes": {"node": {"path": products, **columns}},
        "edges": {"link": one_edge},
    }
    measure.print_header("text as", "RMSE", "range")
    for name, (encoder, context) in WAYS.items():
        with context():
            settings = {"text_encoder": encoder, "train.promotion_margin": None}
            runs = [shardsage.run(job, settings | {"seed": seed}) for seed in range(arguments.seeds)]
        errors = [run["evaluate"]["test"]["rmse"] for run in runs]
        measure.print_row(name, f"{mean(errors):.3f}", f"{min(errors):.3f}–{max(errors):.3f}")
        shutil.rmtree(workdir)


if __name__ == "__main__":
    main()
