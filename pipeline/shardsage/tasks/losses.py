"""Losses are summed over examples, so that workers' shares add up. The link losses give one for each pair."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsage.job.tables import LabelKind
from shardsage.nn.tensors import beside
from shardsage.store.native import Array


def label_loss(task: LabelKind, logits: Tensor, labels: Array) -> Tensor:
    """Cross-entropy; for several labels their mean binary cross-entropy; for a quantity the squared error."""
    targets = beside(labels, logits)
    if task == "classes":
        return functional.cross_entropy(logits, targets, reduction="sum", ignore_index=-1)
    if task == "multilabel":
        total = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")
        return total / logits.shape[1]
    return functional.mse_loss(logits[:, 0], targets, reduction="sum")


def smoothness_loss(logits: Tensor, neighbor_logits: Tensor) -> Tensor:
    """The squared distance between class probabilities and a sharpened version of a neighbour's."""
    return (logits.softmax(dim=1) - (2 * neighbor_logits).softmax(dim=1)).square().sum()


def walk_loss(anchors: Tensor, near: Tensor, negatives: Tensor, weight: float, temperature: float) -> Tensor:
    """−log σ(z_u·z_v / τ) − Q · mean_n log σ(−z_u·z_n / τ): equation 1 of the GraphSAGE paper, where τ = 1."""
    scaled = anchors / temperature
    pull = functional.logsigmoid((scaled * near).sum(dim=1)).sum()
    return -pull - weight / len(negatives) * functional.logsigmoid(-scaled @ negatives.T).sum()


def softmax_losses(
    queries: Tensor, positive: Tensor, shared: Tensor, log_rates: Tensor, clashes: Tensor, hard: Tensor
) -> Tensor:
    """−log(e^p / (e^p + Σ_n e^(q·n) / rate_n + Σ_h e^h)).

    Dividing a negative's term by its chance of being drawn makes their sum estimate the whole catalogue's,
    so popular items are not punished for being drawn often. `hard` holds scores, −∞ where there is none.
    """
    total = _SharedLogSumExp.apply(queries, shared, log_rates, clashes)
    return torch.cat([positive[:, None], total[:, None], hard], dim=1).logsumexp(dim=1) - positive


def margin_losses(
    queries: Tensor, positive: Tensor, shared: Tensor, clashes: Tensor, hard: Tensor, margin: float
) -> Tensor:
    """The mean over negatives of max(0, q·n − q·i + Δ): equation 1 of the PinSage paper."""
    bar = (positive - margin)[:, None]
    hinges = torch.addmm(-bar, queries, shared.T).relu_().sum(dim=1) + (hard - bar).relu().sum(dim=1)
    own_items = margin * (clashes >= 0)  # a pair's own item among the negatives costs exactly Δ
    return (hinges - own_items) / (len(shared) + hard.shape[1])


class _SharedLogSumExp(torch.autograd.Function):
    """log Σ_n e^(q·n − log_rate_n) for each query, without its clash. Autograd would take ten passes."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, shared: Tensor, log_rates: Tensor, clashes: Tensor) -> Tensor:
        terms = torch.addmm(-log_rates, queries, shared.T)
        terms.scatter_add_(1, clashes.clamp(min=0)[:, None], (clashes[:, None] >= 0).to(terms.dtype) * -1e30)
        top = terms.amax(dim=1, keepdim=True)
        totals = terms.sub_(top).exp_().sum(dim=1, keepdim=True)
        ctx.save_for_backward(queries, shared, terms, totals)
        return (top + totals.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, shared, terms, totals = ctx.saved_tensors
        scales = grads[0][:, None] / totals
        return (terms @ shared).mul_(scales), terms.T @ (queries * scales), None, None
