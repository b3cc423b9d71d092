"""W_neigh mean(h_v and the h_u) + b"""

from torch import Tensor

from shardsage.nn.aggregators import mean
from shardsage.nn.fused import dense
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Block


class Conv(mean.Conv):
    dgl_name = "gcn"

    def combine(self, block: Block, targets: Tensor, reduced: Tensor) -> Tensor:
        share = (1 / (beside(block.counts, targets)[:, None] + 1)).to(targets.dtype)
        return dense.summed_products([reduced.lerp(targets, share)], [self.fc_neigh.weight], self.bias)
