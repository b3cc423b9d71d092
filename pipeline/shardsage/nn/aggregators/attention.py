"""W_self h_v + b + Σ α (W_value h_u + e), with α = softmax(W_query h_v · (W_key h_u + e') / √d + log weight)

The attention of Shi et al. (2021, arXiv 2009.03509), over events: e and e' are learned from an event's
relation, features and age. Each of up to four heads has its own α.
"""

import math

import numpy as np
from torch import Tensor, nn

from shardsage.nn.layer import Layer, LayerShape, edge_inputs, softmax_within
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Block


class Conv(Layer):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.heads = math.gcd(shape.width_out, 4)
        self.from_target = nn.Linear(shape.width_in, 2 * shape.width_out)  # query, own
        self.from_source = nn.Linear(shape.width_in, 2 * shape.width_out, bias=False)  # key, value
        self.from_relation = nn.Embedding(shape.relations, 2 * shape.width_out)
        self.from_edge = (
            nn.Linear(shape.edge_width, 2 * shape.width_out, bias=False) if shape.edge_width else None
        )

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        assert block.relations is not None
        query, own = self.from_target(targets.float()).unflatten(1, (2, self.heads, -1)).unbind(1)
        sent = self.from_source(sources.float()).index_select(0, beside(block.nodes, own))
        sent = sent + self.from_relation(beside(block.relations, own))
        if self.from_edge:
            sent = sent + self.from_edge(edge_inputs(block, own))
        key, value = sent.unflatten(1, (2, self.heads, -1)).unbind(1)
        receivers = beside(block.targets, own)
        scores = (query.index_select(0, receivers) * key).sum(dim=2) / math.sqrt(key.shape[2])
        if block.weights is not None:
            scores = scores + beside(np.log(np.maximum(block.weights, 1e-30))[:, None], own)
        shares = softmax_within(scores, receivers, len(block))
        return own.index_add(0, receivers, shares[:, :, None] * value).flatten(1).to(targets.dtype, copy=True)
