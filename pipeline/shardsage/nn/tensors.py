"""Where tensors live, in which precision, and how arrays become them."""

import warnings
from typing import Literal

import torch
from torch import Tensor

from shardsage.job.schema import Precision
from shardsage.store.native import BFLOAT, Array


def choose_device(gpu: bool) -> torch.device:
    """Ray shows a process only the GPU that it was given, as number 0."""
    return torch.device("cuda:0" if gpu and torch.cuda.is_available() else "cpu")


def choose_precision(wanted: Precision, device: torch.device) -> Literal["fp32", "bf16"]:
    """Emulated bf16 is slower than fp32."""
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    has = torch.cpu.get_capabilities()
    return "bf16" if any(has.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"


def has_kernels(device: torch.device) -> bool:
    """Whether the compiled kernels can read tensors there. Elsewhere `portable` does their work."""
    return device.type == "cpu"


def to_array(tensor: Tensor) -> Array:
    """Shares the memory of a tensor on the CPU."""
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: Array) -> Tensor:
    """Shares the memory, which may be Ray's and read-only."""
    if array.flags.writeable:
        tensor = torch.from_numpy(array)
    else:
        with warnings.catch_warnings(action="ignore"):
            tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == BFLOAT else tensor


def onto(array: Array | Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU goes through pinned memory, so that it does not make this thread wait."""
    tensor = array if isinstance(array, Tensor) else to_tensor(array)
    if tensor.device == device:
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def beside(array: Array, other: Tensor) -> Tensor:
    return onto(array, other.device)
