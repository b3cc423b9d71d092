"""The stack of layers, and the heads of a supervised model."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.errors import RunError
from shardsage.job.schema import AGGREGATORS
from shardsage.nn.aggregators import mean
from shardsage.nn.architecture import Architecture
from shardsage.nn.card import ModelConfig
from shardsage.nn.fused import dense, ops
from shardsage.nn.heads import Head
from shardsage.nn.id_files import StoredIds
from shardsage.nn.id_table import IdTable
from shardsage.nn.layer import Layer, LayerShape
from shardsage.nn.relational import RelationalSage
from shardsage.nn.sage import Sage
from shardsage.nn.tensors import beside, onto
from shardsage.nn.type_encoder import TypeEncoder, words_of
from shardsage.nn.user_layer import UserConv
from shardsage.sampling.batch import Batch
from shardsage.sampling.block import Block
from shardsage.store.csr import CSR
from shardsage.store.hashing import salt
from shardsage.store.native import Array

Noise = tuple[Array, np.uint64]  # node keys and an RNG key: all that dropout's masks depend on
_DENSE_GAIN = 0.05  # id vectors start small, and dense layers would drown them


def _conv(architecture: Architecture, shape: LayerShape) -> Layer:
    if architecture.layer:
        code = architecture.on(architecture.backend).backend.layer
        assert code
        return UserConv(code, shape)
    if architecture.aggregator not in AGGREGATORS:
        raise RunError(f"The model's aggregator, {architecture.aggregator}, needs a newer shardsage.")
    kind = import_module(f"shardsage.nn.aggregators.{architecture.aggregator}").Conv
    if architecture.typed and issubclass(kind, Sage):
        return RelationalSage(shape, kind, stock=architecture.backend.stock)
    conv = kind(shape)
    if isinstance(conv, Sage):
        conv.stock = architecture.backend.stock
    return conv


def _shape(config: ModelConfig, *, reads_inputs: bool) -> LayerShape:
    dim, transforms, edges = config.architecture.dim, config.transforms, config.transforms.edges
    shape = LayerShape(transforms.model_width if reads_inputs else dim, dim)
    if not edges:
        return shape
    own = transforms.own_widths if reads_inputs else (dim,) * len(transforms.types)
    widths = dict(zip(transforms.types, own, strict=True))
    sent = tuple(widths[sender] if sender else None for sender in edges.senders)
    events = 2 * len(edges.relations), edges.width, bool(edges.period)
    return LayerShape(shape.width_in, dim, *events, own, sent, reads_inputs)


class Stage(nn.Module):
    """conv → residual → layer norm → ReLU → unit length → dropout. The last stops after the residual.

    Training, validation, inference and serving all compute a layer by calling this.
    """

    def __init__(self, shape: LayerShape, architecture: Architecture, *, last: bool) -> None:
        super().__init__()
        self.conv = _conv(architecture, shape)
        self.norm = nn.LayerNorm(architecture.dim) if architecture.layer_norm and not last else None
        self.residual = architecture.residual and shape.width_in == architecture.dim
        self.unit_length = architecture.normalize == "each"
        self.dropout = architecture.dropout
        self.last = last or architecture.reads_history  # whose rows are summands of the output at any depth

    def forward(
        self,
        block: Block,
        sources: Tensor,
        targets: Tensor,
        noise: Noise | None = None,
        *,
        activate: bool = True,
    ) -> Tensor:
        h = self.conv(block, sources, targets)
        if self.residual:
            h = h.add_(targets)
        if self.norm:
            weight, bias = self.norm.weight.to(h.dtype), self.norm.bias.to(h.dtype)
            h = nn.functional.layer_norm(h, self.norm.normalized_shape, weight, bias)
        if self.last or not activate:
            return h
        if self.unit_length:
            h = nn.functional.normalize(h.relu_())
        return ops.relu_dropout(h, *noise, self.dropout) if noise else h.relu_()


class Network(nn.Module):
    rotation: Tensor | None  # [dim, dim], orthogonal: the last step of a retrained model's output

    def __init__(self, config: ModelConfig, ids: IdTable | StoredIds | None = None) -> None:
        super().__init__()
        assert bool(ids) == bool(config.architecture.id_rows)
        self.architecture = architecture = config.architecture
        depth, dim, width = len(architecture.fanouts), architecture.dim, config.transforms.width
        self.register_buffer("rotation", None)
        self.ids = ids
        self.type_encoder = TypeEncoder(config.transforms, dim) if architecture.encoder else None
        self.encoder = nn.Linear(width, dim, bias=False) if self.ids and not architecture.encoder else None
        shapes = [_shape(config, reads_inputs=not (i or architecture.encodes)) for i in range(depth)]
        last = depth - 1 + architecture.dense_layers
        self.layers = nn.ModuleList(Stage(s, architecture, last=i == last) for i, s in enumerate(shapes))
        self.dense = nn.ModuleList(nn.Linear(dim, dim) for _ in range(architecture.dense_layers))
        if self.ids:
            self._start_from_ids()
        self.heads = [Head(labels, architecture) for labels in config.labels]
        for index, head in enumerate(self.heads):
            self.add_module(f"head{index or ''}", head)

    @torch.no_grad()
    def _start_from_ids(self) -> None:
        """Begin as an id's vector plus its neighbours' mean, which already ranks well, and learn from there."""
        for weight in self.encoder_weights:
            weight.mul_(0.1)
        if isinstance(first := self.layer(0).conv, RelationalSage) and len(self.layers) == 1 and not self.dense:
            first.start_as_mean()
        if conv := self._only_mean:
            nn.init.eye_(conv.fc_neigh.weight)
            conv.fc_self.weight.zero_()
            conv.fc_self.bias.zero_()

    @property
    def encoder_weights(self) -> Iterable[Tensor]:
        return cast(nn.Module, self.encoder or self.type_encoder).parameters()

    @property
    def neighbor_weights(self) -> list[Tensor]:
        """Those that carry the neighbours' rows into a layer's output."""
        return [own for name, own in self.named_parameters() if {"sent", "fc_neigh"} & set(name.split("."))]

    @property
    def _only_mean(self) -> mean.Conv | None:
        """The layer, if the network is a single one of the `mean` kind."""
        conv, alone = self.layer(0).conv, not self.dense and len(self.layers) == 1
        return conv if alone and isinstance(conv, mean.Conv) and conv.dgl_name == "mean" else None

    @torch.no_grad()
    def inherit(self, parent: "Network", *, head: bool) -> None:
        """Take over the parent's weights, and the vectors of the ids that both know."""
        for name, parameter in self.named_parameters():
            if head or not name.startswith("head"):
                parameter.copy_(parent.get_parameter(name))
        if head and parent.rotation is not None:  # training goes on without the rotation
            for own in (own for own in self.heads if not own.of_ends):
                own.weight.copy_(own.weight @ parent.rotation.T)
        learns_ids = not self.architecture.reads_history
        if learns_ids and isinstance(self.ids, IdTable) and isinstance(parent.ids, StoredIds):
            self.ids.inherit(parent.ids)

    def rotate(self, rotation: Tensor) -> None:
        """Turn a trained network's output, and the heads with it, so that no prediction changes."""
        self.rotation = rotation
        for head in self.heads:
            head.rotate(rotation)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def layer(self, index: int) -> Stage:
        return cast(Stage, self.layers[index])

    def forward(self, batch: Batch) -> Tensor:
        """float32 [seeds, dim]: the seeds' embeddings."""
        architecture = self.architecture
        if self.training and architecture.layer:  # its own dropout must not depend on where training resumed
            torch.manual_seed(int(batch.rng_key))
        inputs = self._dropped(batch.inputs, batch.keys, batch.rng_key ^ salt("inputs"))
        h = encoded = self.encode(inputs, batch.keys, batch.rng_key, batch.types, batch.codes, batch.id_vectors)
        # Before a mean, the activation is left to that mean, so that one pass makes both gradients.
        fuses = self.training and architecture.averages and architecture.normalize != "each"
        noise: Noise | None = None
        reduced: Tensor | None
        for index, block in enumerate(batch.blocks):
            lists, count = block.reducible, len(block)
            if block.reduced is not None:
                outer = self._dropped(
                    block.reduced, block.keys_of_lists(batch.keys), batch.rng_key ^ salt("outer")
                )
                targets, reduced = h, outer.to(h.dtype)
            elif fuses and noise:
                targets, reduced = ops.activated_mean(h, lists, count, *noise, architecture.dropout)
            else:
                targets, reduced = (
                    ops.own_and_mean(h, lists, count) if architecture.averages else (h[:count], None)
                )
            noise = (batch.keys, batch.rng_key ^ salt(index)) if self.training else None
            activate = not fuses or block is batch.blocks[-1]
            h = self.layer(index)(replace(block, reduced=reduced), h, targets, noise, activate=activate)
        if architecture.smoothed_ids:
            encoded = torch.add(*ops.own_and_mean(encoded, batch.blocks[-1]))
        return self.embedding(h, encoded[: len(h)]).index_select(0, beside(batch.seeds, h))

    @torch.no_grad()
    def in_eval_mode(self, batch: Batch) -> Tensor:
        """As in inference, in the middle of training."""
        was_training = self.training
        embeddings = self.eval()(batch)
        self.train(was_training)
        return embeddings

    def encode(
        self,
        inputs: Tensor,
        keys: Array,
        rng_key: np.uint64 | None = None,
        types: Array | None = None,
        codes: CSR | None = None,
        id_vectors: Array | None = None,
    ) -> Tensor:
        """What the first layer reads: the inputs, or their projection plus the id's vector if there is one."""
        if self.type_encoder:
            rate = self.architecture.input_dropout if self.training else 0
            inputs = self.type_encoder(
                inputs,
                types,
                words_of(codes, keys, rng_key or np.uint64(0), rate, self.type_encoder.identities),
            )
        elif self.encoder:
            inputs = dense.linear(inputs, self.encoder)
        if self.ids is None:
            return inputs
        if id_vectors is not None:
            return inputs.add_(onto(id_vectors, inputs.device))
        hide = self.architecture.id_dropout if self.training else 0
        return inputs.add_(onto(self.ids(keys, hide, rng_key), inputs.device))

    def embedding(self, h: Tensor, shortcut: Tensor) -> Tensor:
        """From the last layer's output. With an id table, `shortcut` is added.

        That is the node's encoded row, with `smoothed_ids` plus the mean of its neighbours'.
        """
        if self.architecture.reads_history:  # which has gated the node's own row already
            shortcut = h
        for index, layer in enumerate(self.dense):
            h = dense.linear(h.relu_() if index else h, cast(nn.Linear, layer))
        if self.ids and shortcut is not h:
            h = shortcut.add(h, alpha=_DENSE_GAIN if self.dense else 1)
        h = h.float() if self.architecture.normalize == "none" else dense.unit_length(h.float())
        return h if self.rotation is None else h @ self.rotation

    def _dropped(self, features: Array | Tensor, keys: Array, rng_key: np.uint64) -> Tensor:
        rate = self.architecture.input_dropout if self.training else 0
        return ops.input_dropout(onto(features, self.device), keys, rng_key, rate)
