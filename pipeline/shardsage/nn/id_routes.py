"""How rows travel between the trainers that read id vectors and those that own them.

The trainers split the range of keys evenly, as shards do. All of them make each of these calls together.
"""

import numpy as np
import torch
from torch import Tensor, distributed

from shardsage.nn.tensors import beside, to_array, to_tensor
from shardsage.store.csr import group_order
from shardsage.store.ids import shards_of
from shardsage.store.native import Array


class Route:
    """From one batch's keys to their owners. With a single owner, nothing moves."""

    def __init__(self, keys: Array, owners: int) -> None:
        self._alone = owners == 1
        self.asked = keys  # of this trainer, by all trainers in turn
        if not self._alone:
            self._order, bounds = group_order(shards_of(keys, owners), owners)
            self._sent = np.diff(bounds).tolist()
            self._received = _swap(torch.tensor(self._sent), [1] * owners, [1] * owners).tolist()
            self.asked = to_array(self.to_owners(to_tensor(keys.view(np.int64)))).view(np.uint64)

    def to_owners(self, rows: Tensor) -> Tensor:
        """From a row for each of the batch's keys to one for each of `asked`."""
        if self._alone:
            return rows
        return _swap(rows.index_select(0, beside(self._order, rows)), self._sent, self._received)

    def from_owners(self, rows: Tensor) -> Tensor:
        if self._alone:
            return rows
        answers = _swap(rows, self._received, self._sent)
        return torch.empty_like(answers).index_copy_(0, beside(self._order, rows), answers)


def total(values: Tensor, owners: int) -> Tensor:
    """The sum over the trainers, in place."""
    if owners > 1:
        distributed.all_reduce(values)
    return values


def _swap(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    out = rows.new_empty((sum(received), *rows.shape[1:]))
    distributed.all_to_all_single(out, rows, received, sent)
    return out
