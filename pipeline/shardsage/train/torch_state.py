"""Training inside a user's process, whose torch has a state of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def borrowed_torch() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        yield
