"""The compiled kernels' work in plain torch, for a GPU. Tests hold the two together on the CPU."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from shardsage.nn.fused import kernels
from shardsage.nn.tensors import beside
from shardsage.store.csr import CSR
from shardsage.store.native import Array
from shardsage.store.shard import Reducer


def reduce(sources: Tensor, block: CSR, reducer: Reducer) -> Tensor:
    if reducer == "max" and len(block.nodes):  # CUDA has no backward for it in bf16
        nodes, firsts = beside(block.nodes, sources), beside(block.offsets[:-1], sources)
        return nn.functional.embedding_bag(nodes, sources.float(), firsts, mode="max").to(sources.dtype)
    shares = np.repeat(block.mean_scales(), block.counts) * (1 if block.weights is None else block.weights)
    return weighted_sum(sources, CSR(block.offsets, block.nodes, shares))


def weighted_sum(sources: Tensor, lists: CSR) -> Tensor:
    if not len(lists.nodes):  # still a function of the sources, or DDP would wait for their gradient
        return sources.new_zeros((len(lists), sources.shape[1])) + sources[:0].sum()
    nodes, firsts = beside(lists.nodes, sources), beside(lists.offsets[:-1], sources)
    weights = None if lists.weights is None else beside(lists.weights, sources).to(sources.dtype)
    return nn.functional.embedding_bag(nodes, sources, firsts, mode="sum", per_sample_weights=weights)


def dropout(x: Tensor, keys: Array, rng_key: np.uint64, rate: float) -> Tensor:
    """The masks of `kernels.dropout`, in signed arithmetic: torch has no unsigned shifts."""
    step, first, second = (int(np.uint32(constant).view(np.int32)) for constant in kernels.DROPOUT_HASH)
    streams = beside(kernels.dropout_streams(keys[: len(x)], rng_key).view(np.int32), x)
    bits = streams[:, None] + torch.arange(x.shape[1], dtype=torch.int32, device=x.device) * step
    bits = (bits ^ (bits >> 16) & 0xFFFF) * first
    bits = (bits ^ (bits >> 13) & 0x7FFFF) * second
    return x.masked_fill(bits ^ -(2**31) < int(rate * 2**32) - 2**31, 0) / (1 - rate)


def last_states(lstm: nn.LSTM, tokens: Tensor, bounds: Array) -> Tensor:
    """Of lists that are sorted longest first and laid out step by step, which is torch's packed form."""
    if not len(tokens):
        return tokens + sum(parameter.sum() for parameter in lstm.parameters())
    _, (last, _) = lstm(PackedSequence(tokens.float(), torch.from_numpy(np.diff(bounds))))
    return last[0].to(tokens.dtype)
