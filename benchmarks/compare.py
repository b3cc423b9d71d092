"""The reference job in shardsage and in tuned stock DGL, stage by stage, each from a cold start."""

import argparse
from pathlib import Path

from benchmarks import measure
from benchmarks.generate import add_shape_arguments, generate, shape_of

ROWS = (  # label, key, format, whether more is better
    ("ingest (DGL: read into memory), s", "ingest.seconds", ".1f", False),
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
    parser.add_argument("--brief", action="store_true", help="leave out shard actors and DistDGL")
    parser.add_argument("--plot", type=Path, help="also draw the ratios into this SVG file")
    arguments = parser.parse_args()
    folder = measure.SCRATCH / "reference"
    generate(folder, shape_of(arguments))
    job = measure.reference_job(folder, train={"epochs": arguments.epochs})

    ours, peer = [], []
    for _ in range(arguments.repeats):
        ours.append(measure.ours("run", job))
        peer.append(measure.peer("run", job))
    comparisons = [(ours, peer, *row) for row in ROWS]
    if not arguments.brief:
        comparisons[2:2] = distributed(folder, job, ours, peer, arguments.repeats)
    measure.print_header("", "shardsage", "DGL", "advantage")
    ratios = {row[2]: ratio for row in comparisons if (ratio := print_comparison(*row))}
    if arguments.plot:
        plot(ratios, arguments.plot)


def distributed(folder: Path, job: Path, ours: list[dict], peer: list[dict], repeats: int) -> list[tuple]:
    settings = ("--set", "graph.access=remote", "--set", "train.epochs=2")
    remote = [measure.ours("train", job, *settings, keep_store=True) for _ in range(repeats)]
    partitioned = [measure.peer("partition", job)]  # once: it takes minutes, and 13 GB
    short = measure.reference_job(folder, train={"epochs": 2})
    in_parts = [measure.run(["-m", "benchmarks.distdgl", str(short)], measure.PEER_ENV)]  # it partitions too
    return [
        (ours, partitioned, "ingest (DGL: read and `partition_graph`), s", *ROWS[0][1:]),
        (remote, peer, "training with `access: remote`, seeds/s", *ROWS[1][1:]),
        (remote, in_parts, "the same from one actor (DGL: DistDGL in two parts), seeds/s", *ROWS[1][1:]),
    ]


def print_comparison(
    ours: list[dict], peer: list[dict], label: str, key: str, form: str, more: bool | None
) -> float | None:
    mine, theirs = measure.middle(ours, key), measure.middle(peer, key)
    ratio = None if more is None else mine / theirs if more else theirs / mine
    measure.print_row(label, format(mine, form), format(theirs, form), f"{ratio:.2f}×" if ratio else "")
    return ratio


def plot(ratios: dict[str, float], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 2.9), layout="constrained")
    labels = [label.rpartition(",")[0].replace("`", "") for label in ratios]
    axes.bar_label(
        axes.barh(labels, [ratio - 1 for ratio in ratios.values()], left=1),
        [f" {r:.1f}× " for r in ratios.values()],
    )
    axes.set(xscale="log", xlim=(0.7, 2 * max(ratios.values())), xlabel="advantage over tuned DGL")
    axes.set_xticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
    axes.minorticks_off(), axes.invert_yaxis(), axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
