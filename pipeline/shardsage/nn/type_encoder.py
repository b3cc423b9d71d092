"""An encoder for each node type: a linear map of its own numbers, plus a vector for each of its words."""

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.features.transforms import Transforms
from shardsage.nn.fused import ops
from shardsage.nn.fused.grouped import GroupedLinear, Groups
from shardsage.store import packed
from shardsage.store.csr import CSR
from shardsage.store.hashing import hashed, salt, uniform
from shardsage.store.native import Array

_WORD_SCALE = 0.03
_IDENTITY_SCALE = 0.6  # it stands alone, so it starts as large as another type's numbers together


class TypeEncoder(nn.Module):
    def __init__(self, transforms: Transforms, dim: int) -> None:
        super().__init__()
        self._dim, self._types = dim, len(transforms.types)
        self.numbers = GroupedLinear(transforms.own_widths, 1, dim)
        self.words, self.identities = None, transforms.identity_inputs
        if transforms.has_codes:
            scales = torch.tensor(np.where(self.identities, _IDENTITY_SCALE, _WORD_SCALE), dtype=torch.float32)
            self.words = nn.Parameter(torch.empty(transforms.width, dim).normal_() * scales[:, None])

    def forward(self, inputs: Tensor, types: Array | None, codes: CSR | None) -> Tensor:
        """[rows, dim], of the inputs' type. `codes` lists each row's words, weighted by their values."""
        assert types is not None
        if self.words is None:
            out = inputs.new_zeros((len(inputs), self._dim))
        else:
            assert codes is not None
            out = ops.weighted_sum(self.words, codes, inputs.dtype)
        return self.numbers(inputs, Groups.of(types, self._types, bias=True), out)


def words_of(codes: CSR | None, keys: Array, rng_key: np.uint64, dropout: float, spared: Array) -> CSR | None:
    """From codes as stored. Dropout is a function of the node's key and the word.

    The `spared` inputs are never dropped: without its identity, a hub would fail all its neighbours at once.
    """
    if codes is None:
        return None
    positions, values = packed.decoded(codes.nodes)
    if not dropout:
        return CSR(codes.offsets, positions, values)
    rates = np.where(spared[positions], np.float32(0), np.float32(dropout))
    draws = uniform(np.repeat(keys, codes.counts) + hashed(positions, salt("words")), rng_key)
    return CSR(codes.offsets, positions, values / (1 - rates)).where(draws >= rates)
