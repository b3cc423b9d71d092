"""Learned id vectors in storage: part files that each hold a range of keys, in rising order.

A reader maps only the parts that its keys fall in. So neither the trainers that wrote them nor a store's
shards have to be cut as they are.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.card import IdPart
from shardsage.nn.tensor_files import load_tensors, save_tensors
from shardsage.nn.tensors import to_array
from shardsage.store.csr import group_order
from shardsage.store.native import Array

_PART_VALUES = 1 << 25


def split_off_ids(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those that have a row for each id, such as `ids.keys` or `best/ids.vectors`, and all the others."""
    own = {name: value for name, value in tensors.items() if name.rpartition("/")[2].startswith("ids.")}
    return own, {name: value for name, value in tensors.items() if name not in own}


def save_id_parts(folder: str, stem: str, tensors: dict[str, Tensor]) -> list[IdPart]:
    """One owner's rows, as `<stem>-<n>.safetensors`."""
    keys = next((to_array(value) for name, value in tensors.items() if name.endswith(".keys")), np.empty(0))
    size, parts = max(1, _PART_VALUES // max(1, sum(t.shape[1:].numel() for t in tensors.values()))), []
    for index, start in enumerate(range(0, len(keys), size)):
        file, rows = f"{stem}-{index}.safetensors", slice(start, min(start + size, len(keys)))
        checksum = save_tensors(f"{folder}/{file}", {name: value[rows] for name, value in tensors.items()})
        parts.append(IdPart(file=file, first_key=int(keys.view(np.uint64)[start]), checksum=checksum))
    return parts


class StoredIds(nn.Module):
    """Read-only. It takes the id table's place in a trained network."""

    def __init__(self, folder: str, parts: Sequence[IdPart], dim: int) -> None:
        super().__init__()
        self._folder, self._parts, self._dim = folder, parts, dim
        self._firsts = np.array([part.first_key for part in parts[1:]], np.uint64)
        self._mapped: dict[int, dict[str, Tensor]] = {}

    def map_parts(self, keys: Array | None = None) -> None:
        """Verify and map the parts of these keys, or all, before anything depends on them."""
        for index in range(len(self._parts)) if keys is None else np.unique(self._parts_of(keys)):
            self._part(index)

    def forward(self, keys: Array, hide: float = 0, rng_key: np.uint64 | None = None) -> Tensor:
        """float32 [keys, dim], and zero for an id without a vector."""
        self.fill(vectors := torch.zeros(len(keys), self._dim), "ids.vectors", keys)
        return vectors

    def fill(self, out: Tensor, name: str, keys: Array) -> None:
        """Overwrite the rows of `out` whose keys are stored, with those of the tensor `name`."""
        order, bounds = group_order(self._parts_of(keys), len(self._parts))
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            places, part = order[bounds[index] : bounds[index + 1]], self._part(index)
            held = to_array(part[f"{name.rpartition('.')[0]}.keys"]).view(np.uint64)
            rows = np.searchsorted(held, keys[places]).clip(max=len(held) - 1)
            found = held[rows] == keys[places]
            values = part[name].index_select(0, torch.from_numpy(rows[found]))
            out.index_copy_(0, torch.from_numpy(places[found]).to(out.device), values.to(out.device))

    def _parts_of(self, keys: Array) -> Array:
        return np.searchsorted(self._firsts, keys, side="right")

    def _part(self, index: int) -> dict[str, Tensor]:
        if index not in self._mapped:
            part = self._parts[index]
            self._mapped[index] = load_tensors(f"{self._folder}/{part.file}", part.checksum)
        return self._mapped[index]
