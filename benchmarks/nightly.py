"""A night that adds files and runs `embed --since`, beside embedding the same tables afresh; and `--only`."""

import argparse
import os
import shutil
import time

import pyarrow.parquet as pq
import shardsage

from benchmarks import large, measure

LISTED = 1_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("percents", type=float, nargs="*", default=[0.01, 1, 30])
    parser.add_argument("--nodes", type=int, default=10_000_000)
    parser.add_argument("--degree", type=int, default=10, help="undirected edges a node")
    parser.add_argument("--features", type=int, default=large.FEATURES)
    parser.add_argument("--dim", type=int, default=large.DIM)
    arguments = parser.parse_args()
    nodes, edges, folder = arguments.nodes, arguments.nodes * arguments.degree, measure.SCRATCH / "nightly"
    shutil.rmtree(folder, ignore_errors=True)
    large.write_rows(folder, range(nodes), range(edges), nodes, arguments.features)
    job = large.large_job(folder, directed=False, dim=arguments.dim, embed={"neighbors": "sampled"})
    measure.ours("run", job, "--run-id", "first")
    time_only(job)
    given, first = set(folder.glob("*/*.parquet")), (folder / "out").rename(folder / "first")

    measure.print_header(
        "added", "rows computed", "ingest, s", "embed, s", "afresh: ingest, s", "embed, s", "advantage"
    )
    for percent in arguments.percents:
        more_nodes, more_edges = (range(count, round(count * (1 + percent / 100))) for count in (nodes, edges))
        large.write_rows(folder, more_nodes, more_edges, nodes, arguments.features)
        afresh = measure.ours("embed", job, "--model", str(first))
        shutil.rmtree(folder / "out")
        shutil.copytree(first, folder / "out", copy_function=os.link)  # no file is ever changed in place
        night = measure.run(["-m", "shardsage", "embed", str(job), "--json", "--since", "first"])
        seconds = [result[stage]["seconds"] for result in (night, afresh) for stage in ("ingest", "embed")]
        computed = night["embed"]["computed"] / night["embed"]["rows"]
        ratio = sum(seconds[2:]) / sum(seconds[:2])
        measure.print_row(f"{percent:g}%", f"{computed:.2%}", *(f"{s:.1f}" for s in seconds), f"{ratio:.2f}×")
        for path in set(folder.glob("*/*.parquet")) - given:
            path.unlink()
    shutil.rmtree(folder)


def time_only(job) -> None:
    ids = pq.read_table(max(job.parent.glob("nodes/*")), columns=["id"])
    pq.write_table(ids[:LISTED], listed := job.parent / "listed.parquet")
    cold = measure.run(["-m", "shardsage", "embed", str(job), "--json", "--only", str(listed)])["embed"][
        "seconds"
    ]
    calls = []
    with shardsage.connect():
        for start in range(LISTED, 5 * LISTED, LISTED):
            started = time.perf_counter()
            shardsage.embed(job, only=ids[start : start + LISTED])
            calls.append(f"{time.perf_counter() - started:.2f}")
    print(
        f"--only, {LISTED:,} nodes: {cold:.2f} s in new workers; whole calls in one Ray: {', '.join(calls)} s\n"
    )


if __name__ == "__main__":
    main()
