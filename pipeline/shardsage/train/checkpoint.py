"""Checkpoints. All randomness is a function of the step, so weights, moments and a counter resume exactly.

All trainers save and restore together, each the id vectors that it owns. Their number may differ in between.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.nn.card import IDS, WEIGHTS, Epoch, IdPart
from shardsage.nn.id_files import StoredIds, save_id_parts, split_off_ids
from shardsage.nn.id_table import IdTable
from shardsage.nn.network import Network
from shardsage.nn.tensor_files import load_tensors, save_tensors
from shardsage.nn.tensors import to_array
from shardsage.storage.records import Record
from shardsage.train.optimizer import AdamW
from shardsage.train.process_group import ProcessGroup

_OWN_FILE = re.compile(r"\d{12}(-\d+)*\.(json|safetensors)")
_COPIED_ROWS = 1 << 16  # at a time, from a GPU
_ID_PART = re.compile(r"part(-\d+)+\.safetensors")


class Position(BaseModel):
    step: int = 0  # steps done
    loss: float = 0  # summed over the epoch so far
    examples: int = 0  # in the epoch so far
    history: list[Epoch] = []
    start: Epoch | None = None  # epoch 0, if the weights were worth validating before any step
    best_epoch: int = 0

    @property
    def best(self) -> Epoch | None:
        return self.history[self.best_epoch - 1] if self.best_epoch else self.start


class _Header(Record):
    version: Literal[1, 2] = 2
    position: Position
    checksum: str
    id_parts: list[IdPart] = []


@dataclass
class State:
    network: Network
    optimizer: AdamW
    position: Position
    best: dict[str, Tensor]
    process_group: ProcessGroup
    average: dict[str, Tensor] = field(default_factory=dict)  # of the parameters over the steps, if it is kept

    @property
    def ids(self) -> IdTable | None:
        return self.network.ids if isinstance(self.network.ids, IdTable) else None

    @torch.no_grad()
    def add_to_average(self) -> None:
        """A step weighs by the cube of its number, so the average is mostly over the last quarter."""
        for name, parameter in self.network.named_parameters():
            if name not in self.average:
                self.average[name] = parameter.clone()
            self.average[name].lerp_(parameter, 4 / (self.position.step + 3))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the network has the average of its parameters, if there is one."""
        self._swap()
        yield
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, value in self.average.items():
            self.average[name] = (parameter := self.network.get_parameter(name)).clone()
            parameter.copy_(value)

    def keep_as_best(self, *, final: bool = False) -> None:
        """`final` weights change no more, and so need no copy."""
        self.best = weights = self.network.state_dict()
        for name, value in () if final and not self.average else list(weights.items()):
            weights[name] = _on_disk(value) if name == "ids.vectors" else value.clone()

    def save_best(self, folder: str) -> tuple[str, list[IdPart]]:
        """As a model's weights. Returns their checksum, and the parts of the id vectors."""
        checksum, parts = self._write(folder, WEIGHTS, f"{IDS}/part", self.best)
        if parts and self.process_group.rank == 0:  # an earlier attempt may have had more trainers
            written = {
                f"{IDS}/{file}" for file in filter(_ID_PART.fullmatch, storage.children(f"{folder}/{IDS}"))
            }
            for file in written - {part.file for part in parts}:
                storage.remove(f"{folder}/{file}")
        return checksum, parts

    def save(self, folder: str) -> None:
        """Write the tensors, then the header that vouches for them; keep the checkpoint before, too."""
        name = f"{self.position.step:012d}"
        tensors = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"best/{key}": value for key, value in self.best.items()}
        tensors |= {f"average/{key}": value for key, value in self.average.items()}
        for index, moments in self.optimizer.moments.items():
            tensors |= {f"{index}/{key}": value for key, value in moments.items()}
        checksum, parts = self._write(folder, f"{name}.safetensors", name, tensors)
        if self.process_group.rank:
            return
        _Header(position=self.position, checksum=checksum, id_parts=parts).write(f"{folder}/{name}.json")
        keep = [earlier for earlier in _names(folder) if earlier <= name][-2:]
        for file in filter(_OWN_FILE.fullmatch, storage.children(folder)):
            if file[: len(name)] not in keep:
                storage.remove(f"{folder}/{file}")

    def _write(self, folder: str, file: str, stem: str, tensors: dict[str, Tensor]) -> tuple[str, list[IdPart]]:
        """Each trainer writes its id vectors, and the first all else. They return once all have."""
        (rows, shared), rank = split_off_ids(tensors), self.process_group.rank
        own = (
            "" if rank else save_tensors(f"{folder}/{file}", shared),
            save_id_parts(folder, f"{stem}-{rank}", rows),
        )
        written = self.process_group.gather(own)
        return written[0][0], [part for _, parts in written for part in parts]

    def restore(self, folder: str) -> None:
        """Go to the last checkpoint that is whole for all trainers, if there is one."""
        for name in reversed(self.process_group.gather(_names(folder))[0]):
            try:
                found = self._open(folder, name)
            except DamagedError:
                found = None
            if all(self.process_group.gather(bool(found))) and found:
                self._load(*found)
                return

    def _open(self, folder: str, name: str) -> tuple[Position, dict[str, Tensor], StoredIds]:
        header, file = _Header.read(f"{folder}/{name}.json"), f"{name}.safetensors"
        tensors = split_off_ids(load_tensors(f"{folder}/{file}", header.checksum))[1]
        parts = header.id_parts or [IdPart.within(file, header.checksum)]
        stored = StoredIds(folder, parts, self.network.architecture.dim)
        if self.ids:
            stored.map_parts(to_array(self.ids.keys).view(np.uint64))
        return header.position, tensors, stored

    def _load(self, position: Position, tensors: dict[str, Tensor], stored: StoredIds) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, _, rest = key.partition("/")
            groups[group][rest] = value.clone()  # loading moves it to the device

        def load_weights(group: str) -> None:
            self.network.load_state_dict(split_off_ids(self.network.state_dict())[0] | groups.pop(group))
            if self.ids:
                self.ids.inherit(stored, f"{group}/")

        if "best" in groups:  # by way of the network, so that memory holds the id vectors once
            load_weights("best")
            self.keep_as_best()
        load_weights("network")
        self.position = position
        self.average = {
            name: value.to(self.network.device) for name, value in groups.pop("average", {}).items()
        }
        self.optimizer.load({int(index): values for index, values in groups.items()})


def _on_disk(vectors: Tensor) -> Tensor:
    """A copy in a file without a name, whose pages the system can drop from memory."""
    with tempfile.TemporaryFile() as file:
        for rows in vectors.split(_COPIED_ROWS):
            file.write(to_array(rows).data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "c", shape=tuple(vectors.shape)))


def _names(folder: str) -> list[str]:
    return [
        file.removesuffix(".json")
        for file in filter(_OWN_FILE.fullmatch, storage.children(folder))
        if file.endswith(".json")
    ]
