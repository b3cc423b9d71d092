"""PinSage neighbourhoods of every item, by shardsage's tasks and by DGL's PinSAGESampler."""

import argparse
import json
import os
import sys
import time
from functools import partial
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import measure

SETTINGS = ((10, 3), (200, 50))  # walks, and how many of the most visited are kept
TRAVERSALS, RESTART = 2, 0.5
FOLDER = measure.SCRATCH / "interactions"


def generate(users: int, items: int, edges: int) -> None:
    rng = np.random.default_rng(0)
    ends = [rng.permutation(n)[(n * rng.random(edges) ** 2).astype(np.int64)] for n in (users, items)]
    src, dst = np.divmod(rng.permutation(np.unique(ends[0] * items + ends[1])), items)
    FOLDER.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"src": src, "dst": dst}), FOLDER / "edges.parquet")


def ours(repeats: int) -> list[float]:
    """Nodes a second, with the lists written to the cache. Users get theirs too, and count."""
    from shardsage.job import load_job
    from shardsage.sampling.neighborhoods import Walks, neighborhoods
    from shardsage.sampling.views import GraphView
    from shardsage.session import Session

    edges = {"path": str(FOLDER / "edges.parquet"), "src_type": "user", "dst_type": "item"}
    with Session(load_job({"workdir": str(FOLDER / "out"), "edges": {"saw": edges}})) as session:
        session.ingest()
        store = session.store
        graph, items = GraphView(False).neighbors(store), store.layout.parts_of("item")

        def compute(walks: int, top: int) -> None:
            found = neighborhoods(
                store, graph, Walks(walks, 2 * TRAVERSALS, RESTART, 0), items, top, weighted=True
            )
            store.discard(found.table)

        return rates(compute, store.snapshot.node_count, repeats)


def peer(repeats: int) -> list[float]:
    """On a share of the items, in the batch size that served it best."""
    os.environ["DGLBACKEND"] = "pytorch"
    import dgl
    import torch

    src, dst = (torch.tensor(column.to_numpy()) for column in pq.read_table(FOLDER / "edges.parquet").columns)
    graph = dgl.heterograph({("user", "saw", "item"): (src, dst), ("item", "seen-by", "user"): (dst, src)})
    seeds = torch.randperm(graph.num_nodes("item"))[:40_000]

    def compute(batch: int, walks: int, top: int) -> None:
        sampler = dgl.sampling.PinSAGESampler(graph, "item", "user", TRAVERSALS, RESTART, walks, top)
        for nodes in seeds.split(batch):
            sampler(nodes)

    return np.max(
        [rates(partial(compute, batch), len(seeds), repeats) for batch in (1000, 10_000)], axis=0
    ).tolist()


def rates(compute, nodes: int, repeats: int) -> list[float]:
    def seconds(setting: tuple[int, int]) -> float:
        started = time.perf_counter()
        compute(*setting)
        return time.perf_counter() - started

    seconds(SETTINGS[0])  # loads the kernels
    return [nodes / median(seconds(setting) for _ in range(repeats)) for setting in SETTINGS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", choices=("ours", "peer"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps({"rates": {"ours": ours, "peer": peer}[arguments.side](arguments.repeats)}))
        return
    generate(users=200_000, items=200_000, edges=5_000_000)
    command = ["-m", "benchmarks.neighborhoods", *sys.argv[1:], "--side"]
    sides = measure.run([*command, "ours"])["rates"], measure.run([*command, "peer"], measure.PEER_ENV)["rates"]
    measure.print_header("walks", "kept", "shardsage, nodes/s", "DGL, nodes/s", "advantage")
    for setting, mine, theirs in zip(SETTINGS, *sides, strict=True):
        measure.print_row(*setting, f"{mine:,.0f}", f"{theirs:,.0f}", f"{mine / theirs:.2f}×")


if __name__ == "__main__":
    main()
