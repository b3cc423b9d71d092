"""The stack of layers, and the linear head of a supervised model."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.architecture import Architecture
from shardsage.nn.card import ModelConfig
from shardsage.nn.conv import Conv
from shardsage.nn.fused import dense, ops
from shardsage.nn.id_table import IdTable
from shardsage.nn.tensors import beside, onto
from shardsage.sampling.batch import Batch
from shardsage.store.hashing import salt
from shardsage.store.native import Array

Noise = tuple[Array, np.uint64]  # node keys and an RNG key: all that dropout's masks depend on
_DENSE_GAIN = 0.05  # id vectors start small, and dense layers would drown them


class Layer(nn.Module):
    """conv → residual → layer norm → ReLU → unit length → dropout. The last layer stops after the residual."""

    def __init__(self, width_in: int, architecture: Architecture, *, last: bool) -> None:
        super().__init__()
        self.conv = Conv(width_in, architecture.dim, architecture.aggregator)
        self.norm = nn.LayerNorm(architecture.dim) if architecture.layer_norm and not last else None
        self.residual = architecture.residual and width_in == architecture.dim
        self.unit_length = architecture.normalize == "each"
        self.dropout = architecture.dropout
        self.last = last

    def forward(self, own: Tensor, pooled: Tensor, counts: Array, noise: Noise | None = None) -> Tensor:
        h = self.before_relu(own, pooled, counts)
        if self.last:
            return h
        if self.unit_length:
            h = nn.functional.normalize(h.relu_())
        return ops.relu_dropout(h, *noise, self.dropout) if noise else h.relu_()

    def before_relu(self, own: Tensor, pooled: Tensor, counts: Array) -> Tensor:
        h = self.conv.combine(own, pooled, counts)
        if self.residual:
            h = h.add_(own)
        if self.norm:
            weight, bias = self.norm.weight.to(h.dtype), self.norm.bias.to(h.dtype)
            h = nn.functional.layer_norm(h, self.norm.normalized_shape, weight, bias)
        return h


class Network(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.architecture = architecture = config.architecture
        depth = len(architecture.fanouts)
        dim, width = architecture.dim, config.transforms.width
        self.ids = IdTable(architecture.id_rows, dim) if architecture.id_rows else None
        self.encoder = nn.Linear(width, dim, bias=False) if self.ids else None
        widths = [dim if self.ids else width] + [dim] * (depth - 1)
        last = depth - 1 + architecture.dense_layers
        self.layers = nn.ModuleList(Layer(w, architecture, last=i == last) for i, w in enumerate(widths))
        self.dense = nn.ModuleList(nn.Linear(dim, dim) for _ in range(architecture.dense_layers))
        if self.ids:
            self._start_from_ids()
        self.head = nn.Linear(dim, config.labels.outputs) if config.labels else None

    @torch.no_grad()
    def _start_from_ids(self) -> None:
        """Begin as an id's vector plus its neighbours' mean, which already ranks well, and learn from there."""
        conv = self.layer(0).conv
        cast(nn.Linear, self.encoder).weight.mul_(0.1)
        if not self.dense and len(self.layers) == 1 and conv.aggregator == "mean":
            nn.init.eye_(conv.fc_neigh.weight)
            conv.fc_self.weight.zero_()
            conv.fc_self.bias.zero_()

    @torch.no_grad()
    def inherit(self, parent: "Network", *, head: bool) -> None:
        """Take over the parent's weights, and the vectors of the ids that both know."""
        for name, parameter in self.named_parameters():
            if head or not name.startswith("head."):
                parameter.copy_(parent.get_parameter(name))
        if self.ids and parent.ids:
            self.ids.inherit(parent.ids)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def layer(self, index: int) -> Layer:
        return cast(Layer, self.layers[index])

    def forward(self, batch: Batch) -> Tensor:
        """float32 [seeds, dim]: the seeds' embeddings."""
        start = self.encode(self._dropped(batch, batch.inputs, "inputs"), batch.keys, batch.rng_key)
        if batch.outer_mean is None:
            own, pooled = self.layer(0).conv.aggregate(start, batch.blocks[0])
        else:
            own, pooled = start, self._dropped(batch, batch.outer_mean, "outer").to(start.dtype)
        for index, block in enumerate(batch.blocks):
            layer, later = self.layer(index), batch.blocks[index + 1 :]
            noise = (batch.keys, batch.rng_key ^ salt(index)) if self.training else None
            if later and noise and layer.conv.aggregator in ("mean", "gcn") and not layer.unit_length:
                h = layer.before_relu(own, pooled, block.counts)
                own, pooled = ops.activated_mean(h, later[0], *noise, layer.dropout)
            else:
                h = layer(own, pooled, block.counts, noise)
                own, pooled = self.layer(index + 1).conv.aggregate(h, later[0]) if later else (h, h)
        if self.architecture.smoothed_ids:
            start = torch.add(*ops.own_and_mean(start, batch.blocks[-1]))
        return self.embedding(h, start[: len(h)]).index_select(0, beside(batch.seeds, h))

    @torch.no_grad()
    def in_eval_mode(self, batch: Batch) -> Tensor:
        """As in inference, in the middle of training."""
        was_training = self.training
        embeddings = self.eval()(batch)
        self.train(was_training)
        return embeddings

    def encode(self, inputs: Tensor, keys: Array, rng_key: np.uint64 | None = None) -> Tensor:
        """What the first layer reads: the inputs, or with an id table their projection plus the id's vector."""
        if self.ids is None or self.encoder is None:
            return inputs
        hide = self.architecture.id_dropout if self.training else 0
        return dense.linear(inputs, self.encoder).add_(self.ids(keys, hide, rng_key))

    def embedding(self, h: Tensor, shortcut: Tensor) -> Tensor:
        """From the last layer's output. With an id table, `shortcut` is added: the node's encoded row."""
        for index, layer in enumerate(self.dense):
            h = dense.linear(h.relu_() if index else h, cast(nn.Linear, layer))
        if self.ids:
            h = shortcut.add(h, alpha=_DENSE_GAIN if self.dense else 1)
        return h.float() if self.architecture.normalize == "none" else dense.unit_length(h.float())

    def logits(self, embeddings: Tensor) -> Tensor:
        """A unit vector's elements are tiny, so the head sees them scaled to a mean square of 1."""
        assert self.head
        gain = 1.0 if self.architecture.normalize == "none" else math.sqrt(self.architecture.dim)
        return torch.addmm(self.head.bias, embeddings, self.head.weight.T, alpha=gain)

    def _dropped(self, batch: Batch, features: Array | Tensor, what: str) -> Tensor:
        rate = self.architecture.input_dropout if self.training else 0
        return ops.input_dropout(onto(features, self.device), batch.keys, batch.rng_key ^ salt(what), rate)
