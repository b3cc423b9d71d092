"""Learned id vectors in training. Each trainer owns those of one range of keys, with their optimiser state."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.id_files import StoredIds
from shardsage.nn.id_routes import Route
from shardsage.nn.tensors import beside, to_tensor
from shardsage.sampling.batch import id_dropout_draws
from shardsage.store.hashing import hashed, salt
from shardsage.store.ids import MISSING, KeyIndex
from shardsage.store.native import Array

_MEMORY = 0.98  # of a row's squared gradients, from one of its updates to the next
_RANDOM_SCALE = 0.01  # of the elements of random first vectors
_RUN_VALUES = 1 << 20


class IdTable(nn.Module):
    """Rows are found by exact key. Any other id gets the last row, which stays zero.

    The rows are buffers, not parameters: a step updates only those that it read, by row-wise RMSprop.
    All trainers call `forward` and `gradient` together, in eval mode too.
    """

    keys: Tensor
    vectors: Tensor
    squares: Tensor

    def __init__(self, keys: Array, dim: int, owners: int = 1) -> None:
        """`keys` rise, and lie in this trainer's share of the range."""
        super().__init__()
        self.register_buffer("keys", torch.from_numpy(keys.view(np.int64)))
        self.register_buffer("vectors", torch.zeros(len(keys) + 1, dim))
        self.register_buffer("squares", torch.zeros(len(keys) + 1))
        self._keys, self._owners, self._index = keys, owners, KeyIndex(_spread(keys, owners))
        self._read: tuple[Route, Tensor, Tensor] | None = None

    def runs(self) -> list[slice]:
        """The rows, so few at a time that a copy of them is small."""
        rows, size = len(self._keys), max(1, _RUN_VALUES // self.vectors.shape[1])
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]

    def start_at_random(self, seed: int) -> None:
        for run in self.runs():
            self.vectors[run] = _random_rows(self._keys[run], self.vectors.shape[1], seed)

    def start_from(self, vectors: Iterable[Array]) -> None:
        """`vectors` come for each of `runs`."""
        for run, given in zip(self.runs(), vectors, strict=True):
            self.vectors[run] = to_tensor(given)

    def inherit(self, stored: StoredIds, prefix: str = "") -> None:
        """Take over the rows of the ids that both know."""
        for run in self.runs():
            for name in ("vectors", "squares"):
                stored.fill(self.get_buffer(name)[run], f"{prefix}ids.{name}", self._keys[run])

    def forward(self, keys: Array, hide: float, rng_key: np.uint64 | None) -> Tensor:
        """float32 [keys, dim], for distinct keys."""
        route = Route(keys, self._owners)
        found = self._index.find(_spread(route.asked, self._owners))
        if hide and rng_key is not None:
            found[id_dropout_draws(route.asked, rng_key) < hide] = MISSING
        rows = beside(np.where(found == MISSING, len(self._keys), found), self.vectors)
        vectors = route.from_owners(self.vectors.index_select(0, rows))
        if self.training:
            self._read = route, rows, vectors.requires_grad_()
        return vectors

    def gradient(self) -> tuple[Tensor, Tensor]:
        """The rows here that the last training step read, and their gradients, averaged over the trainers.

        Only the zero row repeats.
        """
        assert self._read and self._read[2].grad is not None
        route, rows, gradients = *self._read[:2], self._read[2].grad
        if self._owners == 1:
            return rows, gradients
        rows, places = rows.unique(return_inverse=True)
        summed = gradients.new_zeros((len(rows), gradients.shape[1]))
        return rows, summed.index_add_(0, places, route.to_owners(gradients)).div_(self._owners)

    def update(self, rows: Tensor, gradients: Tensor, rate: float, decay: float) -> None:
        squares = _MEMORY * self.squares[rows] + gradients.norm(dim=1).square_() / gradients.shape[1]
        steps = -rate / (squares.sqrt() + 1e-12) * (rows < len(self._keys))
        vectors = self.vectors.index_select(0, rows).mul_(1 - rate * decay).addcmul_(gradients, steps[:, None])
        self.squares.index_copy_(0, rows, squares)
        self.vectors.index_copy_(0, rows, vectors)


def _spread(keys: Array, owners: int) -> Array:
    """One owner's keys, stretched over the whole range as an index expects them."""
    return keys * np.uint64(owners)


def _random_rows(keys: Array, dim: int, seed: int) -> Tensor:
    """A function of the keys, so that an id starts alike whoever owns it. Each byte of a hash is one value."""
    words = keys[:, None] + np.arange(-(-dim // 8), dtype=np.uint64)
    values = hashed(words.ravel(), salt(seed, "id vectors")).view(np.int8).reshape(len(keys), -1)[:, :dim]
    return torch.from_numpy(values).float().add_(0.5).mul_(_RANDOM_SCALE * 12**0.5 / 256)
