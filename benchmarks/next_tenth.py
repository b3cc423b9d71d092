"""Tomorrow's recommendations: fit on the first nine tenths of a log, and rank for its last tenth.

Recall@20 counts known users, and known items that are new to the user. shardsage has default settings and ranks
by the inner product of its published vectors. Each rival stands at its best setting on the last tenth itself.
"""

import argparse
import itertools
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shardsage
import torch
import yaml
from scipy import sparse

from benchmarks import measure

K = 20
HALF_LIVES = (0.02, 0.1, 0.5)  # as shares of the log's span
EASE_ITEMS, EASE_PENALTIES, EASE_HALF_LIVES = 4000, (30, 300), (0.1, 0.25, np.inf)


@dataclass(frozen=True)
class Protocol:
    past: pa.Table
    users: pa.Array  # the known ids. The rows and columns of all matrices are positions in these
    items: pa.Array
    asked: np.ndarray  # the users who have something to find
    truth: sparse.csr_array  # [asked, items]

    @staticmethod
    def of(log: pa.Table) -> "Protocol":
        return Protocol.between(log[: len(log) * 9 // 10], log[len(log) * 9 // 10 :])

    @staticmethod
    def between(past: pa.Table, future: pa.Table) -> "Protocol":
        users, items = past["user"].unique(), past["item"].unique()
        future = future.filter(pc.and_(pc.is_in(future["user"], users), pc.is_in(future["item"], items)))
        truth = (_matrix(future, users, items) > _matrix(past, users, items)).tocsr()
        asked = np.flatnonzero(truth.sum(axis=1))
        return Protocol(past, users, items, asked, truth[asked])

    @property
    def seen(self) -> sparse.csr_array:
        return _matrix(self.past, self.users, self.items)

    def published(self, job: dict, overrides: dict) -> tuple[np.ndarray, np.ndarray, float]:
        """shardsage's vectors of the users and of the items, and the seconds from the table to those."""
        started = time.perf_counter()
        shardsage.train(job, overrides)
        shardsage.embed(job, overrides)
        seconds = time.perf_counter() - started

        def vectors(node_type: str, ids: pa.Array) -> np.ndarray:
            rows = shardsage.vectors(job, node_type)
            return np.stack(rows["embedding"].to_numpy())[_positions(ids, rows["id"])]

        return vectors("user", self.users), vectors("item", self.items), seconds

    def decay(self, half_life: float) -> np.ndarray:
        times = self.past["timestamp"].cast(pa.int64()).to_numpy()
        return 0.5 ** ((times[-1] - times) / (times[-1] - times[0]) / half_life)

    def recall(self, queries: np.ndarray, items: np.ndarray) -> float:
        """`queries` has a vector for each asked user."""
        seen, recalls = self.seen[self.asked], []
        for rows in np.array_split(np.arange(len(queries)), -(-len(queries) // 1000)):
            scores, truth = queries[rows] @ items.T, self.truth[rows]
            scores[seen[rows].nonzero()] = -np.inf
            top = torch.from_numpy(scores).topk(K, sorted=False).indices.numpy().copy()
            recalls.append(truth[np.arange(len(rows))[:, None], top].sum(axis=1) / truth.sum(axis=1))
        return float(np.concatenate(recalls).mean())


def _positions(ids: pa.Array | pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.index_in(ids.cast(among.type), among))


def _matrix(
    log: pa.Table, users: pa.Array, items: pa.Array, values: np.ndarray | None = None
) -> sparse.csr_array:
    """Each pair has the value of its last row."""
    pairs = _positions(log["user"], users).astype(np.int64) * len(items) + _positions(log["item"], items)
    pairs, lasts = np.unique(pairs[::-1], return_index=True)
    values = np.ones(len(pairs)) if values is None else values[::-1][lasts]
    return sparse.csr_array((values.astype(np.float32), np.divmod(pairs, len(items))), (len(users), len(items)))


def popularity(protocol: Protocol, half_life: float = np.inf) -> float:
    counts = np.bincount(_positions(protocol.past["item"], protocol.items), protocol.decay(half_life))
    return protocol.recall(np.ones((len(protocol.asked), 1)), counts[:, None])


def ease(protocol: Protocol) -> Iterator[float]:
    """Steck (2019), on the commonest items."""
    common = np.argsort(-np.bincount(_positions(protocol.past["item"], protocol.items)))[:EASE_ITEMS]
    for half_life, penalty in itertools.product(EASE_HALF_LIVES, EASE_PENALTIES):
        edges = _matrix(protocol.past, protocol.users, protocol.items, protocol.decay(half_life))[:, common]
        inverse = np.linalg.inv((edges.T @ edges).toarray() + penalty * np.eye(len(common), dtype=np.float32))
        items = np.zeros((len(protocol.items), len(common)), np.float32)
        items[common] = np.eye(len(common)) - inverse / np.diag(inverse)[:, None]
        yield protocol.recall(edges[protocol.asked].toarray(), items)


def published(protocol: Protocol, name: str, overrides: dict) -> tuple[float, float]:
    """shardsage's recall, and the seconds from the table to the published vectors."""
    folder = measure.SCRATCH / f"next-tenth-{name}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    pq.write_table(protocol.past, path := folder / "log.parquet")
    edges = {"src": "user", "dst": "item", "src_type": "user", "dst_type": "item", "timestamp": "timestamp"}
    job = {"workdir": str(folder / "out"), "edges": {"log": {"path": str(path), **edges}}}
    users, items, seconds = protocol.published(job, overrides)
    return protocol.recall(users[protocol.asked], items), seconds


def read(path: Path, *, inner: bool) -> Protocol:
    log = pq.read_table(path, columns=["user", "item", "timestamp"]).sort_by("timestamp")
    return Protocol.of(log[: len(log) * 9 // 10] if inner else log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="Parquet files with user, item and timestamp")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--inner", action="store_true", help="leave the last tenth out first: for tuning")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    overrides = {key: yaml.safe_load(value) for key, value in (own.split("=", 1) for own in arguments.set)}
    measure.print_header("log", "shardsage", "range", "seconds", "popularity", "recent popularity", "EASE")
    for path in arguments.logs:
        protocol, name = read(path, inner=arguments.inner), path.parent.name
        runs = [published(protocol, name, overrides | {"seed": seed}) for seed in range(arguments.seeds)]
        recalls, seconds = zip(*runs, strict=True)
        rivals = popularity(protocol), max(popularity(protocol, h) for h in HALF_LIVES), max(ease(protocol))
        measure.print_row(
            name,
            f"{mean(recalls):.3f}",
            f"{min(recalls):.3f}–{max(recalls):.3f}",
            f"{mean(seconds):.0f}",
            *(f"{recall:.3f}" for recall in rivals),
        )


if __name__ == "__main__":
    main()
