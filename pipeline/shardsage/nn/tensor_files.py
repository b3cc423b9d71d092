"""Checksummed safetensors files. Nothing in them is unpickled."""

from safetensors.torch import load_file, save_file
from torch import Tensor

from shardsage import storage
from shardsage.errors import DamagedError


def save_tensors(url: str, tensors: dict[str, Tensor]) -> str:
    """Returns the file's checksum."""
    with storage.writing(url) as path:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
        storage.flush(path)
        return storage.checksum(path)


def load_tensors(url: str, checksum: str) -> dict[str, Tensor]:
    """They are mapped, not read."""
    if not storage.is_intact(url, checksum):
        raise DamagedError(f"{url} is missing or damaged: it does not match its checksum.")
    return load_file(storage.local_copy(url))
