"""W_self h_v + W_neigh mean(h_u) + b"""

from torch import Tensor

from shardsage.nn.fused import ops
from shardsage.nn.sage import Sage
from shardsage.sampling.block import Block


class Conv(Sage):
    dgl_name = "mean"

    def reduce(self, block: Block, sources: Tensor) -> Tensor:
        return ops.own_and_mean(sources, block, 0)[1]
