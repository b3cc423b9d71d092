"""Training speed of each aggregator and objective, beside tuned stock DGL on the reference graph."""

import argparse
import os

from benchmarks import measure
from benchmarks.generate import add_shape_arguments, generate, shape_of

CASES = (  # aggregator, objective, steps
    ("mean", "supervised", 150),
    ("gcn", "supervised", 150),
    ("pool", "supervised", 50),
    ("meanpool", "supervised", 50),
    ("lstm", "supervised", 10),
    ("mean", "unsupervised", 75),
    ("mean", "joint", 50),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_arguments(parser)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    folder = measure.SCRATCH / "reference"
    generate(folder, shape_of(arguments))
    measure.print_header("aggregator", "objective", "shardsage, examples/s", "DGL, examples/s", "advantage")
    for aggregator, objective, steps in CASES:
        train = {"objective": objective, "epochs": 1, "max_steps": steps, "workers": os.cpu_count()}
        job = measure.reference_job(folder, model={"aggregator": aggregator}, train=train)
        runs = [
            (measure.ours("train", job, keep_store=True), measure.peer("train", job))
            for _ in range(arguments.repeats)
        ]
        ours, peer = (measure.middle(side, "train.examples_per_second") for side in zip(*runs, strict=True))
        measure.print_row(aggregator, objective, f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.2f}×")


if __name__ == "__main__":
    main()
