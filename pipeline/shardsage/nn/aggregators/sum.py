"""In each relation, Σ h_u, or for edges with features or ages Σ ReLU(h_u + U e) (Hu et al., 2020).

Where the edges are a sample, their mean is scaled to the size of the whole list.
"""

from torch import Tensor

from shardsage.nn.fused import ops
from shardsage.nn.layer import LayerShape
from shardsage.nn.relational import EdgeMessages, Relational
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Lists


class Conv(Relational):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.messages = EdgeMessages(self.shape)

    def reduce(self, lists: Lists, sources: Tensor, targets: Tensor) -> Tensor:
        if self.shape.edge_width:
            shares = lists.mean_scales()[lists.targets] * (1 if lists.weights is None else lists.weights)
            return self.messages.pooled(lists, sources, shares[:, None])
        return ops.own_and_mean(sources, lists, 0)[1]

    def scaled(self, lists: Lists, reduced: Tensor) -> Tensor:
        return reduced * beside(lists.sizes[:, None], reduced).to(reduced)
