"""The reference job in plain torch on one GPU, as fast as we could make it.

The graph and the features stay on the GPU. A step draws a fixed number of neighbours with replacement,
so that it never waits for a size, and averages the outer hop as it reads it.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn import functional

FILES = 16
EAGER_STEPS = 3  # before a step is recorded


class Data:
    def __init__(self, folder: Path, device: torch.device) -> None:
        def column(table: pa.Table, name: str) -> torch.Tensor:
            return torch.cat([torch.tensor(own.to_numpy(), device=device) for own in table[name].chunks])

        nodes, edges = pq.read_table(folder / "nodes.parquet"), pq.read_table(folder / "edges.parquet")
        self.ids = nodes["id"].combine_chunks()
        ids, rows = column(nodes, "id").sort()
        src, dst = (rows[torch.searchsorted(ids, column(edges, end))].int() for end in ("src", "dst"))
        count = len(nodes)
        pairs = torch.cat([dst.long() * count + src, src.long() * count + dst]).sort().values
        self.offsets = torch.searchsorted(pairs, torch.arange(count + 1, device=device) * count).int()
        self.neighbors, self.degrees = functional.pad((pairs % count).int(), (0, 1)), self.offsets.diff()
        pieces = [torch.tensor(own.flatten().to_numpy(), device=device) for own in nodes["features"].chunks]
        self.features, self.labels = torch.cat(pieces).view(count, -1).bfloat16(), column(nodes, "label")
        split = nodes["split"].fill_null("").cast(pa.string())
        self.train, self.test = (
            torch.tensor(np.flatnonzero(pc.equal(split, name)), device=device) for name in ("train", "test")
        )

    def sample(self, nodes: torch.Tensor, fanout: int) -> torch.Tensor:
        """[nodes, fanout]. A node without neighbours gets another's, which is rare enough not to matter."""
        places = torch.rand(len(nodes), fanout, device=nodes.device).mul_(self.degrees[nodes, None]).int()
        return self.neighbors[places.add_(self.offsets[nodes, None])]


class Model(nn.Module):
    def __init__(self, features: int, dim: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(2 * features, dim), nn.Linear(2 * dim, dim)
        self.head = nn.Linear(dim, classes)

    def hidden(self, own: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
        return self.first(torch.cat([own, mean], dim=1)).relu_()

    def embeddings(self, own: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
        return functional.normalize(self.second(torch.cat([own, mean], dim=1)).float())

    def logits(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.head(embeddings * embeddings.shape[1] ** 0.5)


def finished(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def train(model: Model, data: Data, job: dict, *, replayed: bool) -> dict:
    """With `replayed`, a whole step is one CUDA graph, its draws included."""
    settings, (inner, outer), device = job["train"], job["model"]["fanouts"], data.train.device
    size, peak = settings["batch_size"], settings["learning_rate"]
    rate, seeds = torch.tensor(peak, device=device), data.train[:size].clone()
    optimizer = torch.optim.AdamW(
        model.parameters(), rate if replayed else peak, fused=True, capturable=replayed
    )

    def step(seeds: torch.Tensor) -> None:
        nodes = torch.cat([seeds.int(), data.sample(seeds, inner).flatten()])
        mean = functional.embedding_bag(data.sample(nodes, outer), data.features, mode="mean")
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            own, sent = model.hidden(data.features.index_select(0, nodes), mean).split(
                [len(seeds), len(seeds) * inner]
            )
            embeddings = model.embeddings(own, sent.unflatten(0, (len(seeds), inner)).mean(dim=1))
        optimizer.zero_grad()
        functional.cross_entropy(model.logits(embeddings), data.labels[seeds]).backward()
        optimizer.step()

    started, graph = finished(device), None
    orders = (data.train[torch.randperm(len(data.train), device=device)] for _ in range(settings["epochs"]))
    batches = list(chain.from_iterable(order.split(size) for order in orders))
    for index, batch in enumerate(batches):
        now = peak * (1 + math.cos(math.pi * index / len(batches))) / 2
        optimizer.param_groups[0]["lr"] = rate.fill_(now) if replayed else now
        if not replayed or index < EAGER_STEPS or len(batch) < size:
            step(batch)
            continue
        if not graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step(seeds)
        seeds.copy_(batch)
        graph.replay()
    seconds = finished(device) - started
    return {"seconds": seconds, "examples_per_second": sum(map(len, batches)) / seconds}


@torch.no_grad()
def embed(model: Model, data: Data, folder: Path) -> torch.Tensor:
    """The whole graph at once, and then a thread for each Parquet file. Returns the predictions."""
    shares = (1 / data.degrees).bfloat16().repeat_interleave(data.degrees)
    means = torch.sparse_csr_tensor(
        data.offsets, data.neighbors[:-1], shares, (len(data.degrees),) * 2, check_invariants=False
    )
    means = means if means.is_cuda else means.float()  # a CPU has no such product in bf16

    def mean(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return (means @ rows.to(means.dtype)).to(rows.dtype)

    with torch.autocast(shares.device.type, torch.bfloat16):
        hidden = model.hidden(data.features, mean(data.features))
        embeddings = model.embeddings(hidden, mean(hidden))
    scores, predictions = model.logits(embeddings).softmax(1).max(1)

    def write(index: int) -> None:
        rows = slice(len(scores) * index // FILES, len(scores) * (index + 1) // FILES)
        vectors, *others = (own[rows].cpu().numpy() for own in (embeddings, predictions, scores))
        vectors = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        table = pa.table([data.ids[rows], vectors, *others], ["id", "embedding", "prediction", "score"])
        options = {"use_dictionary": False, "write_statistics": False, "compression": "none"}
        pq.write_table(table, folder / f"{index}.parquet", 1 << 15, write_batch_size=1 << 16, **options)

    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(FILES) as threads:
        list(threads.map(write, range(FILES)))
    return predictions


def run(job: dict, folder: Path, device: torch.device, *, replayed: bool) -> dict:
    """Laid out like shardsage's result."""
    torch.manual_seed(0)
    started = finished(device)
    data = Data(folder, device)
    result = {"ingest": {"seconds": finished(device) - started}}
    model = Model(data.features.shape[1], job["model"]["dim"], int(data.labels.max()) + 1).to(device)
    result["train"] = train(model, data, job, replayed=replayed)
    started = finished(device)
    predictions = embed(model, data, folder / "out-peer")
    result["embed"] = {"seconds": finished(device) - started}
    accuracy = (predictions == data.labels)[data.test].double().mean().item()
    return result | {"evaluate": {"test": {"accuracy": accuracy}}}
