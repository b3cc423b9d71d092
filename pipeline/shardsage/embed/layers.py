"""Tasks that compute one layer for one part, a bounded run of nodes at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardsage.cluster.reader import Reader
from shardsage.embed.manifest import PartWriter
from shardsage.embed.passes import Pass
from shardsage.graph.files import vectors
from shardsage.graph.lists import Lists, extend_frontier, offsets_of, row_chunks
from shardsage.graph.native import Array
from shardsage.graph.shard import Column
from shardsage.model import lstm
from shardsage.model.files import load_network
from shardsage.model.network import Network
from shardsage.model.tensors import ARRAY_TYPES, to_array, to_tensor
from shardsage.records import Receipt

_CHUNK_VALUES = 1 << 20  # of a run's rows, so that they stay in the processor's cache
_CHUNK_EDGES = 1 << 20


@dataclass(frozen=True)
class _Task:
    work: Pass
    network: Network
    reader: Reader
    nodes: Array

    @staticmethod
    def start(work: Pass, reader: Reader, part: int) -> "_Task":
        nodes = reader.layout.numbers(part)
        return _Task(work, load_network(work.model, work.card), reader, nodes)

    @property
    def dtype(self) -> type:
        return ARRAY_TYPES[self.work.precision]

    def outputs(self) -> Iterator[tuple[slice, Tensor]]:
        """The layer's output for each run of rows. A part without nodes has one, empty."""
        work, width = self.work, max(self.work.card.transforms.width, self.work.card.architecture.dim)
        degrees = self.reader.degrees(work.edges, self.nodes) if work.edges else np.zeros(len(self.nodes))
        max_edges = _CHUNK_VALUES * 8 // width if work.card.architecture.aggregator == "lstm" else _CHUNK_EDGES
        for rows in list(row_chunks(offsets_of(degrees), _CHUNK_VALUES // width, max_edges)) or [slice(0, 0)]:
            if not work.edges:
                yield rows, self.encoded(rows)
                continue
            own = to_tensor(self.reader.gather(work.own, self.nodes[rows], self.dtype))
            lists = self.reader.sample(work.edges, self.nodes[rows])
            yield rows, self.network.layer(work.depth - 1)(own, self._pooled(lists).to(own.dtype), lists.counts)

    def encoded(self, rows: slice) -> Tensor:
        inputs = to_tensor(self.reader.gather(self.work.inputs, self.nodes[rows], self.dtype))
        return self.network.encode(inputs, self.reader.gather(self.reader.keys, self.nodes[rows]))

    def shortcut(self, rows: slice) -> Tensor:
        """For Network.embedding. Pass 1 can average the encoded rows, and later passes hand that on."""
        work, nodes = self.work, self.nodes[rows]
        if not work.card.architecture.smoothed_ids:
            return self.encoded(rows)
        if work.depth > 1:
            return to_tensor(self.reader.gather(Column(work.own.table, "shortcut"), nodes, self.dtype))
        assert work.edges
        own = to_tensor(self.reader.gather(work.own, nodes, self.dtype))
        return own + to_tensor(self.reader.reduce(work.own, self.reader.sample(work.edges, nodes), "mean")).to(
            own
        )

    def _pooled(self, lists: Lists) -> Tensor:
        conv = self.network.layer(self.work.depth - 1).conv
        if conv.aggregator != "lstm":
            return to_tensor(self.reader.reduce(self.work.messages, lists, conv.reducer, self.dtype))
        sources, positions = extend_frontier(np.empty(0, np.int64), lists.nodes)
        rows = to_tensor(self.reader.gather(self.work.messages, sources, self.dtype))
        return lstm.last_states(conv.lstm, rows, Lists(lists.offsets, positions))


@torch.no_grad()
def hidden_part(work: Pass, reader: Reader, part: int) -> dict[str, pa.Array]:
    """Each node's `state` after the layer, the `message` that it sends in the next, and its `shortcut`."""
    task = _Task.start(work, reader, part)
    out: dict[str, Array] = {}
    for rows, state in task.outputs():
        for name in work.columns:
            values = task.shortcut(rows) if name == "shortcut" else state
            values = task.network.layer(work.depth).conv.message(values) if name == "message" else values
            if name not in out:
                out[name] = np.empty((len(task.nodes), values.shape[1]), task.dtype)
            out[name][rows] = to_array(values)
    return {name: vectors(values) for name, values in out.items()}


@torch.no_grad()
def published_part(work: Pass, writer: PartWriter, reader: Reader, part: int) -> Receipt:
    task = _Task.start(work, reader, part)
    user_ids, labels = reader.layout.nodes.read(part)["id"], work.card.labels

    def batches() -> Iterator[dict[str, pa.Array]]:
        for rows, state in task.outputs():
            embeddings = task.network.embedding(state, task.shortcut(rows) if task.network.ids else state)
            columns = writer.columns(part, user_ids[rows], embeddings.numpy())
            if labels and part in writer.labelled_parts:
                columns |= labels.decode(task.network.logits(embeddings).numpy())
            yield columns

    return writer.write(part, batches())
