"""A learned vector for each of a bounded set of ids."""

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.tensors import beside
from shardsage.sampling.batch import id_dropout_draws
from shardsage.store.ids import MISSING, KeyIndex
from shardsage.store.native import Array

_MEMORY = 0.98  # of a row's squared gradients, from one of its updates to the next
START_SCALE = 0.1  # of the elements of given first vectors. Beside it, an update is a small change


class IdTable(nn.Module):
    """Rows are found by exact key. Any other id gets the last row, which stays zero.

    The rows are buffers, not parameters: a step updates only those that it read, by row-wise RMSprop.
    """

    keys: Tensor
    vectors: Tensor
    squares: Tensor

    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(rows, dtype=torch.int64))
        self.register_buffer("vectors", torch.cat([0.01 * torch.randn(rows, dim), torch.zeros(1, dim)]))
        self.register_buffer("squares", torch.zeros(rows + 1))
        self._index: KeyIndex | None = None
        self._read: tuple[Tensor, Tensor] | None = None

    def assign(self, keys: Array) -> None:
        self.keys.copy_(torch.from_numpy(keys.view(np.int64)))
        self._index = KeyIndex(keys)

    def start_from(self, vectors: Array, *, equal_lengths: bool) -> None:
        """A row that is given as zero keeps its random start."""
        given = torch.from_numpy(vectors)
        lengths = given.norm(dim=1, keepdim=True)
        scales = START_SCALE * given.shape[1] ** 0.5 / (lengths if equal_lengths else lengths.mean())
        torch.where(lengths > 0, given.mul_(scales), self.vectors[:-1], out=self.vectors[:-1])

    def inherit(self, parent: "IdTable") -> None:
        theirs = KeyIndex(parent.keys.numpy().view(np.uint64)).find(self.keys.numpy().view(np.uint64))
        rows = np.flatnonzero(theirs != MISSING)
        self.vectors[rows], self.squares[rows] = parent.vectors[theirs[rows]], parent.squares[theirs[rows]]

    def forward(self, keys: Array, hide: float, rng_key: np.uint64 | None) -> Tensor:
        self._index = self._index or KeyIndex(self.keys.cpu().numpy().view(np.uint64))
        found = self._index.find(keys)
        if hide and rng_key is not None:
            found[id_dropout_draws(keys, rng_key) < hide] = MISSING
        rows = beside(np.where(found == MISSING, len(self.keys), found), self.vectors)
        vectors = self.vectors.index_select(0, rows)
        if self.training:
            self._read = rows, vectors.requires_grad_()
        return vectors

    def gradient(self) -> tuple[Tensor, Tensor]:
        """The rows that the last training step read, and their gradients. Only the zero row repeats."""
        assert self._read and self._read[1].grad is not None
        return self._read[0], self._read[1].grad

    def update(self, rows: Tensor, gradients: Tensor, rate: float, decay: float) -> None:
        squares = _MEMORY * self.squares[rows] + gradients.norm(dim=1).square_() / gradients.shape[1]
        steps = -rate / (squares.sqrt() + 1e-12) * (rows < len(self.keys))
        vectors = self.vectors.index_select(0, rows).mul_(1 - rate * decay).addcmul_(gradients, steps[:, None])
        self.squares.index_copy_(0, rows, squares)
        self.vectors.index_copy_(0, rows, vectors)
