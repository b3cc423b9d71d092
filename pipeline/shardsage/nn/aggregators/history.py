"""[g₁ h_v + g₂ Σ α h_u, trend], over a node's newest events, with α = softmax of a learned score of each event

The score follows from the event's relation, age, place among the newest, weight and features. The gates g and
the trend follow from the node's recent activity. The trend's last value starts as 1 for a query and as the log
of recent counts for an item, so the inner product starts as recent popularity, and stays near it for a query
without history.
"""

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.layer import Layer, LayerShape, edge_inputs, softmax_within
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Block
from shardsage.sampling.history import ACTIVITY, WINDOWS

_TREND_WIDTH, _HIDDEN = 5, 32
_GAIN = 0.25  # keeps the trend from outweighing the rest of a vector, and slows its learning


class Conv(Layer):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.trend_width = min(_TREND_WIDTH, -(-shape.width_out // 8))
        same = shape.width_in == shape.width_out
        self.project = nn.Identity() if same else nn.Linear(shape.width_in, shape.width_out)
        self.scores = nn.Parameter(torch.zeros(shape.relations, shape.edge_width + 4))
        self.hidden = nn.Linear(shape.relations * ACTIVITY, _HIDDEN)
        self.from_hidden = nn.Linear(_HIDDEN, 2 + self.trend_width)
        start = torch.zeros(shape.relations // 2, 2, ACTIVITY)
        start[:, 0, -len(WINDOWS) :], start[:, 1, 0] = 1 / (len(start) * len(WINDOWS)), 1 / _GAIN
        self.popularity = nn.Parameter(start.flatten())
        with torch.no_grad():
            self.from_hidden.weight.mul_(0.1)
            self.from_hidden.bias.mul_(0.1)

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
        activity = beside(block.activity, rows).flatten(1)
        learned = _GAIN * self.from_hidden(self.hidden(activity).relu())
        gates, trend = learned[:, :2].exp(), learned[:, 2:]
        taste = gates[:, :1] * rows[: len(block)] + gates[:, 1:] * pooled
        popularity = trend[:, -1] + _GAIN * activity @ self.popularity
        out = torch.cat([taste[:, : -self.trend_width], trend[:, :-1], popularity[:, None]], dim=1)
        return out.to(targets.dtype)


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
