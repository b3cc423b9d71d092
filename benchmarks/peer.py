"""The same job in stock DGL, in one process, as fast as we could make it. Prints its timings as JSON.

It reads a shardsage job file, and trains the same layers with the same batches, optimiser and schedule.
`measure.run` gives it the tuned allocator. It uses bf16 wherever shardsage would.
"""

import json
import os
import sys
import time
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn import functional

os.environ["DGLBACKEND"] = "pytorch"

import dgl
from dgl.nn.pytorch import SAGEConv

torch.jit.script = lambda scripted: scripted  # gone from torch, but PyG 2.8 calls it on import

NEGATIVES = 20
WALK_LENGTH = 5


class Layer(nn.Module):
    def __init__(self, width_in, width_out, aggregator):
        super().__init__()
        self.pool = nn.Linear(width_in, width_in) if aggregator == "meanpool" else None
        self.conv = SAGEConv(width_in, width_out, "mean" if self.pool else aggregator)

    def forward(self, graph, h):
        weighted = "share" in graph.edata and not graph.is_block  # a draw by weight has used them already
        shares = graph.edata["share"].to(h.dtype) if weighted else None
        return self.conv(graph, (self.pool(h).relu_(), h[: graph.num_dst_nodes()]) if self.pool else h, shares)


class Model(nn.Module):
    def __init__(self, features, classes, settings):
        super().__init__()
        widths = [features] + [settings["dim"]] * (len(settings["fanouts"]) - 1)
        self.layers = nn.ModuleList(Layer(width, settings["dim"], settings["aggregator"]) for width in widths)
        self.dense = nn.ModuleList(
            nn.Linear(widths[-1], widths[-1]) for _ in range(settings.get("dense_layers", 0))
        )
        self.head = nn.Linear(settings["dim"], classes)

    def forward(self, graphs, h):
        for layer, graph in zip(self.layers, graphs, strict=True):
            h = layer(graph, h)
            if layer is not self.layers[-1]:
                h = h.relu_()
        for dense in self.dense:
            h = dense(h.relu_())
        return functional.normalize(h.float())

    def logits(self, embeddings):
        return self.head(embeddings * embeddings.shape[1] ** 0.5)


class Data:
    def __init__(self, folder, dtype):
        nodes, edges = pq.read_table(folder / "nodes.parquet"), pq.read_table(folder / "edges.parquet")
        self.ids = nodes["id"].combine_chunks()
        src, dst = (
            torch.from_numpy(pc.index_in(edges[end], self.ids).to_numpy().copy()) for end in ("src", "dst")
        )
        del edges
        graph = dgl.graph((torch.cat([src, dst]).long(), torch.cat([dst, src]).long()), num_nodes=len(nodes))
        self.graph = graph.formats("csc")
        features = np.concatenate([chunk.flatten().to_numpy() for chunk in nodes["features"].chunks])
        self.features = torch.from_numpy(features.reshape(len(nodes), -1)).to(dtype)
        self.labels = torch.from_numpy(nodes["label"].to_numpy().copy())
        self.train, self.test = (
            torch.from_numpy(np.flatnonzero(pc.equal(nodes["split"], name).fill_null(False)))
            for name in ("train", "test")
        )


def neighborhoods(graph, settings):
    """PinSage's, computed once, as shardsage does."""
    walks = dgl.sampling.RandomWalkNeighborSampler(
        graph.reverse(), 4, 0.5, settings["walks"], settings["neighborhood"]
    )
    graph = walks(graph.nodes())
    counts = graph.edata.pop("weights").float()
    graph.edata["share"] = dgl.ops.e_div_v(graph, counts, dgl.ops.copy_e_mean(graph, counts))
    return graph.formats("csc")


def train(model, data, job, autocast):
    settings, graph = job["train"], data.graph
    with_labels, with_walks = settings["objective"] != "unsupervised", settings["objective"] != "supervised"
    pool = data.train if with_labels else torch.arange(graph.num_nodes())
    if with_walks:
        walk_graph = graph.reverse()  # walks follow out-edges; the graph is symmetric and this copies nothing
        cumulative = (graph.in_degrees().double() ** 0.75).cumsum(0)
    epochs = (pool[torch.randperm(len(pool))].split(settings["batch_size"]) for _ in range(settings["epochs"]))
    batches = list(islice(chain.from_iterable(epochs), settings.get("max_steps")))
    sampler = dgl.dataloading.NeighborSampler(
        job["model"]["fanouts"][::-1], prob="share" if "share" in graph.edata else None
    )
    optimizer = torch.optim.AdamW(model.parameters(), settings["learning_rate"], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    started = time.perf_counter()
    for batch in batches:
        seeds, size = batch, len(batch)
        if with_walks:
            starts = torch.randint(graph.num_nodes(), (size,))
            walks, _ = dgl.sampling.random_walk(walk_graph, starts, length=WALK_LENGTH)
            near = walks[torch.arange(size), torch.randint(1, WALK_LENGTH + 1, (size,))].clamp(min=0)
            negatives = torch.searchsorted(cumulative, torch.rand(NEGATIVES).double() * cumulative[-1])
            seeds, positions = torch.cat([batch[: size * with_labels], starts, near, negatives]).unique(
                return_inverse=True
            )
        inputs, _, blocks = sampler.sample_blocks(graph, seeds)
        with autocast:
            z = model(blocks, data.features.index_select(0, inputs))
        loss = 0
        if with_walks:
            z, anchors, near, negatives = z[positions].split([size * with_labels, size, size, NEGATIVES])
            loss -= functional.logsigmoid((anchors * near).sum(1)).mean()
            loss -= functional.logsigmoid(-anchors @ negatives.T).sum(1).mean()
        if with_labels:
            loss += functional.cross_entropy(model.logits(z), data.labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "examples_per_second": sum(map(len, batches)) / seconds}


@torch.no_grad()
def embed(model, data, url, autocast):
    """The whole graph in memory, which is DGL's fastest way."""
    with autocast:
        embeddings = model([data.graph] * len(model.layers), data.features)
    scores, predictions = model.logits(embeddings).softmax(1).max(1)
    vectors = pa.FixedSizeListArray.from_arrays(embeddings.numpy().ravel(), embeddings.shape[1])
    table = pa.table(
        {"id": data.ids, "embedding": vectors, "prediction": predictions.numpy(), "score": scores.numpy()}
    )
    options = {"use_dictionary": False, "write_statistics": False, "compression": "none"}
    pq.write_table(table, url, row_group_size=1 << 15, write_batch_size=1 << 16, **options)
    return predictions


def uses_bf16(job):
    has = torch.cpu.get_capabilities()
    return job["train"].get("precision") != "fp32" and any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16")))


def main(verb, job_file):
    job, folder = json.loads(Path(job_file).read_text()), Path(job_file).parent
    bf16 = uses_bf16(job)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=bf16)
    torch.manual_seed(0)
    started = time.perf_counter()
    data = Data(folder, torch.bfloat16 if bf16 else torch.float32)
    result = {"ingest": {"seconds": time.perf_counter() - started}}
    if verb == "partition":
        graph = data.graph.formats(["coo", "csr", "csc"])
        graph.ndata.update(features=data.features.float(), labels=data.labels)
        dgl.distributed.partition_graph(graph, "peer", 4, str(folder / "out-peer"), part_method="random")
        result["ingest"]["seconds"] = time.perf_counter() - started
    else:
        if job["model"].get("kind") == "pinsage":
            data.graph = neighborhoods(data.graph, job["model"])
        model = Model(data.features.shape[1], int(data.labels.max()) + 1, job["model"])
        if verb != "embed":  # which takes as long with any weights
            result["train"] = train(model, data, job, autocast)
    if verb in ("run", "embed"):
        (folder / "out-peer").mkdir(exist_ok=True)
        started = time.perf_counter()
        predictions = embed(model, data, folder / "out-peer" / "embeddings.parquet", autocast)
        result["embed"] = {"seconds": time.perf_counter() - started}
        result["evaluate"] = {
            "test": {"accuracy": (predictions == data.labels)[data.test].double().mean().item()}
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
