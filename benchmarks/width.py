"""The reference job with one thing changed at a time, beside tuned stock DGL. Cells are speed ratios."""

import argparse
import os
from dataclasses import replace

from benchmarks import measure
from benchmarks.generate import Shape, generate

BASE = Shape(nodes=500_000, edges=12_500_000)
PINSAGE = {
    "kind": "pinsage",
    "aggregator": "meanpool",
    "fanouts": [10, 10],
    "dense_layers": 2,
    "normalize": "end",
}
PINSAGE |= {
    "walks": 100,
    "neighborhood": 10,
}  # with few walks most counts tie, and DGL then keeps the highest ids
CASES = {  # the graph, the model, the objective, steps
    "mean": ({}, {}, "supervised", 200),
    "pool": ({}, {"aggregator": "pool"}, "supervised", 40),
    "lstm": ({}, {"aggregator": "lstm"}, "supervised", 12),
    "unsupervised": ({}, {}, "unsupervised", 80),
    "PinSage": ({}, PINSAGE, "supervised", 120),
    "three layers": ({}, {"fanouts": [5, 10, 15]}, "supervised", 50),
    "16 features": ({"features": 16}, {}, "supervised", 200),
    "1,024 features": ({"features": 1024, "nodes": 200_000, "edges": 5_000_000}, {}, "supervised", 40),
    "string ids": ({"string_ids": True}, {}, "supervised", 200),
    "fp32": ({}, {}, "supervised", 200),
    "degree 4": ({"edges": 1_000_000}, {}, "supervised", 300),
    "degree 500": ({"nodes": 100_000, "edges": 25_000_000}, {}, "supervised", 200),
    "hub of 10 million": (
        {"nodes": 10_000_001, "edges": 10_000_000, "features": 16, "hub": True},
        {"dim": 32},
        "supervised",
        300,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    measure.print_header(
        "", "ingest", "training", "embedding", "examples/s", "DGL", "accuracy", "DGL", "memory, GB", "DGL"
    )
    for name in arguments.cases:
        graph, model, objective, steps = CASES[name]
        generate(folder := measure.SCRATCH / "width", replace(BASE, **graph))
        train = {"objective": objective, "epochs": 100, "max_steps": steps, "workers": os.cpu_count()}
        train |= {"precision": "fp32" if name == "fp32" else "auto"}
        job = measure.reference_job(folder, model=model, train=train)
        verb = "train" if name == "lstm" else "run"  # DGL's LSTM would read whole lists, one degree at a time
        ours, peer = zip(
            *((measure.ours(verb, job), measure.peer(verb, job)) for _ in range(arguments.repeats)), strict=True
        )

        def both(key: str, ours=ours, peer=peer) -> list[float]:
            return [measure.middle(side, key) for side in (ours, peer)]

        def ratio(key: str, power: int = -1) -> str:
            mine, theirs = both(key)
            return f"{(mine / theirs) ** power:.2f}×"

        scored = verb == "run" and objective == "supervised"
        measure.print_row(
            *(name, ratio("ingest.seconds"), ratio("train.examples_per_second", 1)),
            ratio("embed.seconds") if verb == "run" else "",
            *(f"{rate:,.0f}" for rate in both("train.examples_per_second")),
            *([f"{score:.3f}" for score in both("evaluate.test.accuracy")] if scored else ["", ""]),
            *(f"{size:.1f}" for size in both("whole.memory")),
        )


if __name__ == "__main__":
    main()
