"""W_neigh mean(h_v and the h_u) + b"""

import numpy as np
from torch import Tensor

from shardsage.nn.aggregators import mean
from shardsage.nn.fused import dense
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Block


class Conv(mean.Conv):
    dgl_name = "gcn"

    def combine(self, block: Block, targets: Tensor, reduced: Tensor) -> Tensor:
        share = beside((1 / (block.counts[:, None] + 1)).astype(np.float32), targets).to(targets.dtype)
        return dense.summed_products([reduced.lerp(targets, share)], [self.fc_neigh.weight], self.bias)
