"""The trainers of one job, seen from one of them."""

from dataclasses import dataclass
from typing import Any

from torch import distributed

from shardsage.store.native import Array


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @staticmethod
    def current() -> "ProcessGroup":
        return (
            ProcessGroup(distributed.get_rank(), distributed.get_world_size())
            if distributed.is_initialized()
            else ProcessGroup()
        )

    def share(self, items: Array) -> Array:
        """This trainer's run of the items; it may be empty."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather[T](self, value: T) -> list[T]:
        """Every trainer's value, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values
