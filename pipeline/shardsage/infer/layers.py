"""What inference computes in a task, a bounded run of nodes at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardsage.infer.passes import Batches, Engine, Pass, TooWideError, Work
from shardsage.job.schema import Precision
from shardsage.nn.files import load_network
from shardsage.nn.fused import lstm
from shardsage.nn.network import Network
from shardsage.nn.tensors import choose_device, choose_precision, onto, to_array
from shardsage.store.csr import CSR, extend_frontier, offsets_of, row_chunks
from shardsage.store.files import vectors
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column

_CHUNK_VALUES = 1 << 21  # of a run's rows: few enough for the last cache, enough to outweigh Python
_CHUNK_EDGES = 1 << 20
_FAR_CHUNKS = 2  # go at once to a GPU or to another process
_BATCH_NODES = 2048


def precision_here(wanted: Precision, gpu: bool) -> str:
    return choose_precision(wanted, choose_device(gpu))


def _network(engine: Engine) -> Network:
    return load_network(engine.model.folder, engine.model.card, choose_device(engine.gpu))


@dataclass(frozen=True)
class _Task:
    work: Pass
    network: Network
    reader: Reader
    nodes: Array

    def outputs(self) -> Iterator[tuple[slice, Tensor, CSR | None]]:
        """The layer's output and the lists behind it, for each run of rows. No nodes make one run, empty."""
        work, card = self.work, self.work.engine.model.card
        width, scale = (
            max(card.transforms.width, card.architecture.dim),
            _FAR_CHUNKS if work.engine.gpu or self.reader.threads > 1 else 1,
        )
        degrees = self.reader.degrees(work.edges, self.nodes) if work.edges else np.zeros(len(self.nodes))
        max_edges = _CHUNK_VALUES * 4 // width if card.architecture.aggregator == "lstm" else _CHUNK_EDGES
        runs = row_chunks(offsets_of(degrees), scale * _CHUNK_VALUES // width, max_edges)
        for rows in list(runs) or [slice(0, 0)]:
            if not work.edges:
                yield rows, self._encoded(rows), None
                continue
            own, lists = (
                self._rows(work.own, self.nodes[rows]),
                self.reader.sample(work.edges, self.nodes[rows]),
            )
            yield (
                rows,
                self.network.layer(work.depth - 1)(own, self._pooled(lists).to(own), lists.counts),
                lists,
            )

    def shortcut(self, rows: slice, lists: CSR | None) -> Tensor:
        """For Network.embedding. Pass 1 can average the encoded rows, and later passes hand that on."""
        if not self.network.architecture.smoothed_ids:
            return self._encoded(rows)
        if self.work.depth > 1:
            return self._rows(Column(self.work.own.table, "shortcut"), self.nodes[rows])
        assert lists is not None
        own = self._rows(self.work.own, self.nodes[rows])
        return own + onto(self.reader.reduce(self.work.own, lists, "mean"), own.device).to(own)

    def _rows(self, column: Column, nodes: Array) -> Tensor:
        return onto(self.reader.gather(column, nodes, self.work.engine.dtype), self.network.device)

    def _encoded(self, rows: slice) -> Tensor:
        nodes = self.nodes[rows]
        return self.network.encode(
            self._rows(self.work.inputs, nodes), self.reader.gather(self.reader.keys, nodes)
        )

    def _pooled(self, lists: CSR) -> Tensor:
        conv, messages = self.network.layer(self.work.depth - 1).conv, self.work.messages
        if conv.aggregator != "lstm":
            return onto(
                self.reader.reduce(messages, lists, conv.reducer, self.work.engine.dtype), self.network.device
            )
        sources, positions = extend_frontier(np.empty(0, np.int64), lists.nodes)
        return lstm.last_states(conv.lstm, self._rows(messages, sources), CSR(lists.offsets, positions))


@torch.no_grad()
def hidden_part(work: Pass, reader: Reader, part: int) -> dict[str, pa.Array]:
    """Each node's `state` after the layer, the `message` that it sends in the next, and its `shortcut`."""
    task = _Task(work, _network(work.engine), reader, reader.layout.numbers(part))
    out: dict[str, Array] = {}
    for rows, state, lists in task.outputs():
        for name in work.columns:
            values = task.shortcut(rows, lists) if name == "shortcut" else state
            values = task.network.layer(work.depth).conv.message(values) if name == "message" else values
            if name not in out:
                out[name] = np.empty((len(task.nodes), values.shape[1]), work.engine.dtype)
            out[name][rows] = to_array(values)
    return {name: vectors(values) for name, values in out.items()}


@torch.no_grad()
def embedded(
    work: Work, reader: Reader, nodes: Array, *, predict: bool
) -> Iterator[tuple[slice, Array, Array | None]]:
    """Runs of the nodes, with their float32 embeddings and, if asked, the head's logits."""
    network = _network(work.engine)
    runs = (
        _by_batch(work, network, reader, nodes)
        if isinstance(work, Batches)
        else _by_pass(work, network, reader, nodes)
    )
    labels = work.engine.model.card.labels if predict else None
    for rows, embeddings in runs:
        if not labels:
            yield rows, to_array(embeddings), None
            continue
        start = rows.start
        for piece in embeddings.split(_CHUNK_VALUES // labels.outputs):  # logits can be far wider than a row
            yield slice(start, start := start + len(piece)), to_array(piece), to_array(network.logits(piece))


def _by_pass(work: Pass, network: Network, reader: Reader, nodes: Array) -> Iterator[tuple[slice, Tensor]]:
    task = _Task(work, network, reader, nodes)
    for rows, state, lists in task.outputs():
        yield rows, network.embedding(state, task.shortcut(rows, lists) if network.ids else state)


def _by_batch(work: Batches, network: Network, reader: Reader, nodes: Array) -> Iterator[tuple[slice, Tensor]]:
    start, size = 0, _BATCH_NODES
    while start < len(nodes):
        rows = slice(start, start + size)
        if work.sampler.cost(reader, nodes[rows], work.engine.model.card.batch_limits) is not None:
            yield rows, network(work.sampler.batch(reader, nodes[rows]))
            start, size = rows.stop, min(2 * size, _BATCH_NODES)
        elif not (size := size // 4):
            raise TooWideError("A node's neighbourhood is too large for one batch.")
