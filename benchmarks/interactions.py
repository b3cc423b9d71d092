"""Recommendation from interactions alone, beside `implicit`'s ALS and a plain-torch LightGCN.

Recall@20 is over all users with a test row and the whole catalogue, less each user's training items. Seconds
leave start-up aside: they run from loaded libraries to vectors in memory, or for shardsage from the Parquet
table to the published run, on a Ray that has already run a small job.
"""

import argparse
import os
import shutil
import time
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

_LIGHTGCN = {"dim": 64, "layers": 3, "rate": 0.025, "batches": 12}  # the last in an epoch
_PENALTY = 1e-4
_SCORINGS = 3
_NARROW = 192
_WARM_UP_ROWS = 20_000


def als(edges: sparse.csr_array) -> Fitted:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # it runs its own threads
        model = AlternatingLeastSquares(factors=128, regularization=25, alpha=40, random_state=0)
        matrix, started = sparse.csr_matrix((edges.data, edges.nonzero()), edges.shape), time.perf_counter()
        model.fit(matrix, show_progress=False)
    return model.user_factors, model.item_factors, time.perf_counter() - started


class LightGCN:
    """He et al. (2020), with the BPR loss.

    A step propagates over the whole graph, so on CPUs the batch and the rate are far above the paper's.
    `embedding_bag` is three times as fast as a CSR tensor here, and written-out gradients spare copies.
    """

    def __init__(self, edges: sparse.csr_array, dim: int, layers: int, rate: float, batches: int) -> None:
        torch.manual_seed(0)
        both = sparse.block_array([[None, edges], [edges.T, None]])
        scales = sparse.diags_array(both.sum(axis=1).clip(1) ** -0.5)
        both = (scales @ both @ scales).tocsr()
        self._lists = (
            torch.tensor(both.indices),
            torch.tensor(both.indptr[:-1]),
            torch.tensor(both.data).float(),
        )
        self._user_count, self._layers, self._batches = edges.shape[0], layers, batches
        self._pairs = torch.tensor(np.stack(edges.nonzero())).long() + torch.tensor([[0], [self._user_count]])
        self._table = 0.1 * torch.randn(both.shape[0], dim)
        self._optimizer = torch.optim.Adam([self._table], lr=rate, fused=True)
        self.seconds = 0.0

    def fitted_until(self, seconds: float) -> Fitted:
        while self.seconds < seconds:
            started = time.perf_counter()
            for batch in torch.randperm(self._pairs.shape[1]).chunk(self._batches):
                self._step(self._pairs[:, batch])
            self.seconds += time.perf_counter() - started
        return *np.split(self._propagated(self._table).numpy(), [self._user_count]), self.seconds

    def _propagated(self, rows: torch.Tensor) -> torch.Tensor:
        """It is its own transpose, so it also carries gradients back."""
        total, (neighbors, offsets, weights) = rows.clone(), self._lists
        for _ in range(self._layers):
            rows = functional.embedding_bag(neighbors, rows, offsets, mode="sum", per_sample_weights=weights)
            total += rows
        return total.div_(self._layers + 1)

    def _step(self, pairs: torch.Tensor) -> None:
        table, count = self._table, pairs.shape[1]
        triples = torch.cat([pairs, torch.randint(self._user_count, len(table), (1, count))])
        vectors, gradient = self._propagated(table), torch.zeros_like(table)
        for nodes in triples.split(4096, dim=1):  # whose rows stay in the cache
            users, liked, others = functional.embedding(nodes, vectors)
            slopes = (users * others.sub_(liked)).sum(dim=1, keepdim=True).sigmoid() / count
            gradient.index_add_(0, nodes[0], others.mul_(slopes))
            gradient.index_add_(0, nodes[1], users.mul_(slopes), alpha=-1).index_add_(0, nodes[2], users)
        uses = torch.bincount(triples.flatten(), minlength=len(table))[:, None]
        table.grad = self._propagated(gradient).addcmul_(table, uses, value=_PENALTY / count)
        self._optimizer.step()


def published(protocol: Protocol, path: Path, overrides: dict) -> list[Fitted]:
    """With these settings, and then with narrow vectors."""

    def job(name: str, table: Path) -> dict:
        edges = {"src": "user", "dst": "item", "src_type": "user", "dst_type": "item", "split": "split"}
        return {"workdir": str(folder / name), "edges": {"log": {"path": str(table), **edges}}}

    shutil.rmtree(folder := measure.SCRATCH / f"interactions-{path.parent.name}", ignore_errors=True)
    folder.mkdir(parents=True)
    pq.write_table(protocol.past[:_WARM_UP_ROWS], small := folder / "small.parquet")
    with shardsage.connect():
        shardsage.train(job("warm-up", small), overrides)
        shardsage.embed(job("warm-up", small), overrides)
        fitted = []
        for name, own in (("default", overrides), ("narrow", overrides | {"model.dim": _NARROW})):
            os.sync()
            fitted.append(protocol.published(job(name, path), own))
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a Parquet file with user, item and split (train or test)")
    parser.add_argument("--peers", nargs="*", choices=["als", "lightgcn"], default=["als", "lightgcn"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    race = parser.add_argument_group("LightGCN")
    race.add_argument("--target", type=float, default=0.182, help="the recall at which it stops")
    race.add_argument("--multiple", type=float, default=6, help="of shardsage's time, at which it is stopped")
    for name, default in _LIGHTGCN.items():
        race.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    overrides = {key: yaml.safe_load(value) for key, value in (own.split("=", 1) for own in arguments.set)}
    table = pq.read_table(arguments.table)
    protocol = Protocol.between(*(table.filter(pc.field("split") == name) for name in ("train", "test")))
    ours, narrow = published(protocol, arguments.table, overrides)
    measure.print_header("model", "recall@20", "seconds", "times shardsage's")

    def scored(name: str, fitted: Fitted) -> float:
        users, items, seconds = fitted
        recall = protocol.recall(users[protocol.asked], items)
        measure.print_row(name, f"{recall:.4f}", f"{seconds:.1f}", f"{seconds / ours[2]:.2f}")
        return recall

    scored("shardsage", ours)
    scored(f"shardsage, model.dim: {_NARROW}", narrow)
    if "als" in arguments.peers:
        scored("ALS", als(protocol.seen))
    if "lightgcn" in arguments.peers:
        model, bound = LightGCN(protocol.seen, *(getattr(arguments, name) for name in _LIGHTGCN)), 0.0
        for multiple in np.linspace(0, arguments.multiple, _SCORINGS + 1)[1:]:
            if scored("LightGCN", model.fitted_until(multiple * ours[2])) >= arguments.target:
                break
            bound = model.seconds / ours[2]
        print(f"\nLightGCN needs more than {bound:.1f} times shardsage's time to reach {arguments.target}.")


if __name__ == "__main__":
    main()
