"""Checkpoints. All randomness is a function of the step, so weights, moments and a counter resume exactly."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from shardsage import storage
from shardsage.errors import DamagedError
from shardsage.nn.card import Epoch
from shardsage.nn.files import load_tensors, save_tensors
from shardsage.storage.records import Record

_OWN_FILE = re.compile(r"\d{12}\.(json|safetensors)")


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
    version: Literal[1] = 1
    position: Position
    checksum: str


@dataclass
class State:
    network: nn.Module
    optimizer: torch.optim.Optimizer
    position: Position
    best: dict[str, Tensor]

    def save(self, folder: str) -> None:
        """Write the tensors, then the header that vouches for them; keep the checkpoint before, too."""
        name = f"{self.position.step:012d}"
        tensors = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"best/{key}": value for key, value in self.best.items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{key}": value for key, value in moments.items()}
        checksum = save_tensors(f"{folder}/{name}.safetensors", tensors)
        _Header(position=self.position, checksum=checksum).write(f"{folder}/{name}.json")
        keep = [earlier for earlier in _names(folder) if earlier <= name][-2:]
        for file in filter(_OWN_FILE.fullmatch, storage.children(folder)):
            if file.partition(".")[0] not in keep:
                storage.remove(f"{folder}/{file}")

    def restore(self, folder: str) -> None:
        """Go to the last whole checkpoint, if there is one."""
        for name in reversed(_names(folder)):
            try:
                header = _Header.read(f"{folder}/{name}.json")
                tensors = load_tensors(f"{folder}/{name}.safetensors", header.checksum)
            except DamagedError:
                continue
            groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
            for key, value in tensors.items():
                group, _, rest = key.partition("/")
                groups[group][rest] = value.clone()  # loading moves it to the device
            self.network.load_state_dict(groups.pop("network"))
            self.best, self.position = groups.pop("best", {}), header.position
            moments = {int(index): values for index, values in groups.items()}
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
            return


def _names(folder: str) -> list[str]:
    return [
        file.removesuffix(".json")
        for file in filter(_OWN_FILE.fullmatch, storage.children(folder))
        if file.endswith(".json")
    ]
