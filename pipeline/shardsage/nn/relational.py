"""Layers with weights for each node type and each relation, as in R-GCN (Schlichtkrull et al., 2018).

    W_type h_v + b_type + Σ over the relations that v has: W_relation [reduce(the h_u), extras]

Each direction of a relation counts as one. An aggregator supplies `reduce`.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn import tensors
from shardsage.nn.fused import messages, ops
from shardsage.nn.fused.grouped import GroupedLinear, Groups, Term, add_products
from shardsage.nn.layer import Layer, LayerShape
from shardsage.nn.sage import Sage
from shardsage.nn.tensors import beside, to_array
from shardsage.sampling.block import LIFETIMES, Block, Lists
from shardsage.store.native import Array

LOG_SCALE = 0.5  # brings the log of a count to the size of other inputs


class Relational(Layer):
    stock = False  # whether plain torch does the products

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape = replace(shape, lifetimes=LIFETIMES)
        self.own = GroupedLinear(shape.type_widths, 1, shape.width_out)
        widths = [None if width is None else self.reduced_width(width) for width in shape.relation_widths]
        self.sent = GroupedLinear(widths, self.extra_width, shape.width_out)

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        lists = block.lists
        assert lists is not None and block.types is not None
        reduced, extras = self.read(lists, sources, targets, block.reduced)
        by_type = Groups.of(block.types, len(self.shape.type_widths), bias=True)
        by_relation = Groups(lists.bounds, np.arange(len(lists)), lists.owners, extras)
        terms = Term(self.own, targets, by_type), Term(self.sent, reduced, by_relation)
        return add_products(targets.new_empty((len(block), self.shape.width_out)), *terms, stock=self.stock)

    def read(
        self, lists: Lists, sources: Tensor, targets: Tensor, reduced: Tensor | None
    ) -> tuple[Tensor, Array]:
        """What the relations' weights read: each list's reduction, which owners may have done, and extras."""
        reduced = self.reduce(lists, sources, targets) if reduced is None else reduced
        return self.scaled(lists, reduced), self.extras(lists)

    def reduce(self, lists: Lists, sources: Tensor, targets: Tensor) -> Tensor:
        """[lists, reduced_width], of the targets' type."""
        raise NotImplementedError

    def reduced_width(self, source_width: int) -> int:
        return source_width

    def scaled(self, lists: Lists, reduced: Tensor) -> Tensor:
        """What follows the reduction, whether this layer did that or the owners."""
        return reduced

    @property
    def extra_width(self) -> int:
        return 2 + self.shape.edge_width

    def extras(self, lists: Lists) -> Array:
        """float32 [lists, extra_width]: 1, the log of the whole list's size, and its edges' mean inputs."""
        out = np.ones((len(lists), 2 + self.shape.edge_width), np.float32)
        out[:, 1] = LOG_SCALE * np.log(lists.sizes)
        if self.shape.edge_width:
            of_edges = replace(lists, nodes=np.arange(len(lists.nodes)))
            out[:, 2:] = to_array(ops.mean(torch.from_numpy(lists.edge_inputs), of_edges))[:, :-1]
        return out

    @torch.no_grad()
    def start_as_mean(self) -> None:
        """The output begins as the sum of the relations' reductions."""
        for weight in self.own.weights.values():
            weight.zero_()
        for weight in self.sent.weights.values():
            nn.init.eye_(weight)


class EdgeMessages(nn.Module):
    """[edges, in]: each edge's source, and if edges have inputs, ReLU(h_u + U_relation [inputs, 1])."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        widths = [None if width is None else shape.edge_width for width in shape.relation_widths]
        self.from_edge = GroupedLinear(widths, 1, shape.width_in) if shape.edge_width else None

    def forward(self, lists: Lists, sources: Tensor) -> Tensor:
        rows = ops.take(sources, lists.nodes)
        if not self.from_edge:
            return rows
        edges = np.arange(len(rows))
        groups = Groups(lists.offsets[lists.bounds], edges, edges, np.ones((len(edges), 1), np.float32))
        return self.from_edge(beside(lists.edge_inputs, sources).to(sources), groups, rows).relu_()

    def pooled(self, lists: Lists, sources: Tensor, shares: Array) -> Tensor:
        """[lists, in]: weighted sums. `shares` is [edges, bands], each for an equal range of the columns."""
        if self.from_edge and tensors.has_kernels(sources.device):
            return messages.pooled(sources, self.from_edge.weights, lists, shares)
        rows = self(lists, sources).unflatten(1, (shares.shape[1], -1)) * beside(shares, sources)[:, :, None]
        out = rows.new_zeros((len(lists), sources.shape[1]))
        return out.index_add_(0, beside(lists.targets, out), rows.flatten(1)).to(sources.dtype)


class RelationalSage(Relational):
    """The reduction of one of SAGEConv's aggregators. All relations share the weights within that."""

    def __init__(self, shape: LayerShape, kind: type[Sage], *, stock: bool) -> None:
        super().__init__(shape)
        self.stock, self.sage = stock, kind(LayerShape(shape.width_in, shape.width_in))
        self.sage.stock = stock
        for name in ("fc_self", "fc_neigh"):
            self.sage.register_module(name, nn.Identity())

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        if not self.stock:
            return super().forward(block, sources, targets)
        return super().forward(block, sources.float(), targets.float()).to(targets.dtype)

    def reduce(self, lists: Lists, sources: Tensor, targets: Tensor) -> Tensor:
        if self.stock:
            return self.sage(lists, sources, sources.new_zeros((len(lists), sources.shape[1])))
        return self.sage.reduce(lists, sources)

    def message(self, sources: Tensor) -> Tensor:
        return self.sage.message(sources)
