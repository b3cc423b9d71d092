"""A model's folder: safetensors and JSON. Nothing in it is unpickled."""

from functools import lru_cache

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from shardsage import storage
from shardsage.errors import DamagedError, JobError
from shardsage.nn.card import WEIGHTS, ModelCard
from shardsage.nn.network import Network


def save_tensors(url: str, tensors: dict[str, Tensor]) -> str:
    """Returns the file's checksum."""
    with storage.writing(url) as path:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
        storage.flush(path)
        return storage.checksum(path)


def load_tensors(url: str, checksum: str) -> dict[str, Tensor]:
    if not storage.is_intact(url, checksum):
        raise DamagedError(f"{url} is missing or damaged: it does not match its checksum.")
    return load_file(storage.local_copy(url))


@lru_cache(maxsize=1)
def _weights(url: str, checksum: str) -> dict[str, Tensor]:
    """A worker runs many tasks with one model."""
    return load_tensors(url, checksum)


def load_network(folder: str, card: ModelCard, device: torch.device | None = None) -> Network:
    # No memory or time for initial weights. A user's layer may hold tensors that it does not save.
    with torch.random.fork_rng(devices=[]), torch.device("cpu" if card.architecture.layer else "meta"):
        network = Network(card)
    weights = _weights(f"{folder}/{WEIGHTS}", card.weights_checksum)
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise JobError(
            f"The weights in {folder} do not fit {card.architecture.layer or 'its layers'} as it is now. "
            f"Restore that code, or train a new model. {error}"
        ) from None
    return network.to(device).eval().requires_grad_(False)
