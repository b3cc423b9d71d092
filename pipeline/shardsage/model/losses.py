"""Losses, each summed over its examples, so that workers' shares add up to the batch's."""

from torch import Tensor
from torch.nn import functional

from shardsage.job.schema import Task


def label_loss(task: Task, logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy; for several labels their mean binary cross-entropy; for a quantity the squared error."""
    if task == "classes":
        return functional.cross_entropy(logits, targets, reduction="sum", ignore_index=-1)
    if task == "multilabel":
        total = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")
        return total / logits.shape[1]
    return functional.mse_loss(logits[:, 0], targets, reduction="sum")


def walk_loss(anchors: Tensor, near: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """−log σ(z_u·z_v / τ) − Σ_n log σ(−z_u·z_n / τ): equation 1 of the GraphSAGE paper, where τ = 1."""
    scaled = anchors / temperature
    return (
        -functional.logsigmoid((scaled * near).sum(dim=1)).sum()
        - functional.logsigmoid(-scaled @ negatives.T).sum()
    )
