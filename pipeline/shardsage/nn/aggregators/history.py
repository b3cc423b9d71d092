"""[g ⊙ h_v + g' ⊙ Σ α h_u, trend], over a node's newest events, with α = softmax of a learned score of each

The score follows from the event's relation, age, place among the newest, weight and features. The gates, one
for each piece of an id vector, follow from the node's recent activity. The trend is one value. An item's is the
log of a learned mix of its recent counts, plus what a small network makes of their rise or fall. A query's says
how much it follows that. So the inner product starts as recent popularity plus taste, and is recent popularity
for a query without history.
"""

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.layer import Layer, LayerShape, edge_inputs, softmax_within
from shardsage.nn.tensors import beside
from shardsage.sampling.block import Block
from shardsage.sampling.history import ACTIVITY, TEMPERATURE, smooth_width

_HIDDEN = 32
_SLOW = 0.25  # scales what the small networks put into a gate's exponent
_QUERY_GATE, _ITEM_GATE = 1.0, 0.1  # of the neighbours, at first. An item's own place says most of it
_BALANCE = 4  # moves size from an item's trend to a query's, so that items are still compared by their taste
# What an event counts in each span that holds it: all of the log, then the windows from the longest. Together
# they start as a decay with a half-life of about a fiftieth of the log.
_FACTORS = (0.001, 0.003, 0.02, 0.15, 0.6, 0.5)
_LEAST_RATE = 0.01


class Conv(Layer):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        same = shape.width_in == shape.width_out
        self.project = nn.Identity() if same else nn.Linear(shape.width_in, shape.width_out)
        self.scores = nn.Parameter(torch.zeros(shape.relations, shape.edge_width + 5))
        self.log_factors = nn.Parameter(torch.zeros(shape.relations, ACTIVITY - 1))
        self.gates = _small_network(shape.relations * (ACTIVITY - 1), 3)
        self.growth = _small_network(shape.relations * ACTIVITY, 4)

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        assert block.activity is not None
        rows = self.project(sources.float())
        roles, log_counts = beside(block.activity, rows).tensor_split([1], dim=2)
        is_item, cuts = roles.sum(dim=1) > 0, [smooth_width(rows.shape[1]), -1]
        *gates, follows = (_SLOW * self.gates(log_counts.flatten(1))).exp().split(1, dim=1)
        changes = _changes(log_counts) * (roles != 0)
        *log_gates, growth = self.growth(changes.flatten(1)).split(1, dim=1)
        own, pooled = rows[: len(block)].tensor_split(cuts, 1), self._pooled(block, rows).tensor_split(cuts, 1)
        first_gate = torch.where(is_item, _ITEM_GATE, _QUERY_GATE)
        pieces = [
            torch.addcmul((_SLOW * log_gates[i]).exp() * own[i], first_gate * gates[i], pooled[i])
            for i in (0, 1)
        ]
        factors = self.log_factors.exp() * rows.new_tensor(_FACTORS)
        rate = (factors * log_counts.expm1()).sum(dim=(1, 2))[:, None] + _LEAST_RATE
        log_rate = rate.log() + growth + (_SLOW * log_gates[2]).exp() * own[2]  # which comes from features
        trend = torch.where(is_item, log_rate * (TEMPERATURE / _BALANCE), follows * _BALANCE)
        return torch.cat([*pieces, trend], dim=1).to(targets.dtype)

    def _pooled(self, block: Block, rows: Tensor) -> Tensor:
        assert block.relations is not None
        inputs = torch.cat([edge_inputs(block, rows), beside(_standing(block), rows)], dim=1)
        scores = (inputs * self.scores.index_select(0, beside(block.relations, rows))).sum(dim=1, keepdim=True)
        return nn.functional.embedding_bag(
            beside(block.nodes, rows),
            rows,
            beside(block.offsets, rows),
            mode="sum",
            per_sample_weights=softmax_within(scores, beside(block.targets, rows), len(block))[:, 0],
            include_last_offset=True,
        )


def _changes(log_counts: Tensor) -> Tensor:
    """The total, and each window's count against the next longer one's, which means alike at any size."""
    totals = log_counts[:, :, :1]
    return torch.cat([totals == 0, totals / 2 - 1, log_counts.diff(dim=2) + 0.5], dim=2)


def _small_network(inputs: int, outputs: int) -> nn.Sequential:
    """It starts near zero.

    A weight that adds alike to all items' trends has no gradient but rounding, which Adam would follow. So the
    output has no bias, and the activation no straight stretch.
    """
    last = nn.Linear(_HIDDEN, outputs, bias=False)
    with torch.no_grad():
        last.weight.mul_(0.1)
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.GELU(), last)


def _standing(block: Block) -> np.ndarray:
    """float32 [edges, 5]: 1, whether an event is its relation's newest, and its log place, ties and weight.

    Events of one age, such as a basket's, tie for a place.
    """
    assert block.relations is not None and block.ages is not None
    ends_list = np.diff(block.targets, append=-1) != 0
    ends_relation = ends_list | (np.diff(block.relations // 2, append=-1) != 0)
    ends_age = ends_relation | (np.diff(np.nan_to_num(block.ages, nan=-1), append=0) != 0)
    (last, _), (last_tied, ties) = _ends_of_runs(ends_relation), _ends_of_runs(ends_age)
    newer, weights = last - last_tied, np.ones(len(last)) if block.weights is None else block.weights
    columns = [np.ones(len(newer)), newer == 0, np.log1p(newer) / 2, np.log(ties) / 2, np.log(weights)]
    return np.stack(columns, axis=1, dtype=np.float32)


def _ends_of_runs(marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each position, the first from there on that is marked, and the length of the run that ends there."""
    lengths = np.diff(ends := np.flatnonzero(marks), prepend=-1)
    return np.repeat(ends, lengths), np.repeat(lengths, lengths)
