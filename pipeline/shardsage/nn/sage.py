"""A Layer with the weights of DGL's SAGEConv, computed by that class or by equal, fused kernels."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardsage.nn import tensors
from shardsage.nn.fused import dense, pooling, portable
from shardsage.nn.layer import Layer, LayerShape, using_all_parameters
from shardsage.sampling.block import Block
from shardsage.store.shard import Reducer


class Sage(Layer):
    """GraphSAGE (Hamilton, Ying and Leskovec, 2017): W_self h_v + W_neigh reduce(the h_u) + b."""

    dgl_name: str  # SAGEConv's aggregator_type
    stock = False

    def __init__(self, shape: LayerShape) -> None:
        """SAGEConv's parameters, with the first values that it draws under the same seed."""
        super().__init__()
        self._widths = width, _ = shape.width_in, shape.width_out
        if self.dgl_name == "pool":
            self.fc_pool = nn.Linear(width, width)
        if self.dgl_name == "lstm":
            self.lstm = nn.LSTM(width, width, batch_first=True)
        self.fc_neigh = nn.Linear(*self._widths, bias=False)
        if self.dgl_name == "gcn":
            self.bias = nn.Parameter(torch.zeros(shape.width_out))
        else:
            self.fc_self = nn.Linear(*self._widths)
        if self.dgl_name == "lstm":
            self.lstm.reset_parameters()
        for name in filter(self._modules.get, ("fc_pool", "fc_self", "fc_neigh")):
            nn.init.xavier_uniform_(self.get_parameter(f"{name}.weight"), nn.init.calculate_gain("relu"))

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        if self.stock:
            return self._stock_forward(block, sources.float(), targets.float()).to(targets.dtype)
        return self.combine(
            block, targets, self.reduce(block, sources) if block.reduced is None else block.reduced
        )

    def reduce(self, block: Block, sources: Tensor) -> Tensor:
        """[targets, in]."""
        raise NotImplementedError

    def combine(self, block: Block, targets: Tensor, reduced: Tensor) -> Tensor:
        weights = [self.fc_self.weight, self.fc_neigh.weight]
        return dense.summed_products([targets, reduced], weights, self.fc_self.bias)

    def stock_sources(self, sources: Tensor) -> Tensor:
        return sources

    @cached_property
    def _stock_conv(self) -> Any:
        """A stock SAGEConv that shares this layer's parameters."""
        from shardsage.nn.stock import SAGEConv

        with torch.device("meta"):
            conv = SAGEConv(*self._widths, self.dgl_name)
        for name, _ in [*conv.named_children(), *conv.named_parameters(recurse=False)]:
            setattr(conv, name, getattr(self, name, getattr(conv, name)))
        return conv

    def _stock_forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        from shardsage.nn.stock import dgl_block

        graph = dgl_block(block, len(sources), sources.device)
        weights = graph.edata.get("weight") if self.dgl_name in ("mean", "gcn") else None
        out = self._stock_conv(graph, (self.stock_sources(sources), targets), weights)
        return using_all_parameters(out, self)


class PoolingSage(Sage):
    """Reduces ReLU(W_pool h_u + b_pool)."""

    reducer: Reducer

    def message(self, sources: Tensor) -> Tensor:
        return dense.linear(sources, self.fc_pool).relu_()

    def reduce(self, block: Block, sources: Tensor) -> Tensor:
        if tensors.has_kernels(sources.device):
            return pooling.pool(sources, self.fc_pool, block, self.reducer)
        return portable.reduce(self.message(sources), block, self.reducer)
