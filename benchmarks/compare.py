"""The reference job in shardsage and in tuned stock DGL, stage by stage, each from a cold start."""

import argparse

from benchmarks import measure
from benchmarks.generate import add_shape_arguments, generate, shape_of

ROWS = (  # label, key, format, whether more is better
    ("ingest (DGL: read and build the graph in memory), s", "ingest.seconds", ".1f", False),
    ("training, seeds/s", "train.examples_per_second", ",.0f", True),
    ("exact embeddings with the Parquet write, s", "embed.seconds", ".1f", False),
    ("whole process, s", "whole.seconds", ".1f", False),
    ("peak memory, GB", "whole.memory", ".2f", False),
    ("peak mapped file pages, GB", "whole.mapped", ".2f", None),
    ("test accuracy", "evaluate.test.accuracy", ".4f", None),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_arguments(parser)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3, help="report the median of this many runs")
    parser.add_argument("--remote", action="store_true", help="also train with graph.access=remote")
    parser.add_argument("--partition", action="store_true", help="also time DGL's partition_graph (13 GB)")
    arguments = parser.parse_args()
    folder = measure.SCRATCH / "reference"
    generate(folder, shape_of(arguments))
    job = measure.reference_job(folder, train={"epochs": arguments.epochs})

    ours, peer = [], []
    for _ in range(arguments.repeats):
        ours.append(measure.ours("run", job))
        peer.append(measure.peer("run", job))
    measure.print_header("", "shardsage", "DGL", "advantage")
    for row in ROWS:
        print_comparison(ours, peer, *row)
    if arguments.remote:
        settings = ("--set", "graph.access=remote", "--set", "train.epochs=2")
        remote = [measure.ours("train", job, *settings, keep_store=True) for _ in range(arguments.repeats)]
        print_comparison(remote, peer, "training with `access: remote`, seeds/s", *ROWS[1][1:])
    if arguments.partition:
        partitioned = [measure.peer("partition", job) for _ in range(arguments.repeats)]
        print_comparison(ours, partitioned, "ingest (DGL: read and `partition_graph`), s", *ROWS[0][1:])


def print_comparison(
    ours: list[dict], peer: list[dict], label: str, key: str, form: str, more: bool | None
) -> None:
    mine, theirs = measure.middle(ours, key), measure.middle(peer, key)
    ratio = "" if more is None else f"{mine / theirs if more else theirs / mine:.2f}×"
    measure.print_row(label, format(mine, form), format(theirs, form), ratio)


if __name__ == "__main__":
    main()
