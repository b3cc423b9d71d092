"""DGL's SAGEConv as a Layer: its weights, and either its own forward pass or an equal, fused one."""

from torch import Tensor, nn

from shardsage.nn import tensors
from shardsage.nn.fused import dense, pooling, portable
from shardsage.nn.layer import Layer, LayerShape, using_all_parameters
from shardsage.nn.stock import SAGEConv, dgl_block
from shardsage.sampling.block import Block
from shardsage.store.shard import Reducer


class Sage(SAGEConv, Layer):
    """GraphSAGE (Hamilton, Ying and Leskovec, 2017): W_self h_v + W_neigh reduce(the h_u) + b."""

    dgl_name: str  # SAGEConv's aggregator_type
    stock = False
    fc_self: nn.Linear
    fc_neigh: nn.Linear
    fc_pool: nn.Linear
    lstm: nn.LSTM
    bias: Tensor

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape.width_in, shape.width_out, self.dgl_name)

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

    def _stock_forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        graph = dgl_block(block, len(sources), sources.device)
        weights = graph.edata.get("weight") if self.dgl_name in ("mean", "gcn") else None
        out = SAGEConv.forward(self, graph, (self.stock_sources(sources), targets), weights)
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
