"""From a model's folder to its network."""

from functools import lru_cache

import safetensors.torch
import torch
from torch import Tensor

from shardsage.errors import JobError
from shardsage.nn.card import WEIGHTS, IdPart, ModelCard
from shardsage.nn.id_files import StoredIds, split_off_ids
from shardsage.nn.network import Network
from shardsage.nn.tensor_files import load_tensors
from shardsage.nn.tensors import to_tensor
from shardsage.store.native import Array


@lru_cache(maxsize=1)
def _weights(url: str, checksum: str) -> dict[str, Tensor]:
    """A worker runs many tasks with one model."""
    return split_off_ids(load_tensors(url, checksum))[1]


@lru_cache(maxsize=1)
def _ids(folder: str, parts: tuple[IdPart, ...], dim: int) -> StoredIds:
    return StoredIds(folder, parts, dim)


def load_ids(folder: str, card: ModelCard) -> StoredIds | None:
    parts = card.id_parts or [IdPart.within(WEIGHTS, card.weights_checksum)]
    return _ids(folder, tuple(parts), card.architecture.dim) if card.architecture.id_rows else None


def load_network(folder: str, card: ModelCard, device: torch.device | None = None) -> Network:
    # No memory or time for initial weights. A user's layer may hold tensors that it does not save.
    with torch.random.fork_rng(devices=[]), torch.device("cpu" if card.architecture.layer else "meta"):
        network = Network(card, load_ids(folder, card))
    weights = _weights(f"{folder}/{WEIGHTS}", card.weights_checksum)
    network.rotation = weights.get("rotation")
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise JobError(
            f"The weights in {folder} do not fit {card.architecture.layer or 'its layers'} as it is now. "
            f"Restore that code, or train a new model. {error}"
        ) from None
    return network.to(device).eval().requires_grad_(False)


def rotated_weights(folder: str, card: ModelCard, rotation: Array) -> bytes:
    """The file of weights that the model has once its output is multiplied by `rotation`."""
    network = load_network(folder, card)
    network.rotate(to_tensor(rotation))
    return safetensors.torch.save(network.state_dict())
