"""What inference computes in a task, a bounded run of nodes at a time."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shardsage.infer.passes import Batches, Engine, Pass, TooWideError, Work
from shardsage.job.schema import Precision
from shardsage.nn import tensors
from shardsage.nn.device.columns import Sent, features_on
from shardsage.nn.files import load_network
from shardsage.nn.network import Network
from shardsage.nn.tensors import choose_device, choose_precision, to_array
from shardsage.sampling.batch import StoredFeatures
from shardsage.sampling.block import Block, Hop
from shardsage.store.csr import extend_frontier, offsets_of, row_chunks
from shardsage.store.files import vectors
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import SCALE, Column, Reducer

_CHUNK_VALUES = 1 << 21  # of a run's rows: few enough for the last cache, enough to outweigh Python
_CHUNK_EDGES = 1 << 20
_FAR_CHUNKS = 2  # go at once to a GPU or to another process
_BATCH_NODES = 2048
_loading = threading.Lock()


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

    def outputs(self) -> Iterator[tuple[slice, Tensor, Block | None]]:
        """The pass's output and the block behind it, for each run of rows. No nodes make one run, empty."""
        hop, card = self.work.hop, self.work.engine.model.card
        width = max(card.transforms.model_width, card.architecture.dim)
        scale = _FAR_CHUNKS if self.work.engine.gpu or self.reader.threads > 1 else 1
        max_rows = scale * _CHUNK_VALUES // width
        max_edges = _CHUNK_EDGES if card.architecture.reducer else _CHUNK_VALUES * 4 // width
        loads = np.zeros(len(self.nodes))
        if hop:  # a typed layer holds a row for each list, so those count towards the edges' limit
            edges, lists = hop.sizes(self.reader, self.nodes)
            loads = edges + (lists - 1) * (max_edges // (4 * max_rows))
        for rows in list(row_chunks(offsets_of(loads), max_rows, max_edges)) or [slice(0, 0)]:
            nodes = self.nodes[rows]
            if hop:
                yield rows, self._layer(hop, nodes, block := hop.draw(self.reader, nodes)), block
            else:
                yield rows, self._encoded(nodes), None

    def _encoded(self, nodes: Array) -> Tensor:
        work, keys = self.work, self.reader.gather(self.reader.keys, nodes)
        codes = StoredFeatures(work.states, work.engine.dtype).codes(self.reader, nodes)
        types = work.schema.types_of(nodes) if work.schema else None
        return self.network.encode(self._rows(work.states, nodes), keys, types=types, codes=codes)

    def _layer(self, hop: Hop, nodes: Array, block: Block) -> Tensor:
        if reducer := self.network.architecture.reducer:
            sources, block = self._rows(self.work.states, nodes), hop.typed(block, nodes)
            reduced = self._reduced(self.work.messages, block.reducible, reducer)
            block = replace(block, reduced=reduced.to(sources))
        else:
            frontier, positions = extend_frontier(nodes, block.nodes)
            sources = self._rows(self.work.states, frontier)
            block = hop.typed(replace(block, nodes=positions), nodes)
        return self.network.layer(self.work.depth - 1)(block, sources, sources[: len(nodes)])

    def shortcut(self, rows: slice, block: Block | None) -> Tensor:
        """For Network.embedding."""
        encoded = self._rows(self.work.encoded, self.nodes[rows])
        if self.network.architecture.smoothed_ids and block is not None:
            encoded = encoded.add(self._reduced(self.work.encoded, block, "mean").to(encoded))
        return encoded

    def _rows(self, column: Column, nodes: Array) -> Tensor:
        return self._features(column).rows(self.reader, nodes)

    def _reduced(self, column: Column, block: Block, reducer: Reducer) -> Tensor:
        return self._features(column).reduce(self.reader, block, reducer)

    def _features(self, column: Column) -> Sent:
        """The rows that neighbours send are read many times, so a GPU gets them all, if they are at hand."""
        work, reader, device = self.work, self.reader, self.network.device
        stored = StoredFeatures(column, work.engine.dtype)
        if tensors.has_kernels(device) or not (work.hop and column == work.messages and reader.is_local):
            return Sent(stored, device)
        with _loading:
            if column not in work.loaded:
                part_rows = [len(reader.layout.nodes.read(part)) for part in reader.layout.parts]
                work.loaded[column] = features_on(device, stored, reader, part_rows, work.engine.sharing)
            return work.loaded[column]


@torch.no_grad()
def hidden_part(work: Pass, reader: Reader, part: int) -> dict[str, pa.Array]:
    """Each node's `state` after the layer, and the `message` that it sends in the next."""
    task = _Task(work, _network(work.engine), reader, reader.layout.numbers(part))
    out: dict[str, Array] = {}
    for rows, state, _ in task.outputs():
        for name in work.columns:
            values = task.network.layer(work.depth).conv.message(state) if name == "message" else state
            for key, own in (_in_bytes(name, values) if work.is_coarse(name) else {name: values}).items():
                array = to_array(own)
                if key not in out:
                    out[key] = np.empty((len(task.nodes), *array.shape[1:]), array.dtype)
                out[key][rows] = array
    return {name: vectors(values) if values.ndim > 1 else pa.array(values) for name, values in out.items()}


def _in_bytes(name: str, values: Tensor) -> dict[str, Tensor]:
    """A ScaledColumn. Each value is within a 510th of its row's largest."""
    scales = values.amax(dim=1).float().clamp_min(1e-30) / 255
    return {name: (values / scales[:, None]).add_(0.5).to(torch.uint8), f"{name}{SCALE}": scales}


@torch.no_grad()
def embedded(
    work: Work, reader: Reader, nodes: Array, head: int | None = None
) -> Iterator[tuple[slice, Array, Array | None]]:
    """Runs of the nodes, with their float32 embeddings and, if asked, a head's logits until the next run."""
    network = _network(work.engine)
    runs = (
        _by_batch(work, network, reader, nodes)
        if isinstance(work, Batches)
        else _by_pass(work, network, reader, nodes)
    )
    if head is None:
        yield from ((rows, to_array(embeddings), None) for rows, embeddings in runs)
        return
    # Logits can be far wider than a row. One buffer serves them all, as glibc fails to reuse freed tensors
    # between which small results stay alive.
    outputs = network.heads[head].out_features
    buffer = torch.empty(_CHUNK_VALUES // outputs, outputs, device=network.device)
    for rows, embeddings in runs:
        start = rows.start
        for piece in embeddings.split(len(buffer)):
            logits = network.heads[head].answer(piece, out=buffer[: len(piece)])
            yield slice(start, start := start + len(piece)), to_array(piece), to_array(logits)


def _by_pass(work: Pass, network: Network, reader: Reader, nodes: Array) -> Iterator[tuple[slice, Tensor]]:
    task = _Task(work, network, reader, nodes)
    for rows, state, block in task.outputs():
        yield rows, network.embedding(state, task.shortcut(rows, block) if network.ids else state)


def _by_batch(work: Batches, network: Network, reader: Reader, nodes: Array) -> Iterator[tuple[slice, Tensor]]:
    start, size = 0, _BATCH_NODES
    while start < len(nodes):
        rows = slice(start, start + size)
        if work.sampler.cost(reader, nodes[rows], work.engine.model.card.batch_limits) is not None:
            yield rows, network(work.sampler.batch(reader, nodes[rows]))
            start, size = rows.stop, min(2 * size, _BATCH_NODES)
        elif not (size := size // 4):
            raise TooWideError("A node's neighbourhood is too large for one batch.")
