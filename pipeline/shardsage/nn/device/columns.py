"""How a column's rows reach a GPU: all at the start if they fit, or else with each request."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardsage.nn.fused import portable
from shardsage.nn.tensors import onto
from shardsage.sampling.batch import StoredFeatures
from shardsage.store import ids
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Reducer

_RESIDENT_SHARE = 0.5  # of the GPU's free memory
_LOAD_VALUES = 1 << 22
_LOADERS = 8


def free_bytes(device: torch.device) -> int:
    """With what torch holds and does not use."""
    return (
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
    )


def fits(size: float, device: torch.device) -> bool:
    return size <= _RESIDENT_SHARE * free_bytes(device)


class Numbering:
    """All nodes as the rows of one table, part after part."""

    def __init__(self, part_rows: list[int], device: torch.device) -> None:
        self.part_rows, self._starts = part_rows, offsets_of(np.array(part_rows))
        self.starts = onto(self._starts, device)

    def rows(self, nodes: Array) -> Tensor:
        there: Any = onto(nodes, self.starts.device)
        return self.starts[ids.parts_of(there)] + ids.rows_of(there)

    def load(self, read: Callable[[Array], Array]) -> Tensor:
        """The table of what `read` gives for node numbers."""
        like = onto(read(np.empty(0, np.int64)), self.starts.device)
        table = like.new_empty((self._starts[-1], *like.shape[1:]))
        run = max(1, _LOAD_VALUES // max(1, like.shape[1:].numel()))

        def load_run(part: int, first: int) -> None:
            loaded = read(ids.numbers(part, np.arange(first, min(first + run, self.part_rows[part]))))
            table[self._starts[part] + first :][: len(loaded)] = onto(loaded, table.device)

        runs = [(part, first) for part, count in enumerate(self.part_rows) for first in range(0, count, run)]
        with ThreadPoolExecutor(_LOADERS) as threads:
            list(threads.map(lambda own: load_run(*own), runs))
        return table


@dataclass(frozen=True)
class Sent:
    """Features that owners read. In a prefetching thread, the copy is under way before the step needs it."""

    stored: StoredFeatures
    device: torch.device

    def rows(self, reader: Reader, nodes: Array) -> Tensor:
        return onto(self.stored.rows(reader, nodes), self.device)

    def reduce(self, reader: Reader, lists: CSR, reducer: Reducer = "mean") -> Tensor:
        return onto(self.stored.reduce(reader, lists, reducer), self.device)

    def codes(self, reader: Reader, nodes: Array) -> CSR | None:
        return self.stored.codes(reader, nodes)


@dataclass(frozen=True)
class Resident(Sent):
    numbering: Numbering
    table: Tensor  # [nodes, width]

    def rows(self, reader: Reader, nodes: Array) -> Tensor:
        return self.table.index_select(0, self.numbering.rows(nodes))

    def reduce(self, reader: Reader, lists: CSR, reducer: Reducer = "mean") -> Tensor:
        rows: Any = self.numbering.rows(lists.nodes)
        return portable.reduce(self.table, CSR(lists.offsets, rows, lists.weights), reducer)


def features_on(
    device: torch.device, stored: StoredFeatures, reader: Reader, part_rows: list[int], sharing: int = 1
) -> Sent:
    """Resident, if they fit once for each of the processes that are `sharing` the GPU."""
    like = stored.rows(reader, np.empty(0, np.int64))
    if not fits(sharing * sum(part_rows) * like.shape[1] * like.itemsize, device):
        return Sent(stored, device)
    numbering = Numbering(part_rows, device)
    return Resident(stored, device, numbering, numbering.load(partial(stored.rows, reader)))
