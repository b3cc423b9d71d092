"""How input rows reach a trainer's GPU: all at the start if they fit, or else with each batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardsage.nn import tensors
from shardsage.nn.fused import portable
from shardsage.nn.tensors import beside, onto
from shardsage.sampling.batch import Features, StoredFeatures
from shardsage.store import ids
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.native import Array
from shardsage.store.reader import Reader

_RESIDENT_SHARE = 0.5  # of the GPU's free memory
_LOAD_VALUES = 1 << 24


def features_on(
    device: torch.device, stored: StoredFeatures, reader: Reader, rows: list[int], width: int
) -> Features:
    """`rows` is the number of nodes in each part."""
    if tensors.has_kernels(device):
        return stored
    if sum(rows) * width * np.dtype(stored.dtype).itemsize > _RESIDENT_SHARE * free_bytes(device):
        return _Sent(stored, device)
    starts, run = offsets_of(np.array(rows)), max(1, _LOAD_VALUES // max(1, width))
    table = onto(stored.rows(reader, np.empty(0, np.int64)), device).new_empty((sum(rows), width))
    for part, count in enumerate(rows):
        for first in range(0, count, run):
            loaded = stored.rows(reader, ids.numbers(part, np.arange(first, min(first + run, count))))
            table[starts[part] + first :][: len(loaded)] = onto(loaded, device)
    return _Resident(stored, device, table, starts)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


@dataclass(frozen=True)
class _Sent:
    """Called in the prefetching threads, so the copy is under way before the step needs it."""

    stored: StoredFeatures
    device: torch.device

    def rows(self, reader: Reader, nodes: Array) -> Tensor:
        return onto(self.stored.rows(reader, nodes), self.device)

    def means(self, reader: Reader, lists: CSR) -> Tensor:
        return onto(self.stored.means(reader, lists), self.device)

    def codes(self, reader: Reader, nodes: Array) -> CSR | None:
        return self.stored.codes(reader, nodes)


@dataclass(frozen=True)
class _Resident(_Sent):
    table: Tensor  # [nodes, width], part after part
    starts: Array  # each part's first row

    def rows(self, reader: Reader, nodes: Array) -> Tensor:
        return self.table.index_select(0, beside(self._positions(nodes), self.table))

    def means(self, reader: Reader, lists: CSR) -> Tensor:
        return portable.reduce(
            self.table, CSR(lists.offsets, self._positions(lists.nodes), lists.weights), "mean"
        )

    def _positions(self, nodes: Array) -> Array:
        return self.starts[ids.parts_of(nodes)] + ids.rows_of(nodes)
