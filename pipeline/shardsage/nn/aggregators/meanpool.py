"""W_self h_v + W_neigh mean(ReLU(W_pool h_u + b_pool)) + b

DGL has no such aggregator, so its stock form is `mean` after a dense layer.
"""

from torch import Tensor, nn

from shardsage.nn.layer import LayerShape
from shardsage.nn.sage import PoolingSage


class Conv(PoolingSage):
    dgl_name = "mean"
    reducer = "mean"

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.fc_pool = nn.Linear(shape.width_in, shape.width_in)
        nn.init.xavier_uniform_(self.fc_pool.weight, nn.init.calculate_gain("relu"))

    def stock_sources(self, sources: Tensor) -> Tensor:
        return self.fc_pool(sources).relu()
