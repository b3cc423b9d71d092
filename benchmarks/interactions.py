"""Recommendation from interactions alone, beside `implicit`'s ALS and a plain-torch LightGCN.

Recall@20 is over all users with a test row and the whole catalogue, less each user's training items. Seconds
run from loaded libraries to vectors in memory, or for shardsage from a running Ray to the published run.
"""

import argparse
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shardsage
import torch
import yaml
from scipy import sparse
from torch.nn import functional

from benchmarks import measure
from benchmarks.next_tenth import Protocol

Fitted = tuple[np.ndarray, np.ndarray, float]  # the users' vectors, the items', and the seconds so far


def als(edges: sparse.csr_array) -> Iterator[Fitted]:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # it runs its own threads
        model = AlternatingLeastSquares(factors=128, regularization=25, alpha=40, random_state=0)
        started = time.perf_counter()
        model.fit(sparse.csr_matrix((edges.data, edges.nonzero()), edges.shape), show_progress=False)
    yield model.user_factors, model.item_factors, time.perf_counter() - started


def lightgcn(edges: sparse.csr_array, epochs: int, batch_size: int = 65_536) -> Iterator[Fitted]:
    """He et al. (2020): three layers at 64 dimensions, and the BPR loss. Yields after every ten epochs.

    A step propagates over the whole graph, so on CPUs the batch and the rate are far above the paper's.
    """
    torch.manual_seed(0)
    started, (user_count, item_count) = time.perf_counter(), edges.shape
    both = sparse.block_array([[None, edges], [edges.T, None]]).tocsr()
    scales = torch.tensor(both.sum(axis=1)).clamp(min=1).rsqrt()[:, None]
    neighbors, offsets = torch.tensor(both.indices).long(), torch.tensor(both.indptr[:-1]).long()
    users, items = (torch.tensor(ends).long() for ends in edges.nonzero())
    table = (0.1 * torch.randn(len(scales), 64)).requires_grad_()
    optimizer = torch.optim.Adam([table], lr=0.01, fused=True)

    def propagated(rows: torch.Tensor) -> torch.Tensor:
        total = rows = rows.detach()
        for _ in range(3):
            rows = functional.embedding_bag(neighbors, rows * scales, offsets, mode="sum") * scales
            total = total + rows
        return total / 4

    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(users)).split(batch_size):
            negatives = torch.randint(item_count, batch.shape)
            nodes = torch.stack([users[batch], user_count + items[batch], user_count + negatives])
            vectors = propagated(table).requires_grad_()
            queries, liked, others = functional.embedding(nodes, vectors)
            loss = functional.softplus((queries * (others - liked)).sum(dim=1)).mean()
            penalty = 1e-4 / 2 * functional.embedding(nodes, table).square().sum() / len(batch)
            optimizer.zero_grad()
            (loss + penalty).backward()
            table.grad += propagated(vectors.grad)  # the propagation is its own transpose
            optimizer.step()
        if epoch % 10 == 0 or epoch == epochs:
            paused, vectors = time.perf_counter(), propagated(table).numpy()
            yield vectors[:user_count], vectors[user_count:], paused - started
            started += time.perf_counter() - paused


def published(protocol: Protocol, path: Path, overrides: dict) -> Iterator[Fitted]:
    shutil.rmtree(folder := measure.SCRATCH / f"interactions-{path.parent.name}", ignore_errors=True)
    edges = {"src": "user", "dst": "item", "src_type": "user", "dst_type": "item", "split": "split"}
    job = {"workdir": str(folder), "edges": {"log": {"path": str(path), **edges}}}
    with shardsage.connect():
        yield protocol.published(job, overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a Parquet file with user, item and split (train or test)")
    parser.add_argument("models", nargs="+", choices=["shardsage", "als", "lightgcn"])
    parser.add_argument("--epochs", type=int, default=200, help="of LightGCN")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    overrides = {key: yaml.safe_load(value) for key, value in (own.split("=", 1) for own in arguments.set)}
    table = pq.read_table(arguments.table)
    protocol = Protocol.between(*(table.filter(pc.field("split") == name) for name in ("train", "test")))
    runs = {
        "shardsage": published(protocol, arguments.table, overrides),
        "als": als(protocol.seen),
        "lightgcn": lightgcn(protocol.seen, arguments.epochs),
    }
    measure.print_header("model", "recall@20", "seconds")
    for name in arguments.models:
        for users, items, seconds in runs[name]:
            measure.print_row(name, f"{protocol.recall(users[protocol.asked], items):.4f}", f"{seconds:.1f}")


if __name__ == "__main__":
    main()
