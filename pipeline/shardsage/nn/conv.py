"""DGL's SAGEConv, computed over plain lists."""

import os
import sys
from importlib.metadata import version
from types import ModuleType

import numpy as np
from torch import Tensor, nn

from shardsage.job.schema import Aggregator
from shardsage.nn import tensors
from shardsage.nn.fused import dense, lstm, ops, pooling, portable
from shardsage.store.csr import CSR
from shardsage.store.native import Array
from shardsage.store.shard import Reducer

os.environ["DGLBACKEND"] = "pytorch"  # else DGL writes a config file into the user's home
if version("dgl").startswith("2."):  # its GraphBolt, which nothing here uses, fails to load on a current torch
    sys.modules.setdefault("dgl.graphbolt", ModuleType("dgl.graphbolt"))

from dgl.nn.pytorch import SAGEConv


class Conv(SAGEConv):
    """One layer of GraphSAGE (Hamilton, Ying and Leskovec, 2017), with SAGEConv's weights and results.

        mean      W_self h_v + W_neigh mean(h_u) + b
        gcn       W_neigh mean(h_v and the h_u) + b
        pool      W_self h_v + W_neigh max(ReLU(W_pool h_u + b_pool)) + b
        meanpool  W_self h_v + W_neigh mean(ReLU(W_pool h_u + b_pool)) + b
        lstm      W_self h_v + W_neigh LSTM(h_u in list order) + b

    It has three steps, so that inference can run each where its data lies: `message` on a source,
    [sources, in]; a reduction over each list, [targets, in]; and `combine` on a target, [targets, out].
    """

    def __init__(self, width_in: int, width_out: int, aggregator: Aggregator) -> None:
        super().__init__(width_in, width_out, "mean" if aggregator == "meanpool" else aggregator)
        self.aggregator = aggregator
        self.reducer: Reducer = "max" if aggregator == "pool" else "mean"
        if aggregator == "meanpool":
            self.fc_pool = nn.Linear(width_in, width_in)
            nn.init.xavier_uniform_(self.fc_pool.weight, nn.init.calculate_gain("relu"))

    def message(self, h: Tensor) -> Tensor:
        return dense.linear(h, self.fc_pool).relu_() if hasattr(self, "fc_pool") else h

    def aggregate(self, h: Tensor, block: CSR) -> tuple[Tensor, Tensor]:
        """The targets' own rows, and what their neighbours tell them."""
        if self.aggregator == "lstm":
            return h[: len(block)], lstm.last_states(self.lstm, h, block)
        if not hasattr(self, "fc_pool"):
            return ops.own_and_mean(h, block)
        if tensors.has_kernels(h.device):
            return h[: len(block)], pooling.pool(h, self.fc_pool, block, self.reducer)
        return h[: len(block)], portable.reduce(self.message(h), block, self.reducer)

    def combine(self, own: Tensor, pooled: Tensor, counts: Array) -> Tensor:
        if self.aggregator == "gcn":
            share = tensors.beside((1 / (counts[:, None] + 1)).astype(np.float32), own).to(own.dtype)
            return dense.summed_products([pooled.lerp(own, share)], [self.fc_neigh.weight], self.bias)
        weights = [self.fc_self.weight, self.fc_neigh.weight]
        return dense.summed_products([own, pooled], weights, self.fc_self.bias)

    def forward(self, block: CSR, h: Tensor) -> Tensor:
        return self.combine(*self.aggregate(h, block), block.counts)
