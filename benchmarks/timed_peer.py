"""The timed job in stock DGL or PyG, in one process: a GINEConv for each direction, over amounts and ages.

DGL cannot sample by time, and PyG's sampler is in an extension that PyPI has no build of. So both get a
compiled one, which takes each row's newest events before its question's time. Prints the timings as JSON.
"""

import json
import sys
import time
from pathlib import Path

import numba
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional

from benchmarks.peer import dgl, uses_bf16

LIFETIMES = 4.0 ** -torch.arange(8)  # in years


@numba.njit(parallel=True, cache=True)
def newest(offsets, times, nodes, limits, fanout):
    """Each row's count of earlier events; and of those taken, the row, the number and how many are newer."""
    stops, counts = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    for i in numba.prange(len(nodes)):
        start = offsets[nodes[i]]
        counts[i] = np.searchsorted(times[start : offsets[nodes[i] + 1]], limits[i])
        stops[i] = start + counts[i]
    taken = np.minimum(counts, fanout)
    rows = np.repeat(np.arange(len(nodes)), taken)
    newer = np.arange(len(rows)) - (np.cumsum(taken) - taken)[rows]
    return counts, rows, stops[rows] - 1 - newer, newer


class Direction:
    def __init__(self, own, others, times, amounts, nodes):
        order = np.lexsort((times, own))
        self.offsets = np.append(0, np.cumsum(np.bincount(own, minlength=nodes)))
        self.others, self.times, self.amounts = others[order], times[order], amounts[order]

    def draw(self, nodes, limits, fanout):
        counts, rows, events, newer = newest(self.offsets, self.times, nodes, limits, fanout)
        ages = torch.from_numpy((limits[rows] - self.times[events]).astype(np.float32) / (365 * 86_400))
        facts = np.stack([self.amounts[events], np.log1p(newer, dtype=np.float32)], axis=1)
        inputs = torch.cat([torch.from_numpy(facts), (-ages[:, None] / LIFETIMES).clamp(min=-20).exp()], dim=1)
        return rows, self.others[events], inputs, torch.from_numpy(np.log1p(counts, dtype=np.float32))


class DglConv(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.edge, self.conv = nn.Linear(2 + len(LIFETIMES), dim), dgl.nn.GINEConv(nn.Linear(dim, dim))

    def forward(self, sources, targets, rows, inputs):
        block = dgl.create_block((torch.arange(len(rows)), rows), len(rows), len(targets))
        return self.conv(block, (sources, targets), self.edge(inputs))


class PygConv(nn.Module):
    def __init__(self, dim):
        from torch_geometric.nn import GINEConv

        super().__init__()
        self.conv = GINEConv(nn.Linear(dim, dim), edge_dim=2 + len(LIFETIMES))

    def forward(self, sources, targets, rows, inputs):
        return self.conv((sources, targets), torch.stack([torch.arange(len(rows)), rows]), inputs)


class Model(nn.Module):
    def __init__(self, conv, features, settings):
        super().__init__()
        dim, self.fanouts = settings["dim"], settings["fanouts"]
        self.encoder, self.head = nn.Linear(features, dim), nn.Linear(dim, 1)
        self.convs = nn.ModuleList(nn.ModuleList([conv(dim), conv(dim)]) for _ in self.fanouts)
        self.counted = nn.ModuleList(nn.Linear(2, dim) for _ in self.fanouts)

    def forward(self, directions, features, nodes, limits):
        """Each question has a tree of its own, as in PyG's temporal sampling."""
        hops = []
        for fanout in self.fanouts:
            hops.append(drawn := [direction.draw(nodes, limits, fanout) for direction in directions])
            nodes = np.concatenate([nodes, *(own[1] for own in drawn)])
            limits = np.concatenate([limits, *(limits[own[0]] for own in drawn)])
        h = self.encoder(features.index_select(0, torch.from_numpy(nodes)))
        for convs, counted, drawn in zip(self.convs, self.counted, hops[::-1], strict=True):
            targets, *sources = h.split([len(drawn[0][3]), *(len(own[0]) for own in drawn)])
            h = counted(torch.stack([own[3] for own in drawn], dim=1))
            for conv, own, (rows, _, inputs, _) in zip(convs, sources, drawn, strict=True):
                h = h + conv(own, targets, torch.from_numpy(rows), inputs)
            h = h.relu_()
        return self.head(h)[:, 0].float()


def main(library, job_file):
    job, folder = json.loads(Path(job_file).read_text()), Path(job_file).parent
    settings, bf16 = job["train"], uses_bf16(job)
    accounts, payments, questions = (
        pq.read_table(folder / f"{name}.parquet") for name in ("accounts", "payments", "questions")
    )
    features = torch.tensor(pc.list_flatten(accounts["features"]).to_numpy()).view(len(accounts), -1)
    features = features.to(torch.bfloat16 if bf16 else torch.float32)
    src, dst, *events = (column.to_numpy() for column in payments.columns)
    directions = [Direction(*ends, *events, len(accounts)) for ends in ((src, dst), (dst, src))]
    nodes, limits, labels, splits = (column.to_numpy() for column in questions.columns)
    torch.manual_seed(0)
    model = Model({"dgl": DglConv, "pyg": PygConv}[library], features.shape[1], job["model"])

    def logits(rows):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return model(directions, features, nodes[rows], limits[rows])

    train, test = (np.flatnonzero(splits == name) for name in ("train", "test"))
    batches = np.random.default_rng(0).choice(train, (settings["max_steps"], settings["batch_size"]))
    optimizer = torch.optim.AdamW(model.parameters(), settings["learning_rate"], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    logits(batches[0])  # which compiles the sampler
    started = time.perf_counter()
    for batch in batches:
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(
            logits(batch), torch.tensor(labels[batch]).float()
        ).backward()
        optimizer.step()
        schedule.step()
    speed = batches.size / (time.perf_counter() - started)
    with torch.no_grad():
        scores = torch.cat([logits(rows) for rows in np.array_split(test, len(test) // 1024 + 1)])
    test_metrics = {"roc_auc": roc_auc_score(labels[test], scores.numpy())}
    print(json.dumps({"train": {"examples_per_second": speed}, "evaluate": {"test": test_metrics}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
