"""Σ share · ReLU(h_u + U_relation · inputs) over each list, a run of edges at a time.

No matrix with a row for each edge is kept: the backward pass computes each run's messages again, in the cache.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardsage.nn.tensors import to_array
from shardsage.sampling.block import Lists
from shardsage.store.native import Array, kernel, widen

_RUN_VALUES = 1 << 17
_ZERO = np.float32(0)


def pooled(sources: Tensor, weights: nn.ParameterDict, lists: Lists, shares: Array) -> Tensor:
    """[lists, width]. `shares` is [edges, bands], and each band weighs an equal range of the columns."""
    relations, inputs = list(map(int, weights)), torch.from_numpy(lists.edge_inputs)
    return _Pooled.apply(sources.contiguous(), inputs, lists, shares, relations, *weights.values())


def _runs(lists: Lists, relation: int, width: int) -> Iterator[slice]:
    (first, stop), size = lists.offsets[lists.bounds[relation : relation + 2]], max(256, _RUN_VALUES // width)
    return (slice(start, min(start + size, stop)) for start in range(first, stop, size))


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sources: Tensor,
        inputs: Tensor,
        lists: Lists,
        shares: Array,
        relations: list[int],
        *weights: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(sources, inputs, *weights)
        ctx.lists, ctx.targets, ctx.shares, ctx.relations = lists, lists.targets, shares, relations
        out, rows = torch.zeros(len(lists), sources.shape[1]), to_array(sources)
        for relation, weight in zip(relations, weights, strict=True):
            for run in _runs(lists, relation, len(weight)):
                terms = to_array(inputs[run] @ weight.T)
                _forward(rows, terms, lists.nodes[run], ctx.targets[run], shares[run], out.numpy())
        return out.to(sources.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (sources, inputs, *weights), lists, grad = ctx.saved_tensors, ctx.lists, to_array(grads[0].contiguous())
        d_sources, d_weights, rows = (
            torch.zeros(sources.shape),
            list(map(torch.zeros_like, weights)),
            to_array(sources),
        )
        for relation, weight, d_weight in zip(ctx.relations, weights, d_weights, strict=True):
            for run in _runs(lists, relation, len(weight)):
                terms, edges = inputs[run] @ weight.T, (lists.nodes[run], ctx.targets[run], ctx.shares[run])
                _backward(rows, to_array(terms), *edges, grad, d_sources.numpy())
                d_weight.addmm_(terms.T, inputs[run])
        return d_sources.to(sources.dtype), None, None, None, None, *d_weights


@kernel
def _forward(sources: Array, terms: Array, nodes: Array, targets: Array, shares: Array, out: Array) -> None:
    size = terms.shape[1] // shares.shape[1]
    for edge in range(len(nodes)):
        source, term, total = sources[nodes[edge]], terms[edge], out[targets[edge]]
        for band in range(shares.shape[1]):
            share, first = shares[edge, band], np.uint64(band * size)
            for j in range(first, first + np.uint64(size)):
                total[j] += share * max(widen(source[j]) + term[j], _ZERO)


@kernel
def _backward(
    sources: Array, terms: Array, nodes: Array, targets: Array, shares: Array, grad: Array, d_sources: Array
) -> None:
    """Turns `terms` into their gradient, and adds that to the sources'."""
    size = terms.shape[1] // shares.shape[1]
    for edge in range(len(nodes)):
        source, term, wanted, total = (
            sources[nodes[edge]],
            terms[edge],
            grad[targets[edge]],
            d_sources[nodes[edge]],
        )
        for band in range(shares.shape[1]):
            share, first = shares[edge, band], np.uint64(band * size)
            for j in range(first, first + np.uint64(size)):
                value = share * widen(wanted[j])
                term[j] = value if widen(source[j]) + term[j] > 0 else _ZERO
        for j in range(len(term)):
            total[j] += term[j]
