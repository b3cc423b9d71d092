"""The ingest of one large text file, beside that of the same table in Parquet, and DuckDB's own scans."""

import argparse
import json
import os
import shutil
import time

import duckdb

from benchmarks import measure

ROWS = """SELECT (hash(i) % $nodes)::BIGINT AS src, (hash(i + $edges) % $nodes)::BIGINT AS dst,
    hash(-i) % 1000 / 200 AS weight FROM range($edges) AS rows(i)"""
FORMS = {"edges.parquet": "FORMAT parquet", "edges.csv": "FORMAT csv", "edges.jsonl": "FORMAT json"}
SCAN = "SELECT bit_xor(hash(src::VARCHAR, dst::VARCHAR)), sum(weight) FROM {}"
READERS = {
    "edges.parquet": "read_parquet($path)",
    "edges.csv": "read_csv($path, types = {src: 'VARCHAR', dst: 'VARCHAR'})",
    "edges.jsonl": "read_json($path)",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=40_000_000)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    arguments = parser.parse_args()
    (folder := measure.SCRATCH / "text").mkdir(parents=True, exist_ok=True)
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": os.cpu_count()})
    database.execute(f"CREATE TABLE edges AS {ROWS}", vars(arguments))
    measure.print_header("file", "MB", "ingest, s", "DuckDB's scan, s")
    for name, form in FORMS.items():
        database.execute(f"COPY edges TO $path ({form})", {"path": str(path := folder / name)})
        started = time.perf_counter()
        database.execute(SCAN.format(READERS[name]), {"path": str(path)}).fetchall()
        scan = time.perf_counter() - started
        job = {"workdir": "out", "edges": {"link": {"path": name, "weight": "weight"}}}
        (folder / "job.json").write_text(json.dumps(job))
        ingest = measure.ours("ingest", folder / "job.json")["ingest"]["seconds"]
        measure.print_row(name, f"{path.stat().st_size / 1e6:,.0f}", f"{ingest:.1f}", f"{scan:.1f}")
        path.unlink()
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
