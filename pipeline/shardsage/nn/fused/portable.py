"""The compiled kernels' work in plain torch, for a GPU. Tests hold the two together on the CPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from shardsage.nn.device.hashing import RngKey
from shardsage.nn.device.slots import Slots
from shardsage.nn.fused import kernels
from shardsage.nn.tensors import beside
from shardsage.store.csr import CSR
from shardsage.store.native import Array
from shardsage.store.shard import Reducer

_PIECE = 256  # of a list. One thread of a GPU goes through all of it, so a hub would hold up the rest
_setting = threading.Lock()


def reduce(sources: Tensor, block: CSR, reducer: Reducer) -> Tensor:
    if isinstance(block, Slots):
        return block.reduce(block.split(sources)[1], reducer)
    if reducer == "max":  # CUDA has no backward for it in bf16
        wide = sources.float() if sources.requires_grad else sources
        return _bags(wide, CSR(block.offsets, block.nodes), "max").to(sources.dtype)
    return (weighted_sum(sources, block) * beside(block.mean_scales(), sources)[:, None]).to(sources.dtype)


def own_and_mean(sources: Tensor, block: CSR, targets: int) -> tuple[Tensor, Tensor]:
    if isinstance(block, Slots):  # one split has one gradient, where each slice would have its own
        own, sent = block.split(sources)
        return own, block.reduce(sent, "mean")
    return sources[:targets], reduce(sources, block, "mean")


def weighted_sum(sources: Tensor, lists: CSR) -> Tensor:
    return _bags(sources, lists, "sum")


def _bags(sources: Tensor, lists: CSR, mode: str) -> Tensor:
    if not len(lists.nodes):  # still a function of the sources, or DDP would wait for their gradient
        return sources.new_zeros((len(lists), sources.shape[1])) + sources[:0].sum()
    if lists.counts.max() > 2 * _PIECE:
        cuts = np.sort(np.concatenate([lists.offsets, np.arange(0, len(lists.nodes), _PIECE)]))
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # `unique` hashes, and takes ten times as long
        pieces = _bags(sources, CSR(cuts, lists.nodes, lists.weights), mode)
        return _bags(pieces, CSR(np.searchsorted(cuts, lists.offsets), np.arange(len(pieces))), mode)
    nodes, firsts = beside(lists.nodes, sources), beside(lists.offsets[:-1], sources)
    weights = None if lists.weights is None else beside(lists.weights, sources).to(sources.dtype)
    return nn.functional.embedding_bag(nodes, sources, firsts, mode=mode, per_sample_weights=weights)


def dropout(x: Tensor, keys: Array | Tensor, rng_key: np.uint64 | RngKey, rate: float) -> Tensor:
    """The masks of `kernels.dropout`, in signed arithmetic: torch has no unsigned shifts."""
    step, first, second = (int(np.uint32(constant).view(np.int32)) for constant in kernels.DROPOUT_HASH)
    if isinstance(keys, Tensor):
        streams = cast(RngKey, rng_key).streams(keys[: len(x)]).int()
    else:
        streams = beside(kernels.dropout_streams(keys[: len(x)], cast(np.uint64, rng_key)).view(np.int32), x)
    bits = streams[:, None] + torch.arange(x.shape[1], dtype=torch.int32, device=x.device) * step
    bits = (bits ^ (bits >> 16) & 0xFFFF) * first
    bits = (bits ^ (bits >> 13) & 0x7FFFF) * second
    return x.masked_fill(bits ^ -(2**31) < int(rate * 2**32) - 2**31, 0) / (1 - rate)


def last_states(lstm: nn.LSTM, tokens: Tensor, bounds: Array) -> Tensor:
    """Of lists that are sorted longest first and laid out step by step, which is torch's packed form."""
    if not len(tokens):
        return tokens + sum(parameter.sum() for parameter in lstm.parameters())
    is_exact = tokens.dtype == torch.float32 and not lstm.training
    with _without_tf32() if is_exact else nullcontext():
        _, (last, _) = lstm(PackedSequence(tokens.float(), torch.from_numpy(np.diff(bounds))))
    return last[0].to(tokens.dtype)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN keeps ten bits of a float32, and the setting is the whole process's."""
    rnn: Any = torch.backends.cudnn.rnn
    with _setting:
        before, rnn.fp32_precision = rnn.fp32_precision, "ieee"
        try:
            yield
        finally:
            rnn.fp32_precision = before
