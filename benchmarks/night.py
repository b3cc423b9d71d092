"""A night that adds 1% to the reference graph, as a whole command, beside the read, embed and write in DGL."""

import argparse
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import measure
from benchmarks.generate import add_shape_arguments, generate, shape_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_arguments(parser)
    parser.add_argument("--nights", type=int, default=3, help="report the median of this many")
    arguments = parser.parse_args()
    generate(reference := measure.SCRATCH / "reference", shape_of(arguments))
    shutil.rmtree(folder := measure.SCRATCH / "night", ignore_errors=True)
    (folder / "edges.parquet").mkdir(parents=True)
    os.link(reference / "nodes.parquet", folder / "nodes.parquet")
    os.link(reference / "edges.parquet", folder / "edges.parquet/first.parquet")
    job = measure.reference_job(folder, train={"max_steps": 20})
    measure.ours("run", job)

    ids, ours, peer = pq.read_table(folder / "nodes.parquet", columns=["id"])["id"], [], []
    for night in range(arguments.nights):
        src, dst = np.random.default_rng(night).integers(len(ids), size=(2, arguments.edges // 100))
        added = pa.table({"src": ids.take(src), "dst": ids.take(dst)})
        pq.write_table(added, folder / f"edges.parquet/night-{night}.parquet")
        ours.append(measure.run(["-m", "shardsage", "embed", str(job), "--json", "--since", "LATEST"]))
        peer.append(measure.peer("embed", job))
    measure.print_header("", "shardsage, s", "DGL, s", "advantage")
    for stage in ("ingest", "embed", "whole"):
        mine, theirs = (measure.middle(side, f"{stage}.seconds") for side in (ours, peer))
        measure.print_row(stage, f"{mine:.1f}", f"{theirs:.1f}", f"{theirs / mine:.2f}×")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
