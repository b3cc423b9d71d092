"""A hop whose shapes do not depend on what was drawn."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardsage.sampling.block import Block
from shardsage.store.shard import Reducer


@dataclass(frozen=True, kw_only=True)
class Slots(Block):
    """Each target has `fanout` slots, and each slot a source row of its own, after the targets' rows.

    A node that is drawn twice is then computed twice, alike. In return nothing waits to learn a size, and no
    gradient is scattered, which on a GPU would add up in a different order each time.
    """

    offsets: Any = None
    nodes: Any = None
    filled: Tensor  # int64 [targets]: how many of its slots, from the first on, hold a neighbour
    shares: Tensor | None  # [targets, fanout]: each slot's part in the mean; None once that is `reduced`

    def __len__(self) -> int:
        return len(self.filled)

    @property
    def counts(self) -> Any:
        return self.filled

    def split(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        """[targets, width] and [targets, fanout, width]."""
        assert self.shares is not None
        own, sent = sources.split([len(self), self.shares.numel()])
        return own, sent.unflatten(0, self.shares.shape)

    def reduce(self, sent: Tensor, reducer: Reducer) -> Tensor:
        """A maximum is of values from zero up."""
        assert self.shares is not None
        if reducer == "max":
            return (sent * (self.shares > 0)[:, :, None]).max(dim=1).values
        return torch.bmm(self.shares[:, None], sent).squeeze(1)

    def last_states(self, lstm: nn.LSTM, sent: Tensor) -> Tensor:
        """The LSTM is `batch_first`. Before its first step its state is zero."""
        states = nn.functional.pad(lstm(sent.float())[0], (0, 0, 1, 0))
        return states.gather(1, self.filled[:, None, None].expand_as(states[:, :1])).squeeze(1).to(sent.dtype)
