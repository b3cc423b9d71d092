"""A typed job in stock DGL or PyG, in one process: a SAGEConv for each relation and direction, summed.

Both get DGL's blocks, which hold only what each layer needs. PyG's own sampler is in an extension that PyPI has
no build of. They use bf16 wherever shardsage would. Prints the timings as JSON.
"""

import json
import sys
import time
from itertools import chain, islice
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn import functional

from benchmarks.peer import SAGEConv, dgl, uses_bf16

SCORED = 5_000  # test nodes, with sampled neighbours


class DglLayer(dgl.nn.HeteroGraphConv):
    def __init__(self, relations, widths, dim):
        super().__init__(
            {name: SAGEConv((widths[src], widths[dst]), dim, "mean") for src, name, dst in relations}
        )


class PygLayer(nn.Module):
    def __init__(self, relations, widths, dim):
        from torch_geometric import nn as pyg

        super().__init__()
        self.convs = nn.ModuleDict(
            {name: pyg.SAGEConv((widths[src], widths[dst]), dim) for src, name, dst in relations}
        )

    def forward(self, block, h):
        """What `to_hetero` with `trim_to_layer` computes, on sparse matrices, which PyG averages fastest."""
        out = {}
        for src, name, dst in block.canonical_etypes:
            if targets := block.num_dst_nodes(dst):
                offsets, sources, _ = block.adj_tensors("csc", etype=name)
                ones = h[src].new_ones(len(sources))
                matrix = torch.sparse_csr_tensor(offsets, sources, ones, (targets, len(h[src])))
                rows = self.convs[name]((h[src], h[dst][:targets]), matrix)
                out[dst] = out[dst] + rows if dst in out else rows
        return out


class Model(nn.Module):
    def __init__(self, layer, relations, widths, classes, settings):
        super().__init__()
        dim = settings["dim"]
        inputs = [widths] + [dict.fromkeys(widths, dim)] * (len(settings["fanouts"]) - 1)
        self.layers = nn.ModuleList(layer(relations, own, dim) for own in inputs)
        self.head = nn.Linear(dim, classes)

    def forward(self, blocks, h, labelled):
        for layer, block in zip(self.layers, blocks, strict=True):
            h = layer(block, h)
            if layer is not self.layers[-1]:
                h = {name: rows.relu_() for name, rows in h.items()}
        return self.head(functional.normalize(h[labelled].float()) * self.head.in_features**0.5).float()


def read(folder, job, dtype):
    tables = {name: pq.read_table(folder / table["path"]) for name, table in job["nodes"].items()}
    edges, features = {}, {}
    for name, table in job["edges"].items():
        src, dst = (torch.tensor(column.to_numpy()) for column in pq.read_table(folder / table["path"]).columns)
        edges[table["src_type"], name, table["dst_type"]] = src, dst
        edges[table["dst_type"], f"{name}_back", table["src_type"]] = dst, src
    for name, table in tables.items():
        features[name] = (
            torch.tensor(pc.list_flatten(table["features"]).to_numpy()).view(len(table), -1).to(dtype)
        )
    return (
        dgl.heterograph(edges, {name: len(table) for name, table in tables.items()}).formats("csc"),
        features,
        tables,
    )


def main(library, job_file):
    job, folder = json.loads(Path(job_file).read_text()), Path(job_file).parent
    settings, bf16 = job["train"], uses_bf16(job)
    torch.manual_seed(0)
    graph, features, tables = read(folder, job, torch.bfloat16 if bf16 else torch.float32)
    (labelled,) = (name for name, table in job["nodes"].items() if "label" in table)
    labels = torch.tensor(tables[labelled]["label"].to_numpy())
    train, test = (
        torch.tensor(pc.indices_nonzero(pc.equal(tables[labelled]["split"], name)).to_numpy().astype(int))
        for name in ("train", "test")
    )
    widths, layer = {name: rows.shape[1] for name, rows in features.items()}, {"dgl": DglLayer, "pyg": PygLayer}
    model = Model(layer[library], graph.canonical_etypes, widths, int(labels.max()) + 1, job["model"])
    sampler = dgl.dataloading.NeighborSampler(job["model"]["fanouts"][::-1])

    def logits(seeds):
        inputs, _, blocks = sampler.sample_blocks(graph, {labelled: seeds})
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return model(
                blocks, {name: features[name].index_select(0, own) for name, own in inputs.items()}, labelled
            )

    epochs = (
        train[torch.randperm(len(train))].split(settings["batch_size"]) for _ in range(settings["epochs"])
    )
    batches = list(islice(chain.from_iterable(epochs), settings.get("max_steps")))
    optimizer = torch.optim.AdamW(model.parameters(), settings["learning_rate"], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    started = time.perf_counter()
    for batch in batches:
        optimizer.zero_grad()
        functional.cross_entropy(logits(batch), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    speed = sum(map(len, batches)) / (time.perf_counter() - started)
    with torch.no_grad():
        right = [
            logits(seeds).argmax(1) == labels[seeds] for seeds in test[:SCORED].split(settings["batch_size"])
        ]
    accuracy = torch.cat(right).double().mean().item()
    print(json.dumps({"train": {"examples_per_second": speed}, "evaluate": {"test": {"accuracy": accuracy}}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
