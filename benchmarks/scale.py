"""Time, memory and disk as the graph grows, with ten directed edges a node. The rows are then checked."""

import argparse
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from benchmarks import large, measure

CHECKED_ROWS = 1_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=float, nargs="*", default=[1e6, 1e7, 1e8], help="1e8 needs 50 GB of disk")
    parser.add_argument("--shards", type=int)
    parser.add_argument("--degree", type=float, default=10)
    parser.add_argument("--features", type=int, default=large.FEATURES)
    parser.add_argument("--dim", type=int, default=large.DIM)
    arguments = parser.parse_args()
    measure.print_header(
        *(
            "nodes",
            "edges",
            "shards",
            "ingest, s",
            "train, s",
            "embed, s",
            "whole, s",
            "ingest and embed, ns/edge",
        ),
        *("memory, GB", "driver, GB", "disk with input, GB", "largest error"),
    )
    for nodes in map(int, arguments.nodes):
        shutil.rmtree(folder := measure.SCRATCH / "scale", ignore_errors=True)
        edges = int(nodes * arguments.degree * 1.002)  # a few are repeats
        large.write_rows(folder, range(nodes), range(edges), nodes, arguments.features)
        sections = {"graph": {"shards": arguments.shards}, "embed": {"dtype": "float16"}}
        given = sum(path.stat().st_size for path in folder.rglob("*.parquet")) / 1e9
        result = measure.ours("run", large.large_job(folder, directed=True, dim=arguments.dim, **sections))
        ingest, whole = result["ingest"], result["whole"]
        measure.print_row(
            *(f"{ingest[name]:,}" for name in ("nodes", "edges", "shards")),
            *(f"{result[stage]['seconds']:.1f}" for stage in ("ingest", "train", "embed", "whole")),
            f"{1e9 * (ingest['seconds'] + result['embed']['seconds']) / ingest['edges']:.0f}",
            *(f"{size:.2f}" for size in (whole["memory"], whole["driver"], given + whole["disk"])),
            f"{check(folder, result, nodes):.1e}",
        )
        shutil.rmtree(folder)


def check(folder: Path, result: dict, nodes: int) -> float:
    """Each id once; returns how far random rows are from a direct computation on the input tables."""
    space, listed = large.id_space(nodes), _rows(folder / "nodes", ["id"])["id"]
    published = _rows(Path(result["embed"]["path"], "node"), ["id"])["id"]
    assert np.array_equal(np.sort(published), np.sort(listed)), "the run does not hold each id once"
    seeds = np.sort(np.random.default_rng(0).choice(listed, CHECKED_ROWS, replace=False))
    del listed, published

    def among(ids: np.ndarray) -> np.ndarray:
        chosen = np.zeros(space, bool)
        chosen[ids] = True
        return chosen

    frontiers, blocks = [seeds], []
    for _ in range(2):
        edges = _rows(folder / "edges", ["dst", "src"], among(frontiers[-1]))
        dst, src = np.unique(np.stack([edges["dst"], edges["src"]])[:, edges["dst"] != edges["src"]], axis=1)
        blocks.append((dst, src))
        frontiers.append(np.union1d(frontiers[-1], src))
    rows, model = (
        _rows(folder / "nodes", ["id", "features"], among(frontiers[-1])),
        Path(result["train"]["path"]),
    )
    scaling = json.loads((model / "model.json").read_text())["transforms"]["types"]["node"]["features"]
    z = (rows["features"][np.argsort(rows["id"])] - np.array(scaling["center"])) / scaling["scale"]
    h = np.where(abs(z) > 3, np.sign(z) * (3 + np.log1p(np.maximum(abs(z) - 3, 0))), z)
    weights = load_file(model / "weights.safetensors")
    for layer, (dst, src) in enumerate(reversed(blocks)):
        sources, targets = frontiers[2 - layer], frontiers[1 - layer]
        sums, places = np.zeros((len(targets), h.shape[1])), np.searchsorted(targets, dst)
        np.add.at(sums, places, h[np.searchsorted(sources, src)])
        means = sums / np.maximum(np.bincount(places, minlength=len(targets)), 1)[:, None]
        own, others, bias = (
            weights[f"layers.{layer}.conv.fc_{n}"] for n in ("self.weight", "neigh.weight", "self.bias")
        )
        h = h[np.searchsorted(sources, targets)] @ own.T + means @ others.T + bias
        h = h if layer else np.maximum(h, 0)
    found = _rows(Path(result["embed"]["path"], "node"), ["id", "embedding"], among(seeds))
    return float(
        abs(found["embedding"][np.argsort(found["id"])] - h / np.linalg.norm(h, axis=1)[:, None]).max()
    )


def _rows(folder: Path, names: list[str], chosen: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Of all files, the rows whose first column is chosen."""

    def read(path: Path) -> list[np.ndarray]:
        table = pq.ParquetFile(path).read(names, use_threads=False)
        table = table if chosen is None else table.filter(chosen[table[0].to_numpy()])
        columns = [column.combine_chunks() for column in table.columns]
        return [
            c.flatten().to_numpy().reshape(-1, c.type.list_size) if c.type.num_fields else c.to_numpy()
            for c in columns
        ]

    with ThreadPoolExecutor(2) as pool:
        return dict(
            zip(
                names,
                map(np.concatenate, zip(*pool.map(read, folder.glob("*.parquet")), strict=True)),
                strict=True,
            )
        )


if __name__ == "__main__":
    main()
