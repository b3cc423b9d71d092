"""`store.hashing` on tensors. Torch has no unsigned shifts, so 64 random bits are an int64 here."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

_GOLDEN, _MIXERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def signed(bits: int | np.uint64) -> int:
    return (int(bits) + 2**63) % 2**64 - 2**63


@dataclass(frozen=True)
class RngKey:
    """An RNG key that lives on the device, so that a replayed step reads its own."""

    bits: Tensor  # int64 []
    salt: int = 0

    def __xor__(self, salt: np.uint64) -> "RngKey":
        return replace(self, salt=self.salt ^ signed(salt))

    def streams(self, keys: Tensor) -> Tensor:
        return mix_(keys ^ (self.bits ^ self.salt))


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places).bitwise_and_((1 << 64 - places) - 1)


def mix_(x: Tensor) -> Tensor:
    """Overwrites `x`."""
    x.bitwise_xor_(_shifted(x, 30)).mul_(signed(_MIXERS[0]))
    x.bitwise_xor_(_shifted(x, 27)).mul_(signed(_MIXERS[1]))
    return x.bitwise_xor_(_shifted(x, 31))


def draw(streams: Tensor, index: Tensor) -> Tensor:
    return mix_(streams + (index + 1) * signed(_GOLDEN))


def unit(bits: Tensor) -> Tensor:
    return _shifted(bits, 11).double().mul_(2.0**-53)


def below(bits: Tensor, bound: Tensor) -> Tensor:
    """⌊bits · bound / 2^64⌋, for bounds under 2^31."""
    carry = (bits & 0xFFFFFFFF).mul_(bound).bitwise_right_shift_(32)
    return carry.addcmul_(_shifted(bits, 32), bound).bitwise_right_shift_(32)
