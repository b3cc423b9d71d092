"""What every layer is: one step from the rows of a block's sources to those of its targets."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardsage.nn.tensors import beside
from shardsage.sampling.block import LIFETIMES, Block

_LIFETIMES = 5  # that a layer reads, unless it is a typed one


@dataclass(frozen=True)
class LayerShape:
    width_in: int
    width_out: int
    relations: int = 0  # Block.relations are below this
    edge_features: int = 0
    timed: bool = False
    type_widths: tuple[int, ...] = ()  # for a typed layer: the columns that each node type fills
    relation_widths: tuple[int | None, ...] = ()  # the same for each relation's sources; None if it has none
    reads_inputs: bool = False  # whether its sources are input rows, which need no gradient
    lifetimes: int = _LIFETIMES

    @property
    def edge_width(self) -> int:
        """Of `edge_inputs`."""
        return self.edge_features + self.lifetimes * self.timed


class Layer(nn.Module):
    """A target's output may depend on its own row, its own edges and their sources, and on nothing else.

    Inference cuts the graph into other blocks than training does.
    """

    def forward(self, block: Block, sources: Tensor, targets: Tensor) -> Tensor:
        """[sources, in] and its first rows, [targets, in], give [targets, out]: a new tensor of their type.

        If the layer has a reduction that owners can do, the block may come with it `reduced`, and `sources`
        is then not to be read.
        """
        raise NotImplementedError

    def message(self, sources: Tensor) -> Tensor:
        """The rows that owners reduce."""
        return sources


def edge_inputs(block: Block, like: Tensor) -> Tensor:
    """float32 [edges, edge_width]: each event's features, and how much is left of it at several lifetimes."""
    unread = 1 if block.ages is None else 1 + LIFETIMES - _LIFETIMES
    return beside(block.edge_inputs[:, :-unread].copy(), like)


def softmax_within(scores: Tensor, lists: Tensor, count: int) -> Tensor:
    """Of [edges, heads] scores, over the edges of each of `count` lists."""
    top = scores.new_full((count, scores.shape[1]), -torch.inf)
    top = top.scatter_reduce(0, lists[:, None].expand_as(scores), scores.detach(), "amax")
    terms = (scores - top.index_select(0, lists)).exp()
    return terms / torch.zeros_like(top).index_add(0, lists, terms).index_select(0, lists)


def using_all_parameters(out: Tensor, module: nn.Module) -> Tensor:
    """DDP would wait for ever for the gradient of a parameter that a step leaves out."""
    return out + sum(parameter.flatten()[:0].sum() for parameter in module.parameters())
