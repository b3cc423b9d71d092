"""[g₁ h_v + g₂ Σ α h_u, trend], over a node's newest events, with α = softmax of a learned score of each event

The score follows from the event's relation, age, place among the newest, weight and features, and the gates g
from the node's recent activity. The trend is one value. An item's is log Σ a·(1 + count)^p over windows and
relations, with learned a and p, and a query's says how much it follows that. So the inner product starts as
recent popularity, and stays that for a query without history.
"""

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.layer import Layer, LayerShape, edge_inputs, softmax_within
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Block
from shardsage.sampling.history import ACTIVITY, TEMPERATURE

_HIDDEN = 32
_BIAS = 4  # lets that value learn sooner than the others
_SLOW = 0.25  # scales what is learned in an exponent
_BALANCE = 4  # moves size from an item's trend to a query's, so that items are still compared by their taste
# For all events, then for each window from the longest. Short windows decide among the popular items, so that a
# new hit is not held back by its empty past. Long ones start with low powers, and decide among the rest.
_LOG_FACTORS, _POWERS = (-1.0, -1, -1, -1, 0, 0), (0.2, 0.3, 0.5, 1, 1, 1)


class Conv(Layer):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        same = shape.width_in == shape.width_out
        self.project = nn.Identity() if same else nn.Linear(shape.width_in, shape.width_out)
        self.scores = nn.Parameter(torch.zeros(shape.relations, shape.edge_width + 4))
        self.hidden = nn.Linear(shape.relations * ACTIVITY, _HIDDEN)
        self.gates = nn.Linear(_HIDDEN, 3)
        self.log_factors = nn.Parameter(torch.zeros(shape.relations, ACTIVITY - 1))
        self.log_powers = nn.Parameter(torch.zeros(shape.relations, ACTIVITY - 1))
        self.taste_scale = nn.Parameter(torch.ones(()), requires_grad=False)  # validation sets it
        with torch.no_grad():
            self.gates.weight.mul_(0.1)
            self.gates.bias.zero_()

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        assert block.relations is not None and block.activity is not None
        rows = self.project(sources.float())
        inputs = torch.cat([edge_inputs(block, rows), beside(_standing(block), rows)], dim=1)
        scores = (inputs * self.scores.index_select(0, beside(block.relations, rows))).sum(dim=1, keepdim=True)
        pooled = nn.functional.embedding_bag(
            beside(block.nodes, rows),
            rows,
            beside(block.offsets, rows),
            mode="sum",
            per_sample_weights=softmax_within(scores, beside(block.targets, rows), len(block))[:, 0],
            include_last_offset=True,
        )
        activity = beside(block.activity, rows)
        own, others, follows = (_SLOW * self.gates(self.hidden(activity.flatten(1)).relu())).exp().split(1, 1)
        taste = own * rows[: len(block)] + others * pooled
        rate = self._log_rate(activity)
        if self.training:  # the row's spare value takes up an item's past appeal, or taste would learn that
            rate = rate + _BIAS * rows[: len(block), -1:]
        else:
            taste = taste * self.taste_scale
        is_item = activity[:, :, 0].sum(dim=1, keepdim=True) > 0
        trend = torch.where(is_item, rate * (TEMPERATURE / _BALANCE), follows * _BALANCE)
        return torch.cat([taste[:, :-1], trend], dim=1).to(targets.dtype)

    def _log_rate(self, activity: Tensor) -> Tensor:
        shares, log_counts = activity[:, :, :1].clamp(min=1e-30), activity[:, :, 1:]
        factors = shares.log() + self.log_factors + activity.new_tensor(_LOG_FACTORS)
        powers = (_SLOW * self.log_powers).exp() * activity.new_tensor(_POWERS)
        return (factors + powers * log_counts).flatten(1).logsumexp(dim=1, keepdim=True)


def _standing(block: Block) -> np.ndarray:
    """float32 [edges, 4]: 1, whether an event is its relation's newest, and the logs of its place and weight.

    Events of one age, such as a basket's, share a place.
    """
    assert block.relations is not None and block.ages is not None
    ends_list = np.diff(block.targets, append=-1) != 0
    ends_relation = ends_list | (np.diff(block.relations // 2, append=-1) != 0)
    ends_age = ends_relation | (np.diff(np.nan_to_num(block.ages, nan=-1), append=0) != 0)
    newer = _next_of(ends_relation) - _next_of(ends_age)
    weights = np.ones(len(newer)) if block.weights is None else block.weights
    columns = [np.ones(len(newer)), newer == 0, np.log1p(newer) / 2, np.log(weights)]
    return np.stack(columns, axis=1, dtype=np.float32)


def _next_of(marks: np.ndarray) -> np.ndarray:
    """For each position, the first from there on that is marked."""
    return np.repeat(places := np.flatnonzero(marks), np.diff(places, prepend=-1))
