"""In each relation, Σ α m, with α = softmax((W_query h_v + q_relation) · m / √d + log weight)

The attention of Shi et al. (2021, arXiv 2009.03509). A message m is the source's row, changed by the edge's
features and age if it has any. Each of up to four heads has its own α.
"""

import math

import numpy as np
from torch import Tensor, nn

from shardsage.nn.fused import dense, ops
from shardsage.nn.layer import LayerShape, softmax_within
from shardsage.nn.relational import EdgeMessages, Relational
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Lists


class Conv(Relational):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.heads = math.gcd(shape.width_in, 4)
        self.messages = EdgeMessages(self.shape)
        self.query = nn.Linear(shape.width_in, shape.width_in, bias=False)
        self.relation_query = nn.Embedding(shape.relations, shape.width_in)
        nn.init.zeros_(self.relation_query.weight)

    def reduce(self, lists: Lists, sources: Tensor, targets: Tensor) -> Tensor:
        messages = self.messages(lists, sources).float().unflatten(1, (self.heads, -1))
        queries = ops.take(dense.linear(targets, self.query), lists.owners).float()
        queries = queries + self.relation_query(beside(lists.numbers, queries))
        scores = (ops.take(queries, lists.targets).view_as(messages) * messages).sum(dim=2)
        scores, receivers = scores / math.sqrt(messages.shape[2]), beside(lists.targets, queries)
        if lists.weights is not None:
            scores = scores + beside(np.log(np.maximum(lists.weights, 1e-30))[:, None], scores)
        sent = (softmax_within(scores, receivers, len(lists))[:, :, None] * messages).flatten(1)
        return sent.new_zeros(queries.shape).index_add_(0, receivers, sent).to(targets.dtype)
