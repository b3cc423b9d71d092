"""From the embeddings of a question's ends to its logits."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardsage.features.labels import Labels
from shardsage.nn.architecture import Architecture
from shardsage.nn.tensors import onto
from shardsage.store.native import Array

_UNCHANGED = (1.0, 0.0)


class Head(nn.Linear):
    """Linear in a node's embedding z. For a pair, or a row with its own inputs x, a hidden layer comes first:

        ReLU(W · concat(z_src, z_dst, z_src ⊙ z_dst) + V · x)

    With two classes, `calibration` holds the factor and the offset that turn its log-odds into calibrated ones.
    """

    calibration: Tensor | None
    unrotation: Tensor | None  # [dim, dim]: for the hidden layer, undoes the rotation of the network's output

    def __init__(self, labels: Labels, architecture: Architecture) -> None:
        dim = architecture.dim
        super().__init__(dim, labels.outputs)
        # A unit vector's elements are tiny, so the head sees them scaled to a mean square of 1.
        self._gain = 1.0 if architecture.normalize == "none" else math.sqrt(dim)
        self._is_pair = bool(labels.other_type)
        hidden = self._is_pair or labels.width
        self.of_ends = nn.Linear((3 if self._is_pair else 1) * dim, dim) if hidden else None
        self.of_row = nn.Linear(labels.width, dim, bias=False) if labels.width else None
        self.register_buffer("calibration", torch.tensor(_UNCHANGED) if labels.is_binary else None)
        self.register_buffer("unrotation", None)
        if labels.prior:
            self.bias.data.copy_(torch.tensor(labels.prior))

    def forward(self, embeddings: Tensor, inputs: Array | None = None, out: Tensor | None = None) -> Tensor:
        """float32 [questions, outputs], from [questions · ends, dim] in the order of `Asked.seeds`."""
        if not self.of_ends:
            return torch.addmm(self.bias, embeddings, self.weight.T, alpha=self._gain, out=out)
        ends = self._gain * (embeddings if self.unrotation is None else embeddings @ self.unrotation)
        if self._is_pair:
            ends = torch.cat([ends[::2], ends[1::2], ends[::2] * ends[1::2]], dim=1)
        hidden = self.of_ends(ends)
        if self.of_row:
            assert inputs is not None
            hidden = hidden + self.of_row(onto(inputs, hidden.device))
        return torch.addmm(self.bias, hidden.relu(), self.weight.T, out=out)

    @torch.no_grad()
    def answer(self, embeddings: Tensor, inputs: Array | None = None, out: Tensor | None = None) -> Tensor:
        """The logits that are published."""
        logits = self(embeddings.to(self.weight.device), inputs, out)
        if self.calibration is not None:
            logits *= self.calibration[0]
            logits[:, 1] += self.calibration[1]
        return logits

    def rotate(self, rotation: Tensor) -> None:
        """Give the same answers from embeddings that are multiplied by this orthogonal matrix."""
        if self.of_ends:
            self.unrotation = rotation.T.clone(memory_format=torch.contiguous_format)
        else:
            self.weight = nn.Parameter(self.weight @ rotation, requires_grad=False)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any
    ) -> None:
        """Version 1 of models and their checkpoints has no calibration."""
        if self.calibration is not None:
            state_dict.setdefault(f"{prefix}calibration", torch.tensor(_UNCHANGED))
        self.unrotation = state_dict.get(f"{prefix}unrotation")
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
