"""Differentiable operations on whole rows. They work in the input's precision; weights stay float32."""

from typing import Any

import torch
from torch import Tensor, nn

from shardsage.nn import tensors
from shardsage.nn.fused import kernels, ops
from shardsage.nn.tensors import to_array
from shardsage.store.csr import CSR

_SHAPE_BITS = 7  # oneDNN compiles a product anew for each shape, so row counts round up to this many bits
_SPARSE_WIDTH, _SPARSE_SHARE, _SAMPLED_ROWS = 512, 0.1, 32


def linear(x: Tensor, layer: nn.Linear) -> Tensor:
    return summed_products([x], [layer.weight], layer.bias)


def summed_products(inputs: list[Tensor], weights: list[Tensor], bias: Tensor | None) -> Tensor:
    """Σ input · weightᵀ + bias. In bf16 that is one product of the inputs side by side."""
    like = inputs[0]
    if tensors.has_kernels(like.device):
        if all(map(_is_sparse, inputs)):
            return _sparse_products(inputs, weights, bias)
        if like.dtype != torch.float32:
            return _Product.apply(bias, *inputs, *weights)
        out = nn.functional.linear(like, weights[0], bias)
        for x, weight in zip(inputs[1:], weights[1:], strict=True):
            out = out.addmm_(x, weight.T)
        return out
    weight = torch.cat(weights, dim=1).to(like.dtype)
    return nn.functional.linear(torch.cat(inputs, dim=1), weight, None if bias is None else bias.to(like.dtype))


def _is_sparse(x: Tensor) -> bool:
    """Whether these are wide input rows of mostly zeros, such as bags of words, by a sample of them."""
    if x.requires_grad or x.shape[1] < _SPARSE_WIDTH or not len(x):
        return False
    sample = x[:: -(-len(x) // _SAMPLED_ROWS)]
    return bool(sample.count_nonzero() < _SPARSE_SHARE * sample.numel())


def _sparse_products(inputs: list[Tensor], weights: list[Tensor], bias: Tensor | None) -> Tensor:
    first, *others = (
        ops.weighted_sum(weight.T, CSR(*kernels.nonzeros(to_array(x.contiguous()))), torch.float32)
        for x, weight in zip(inputs, weights, strict=True)
    )
    return sum(others, first if bias is None else first + bias).to(inputs[0].dtype)


def unit_length(x: Tensor) -> Tensor:
    """`normalize`, whose gradient in autograd takes three times the passes."""
    return _UnitLength.apply(x)


def _joined(parts: tuple[Tensor, ...], rows: int, dtype: torch.dtype) -> Tensor:
    """Side by side, with zeros below up to `rows`."""
    given = len(parts[0])
    if len(parts) == 1 and given == rows:
        return parts[0].to(dtype)
    out = torch.empty((rows, sum(part.shape[1] for part in parts)), dtype=dtype)
    torch.cat(parts, dim=1, out=out[:given])
    if rows > given:
        out[given:].zero_()
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor | None, *parts: Tensor) -> Tensor:
        inputs, weights = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        rows, dtype = len(inputs[0]), inputs[0].dtype
        step = 1 << max(0, rows.bit_length() - _SHAPE_BITS)
        x, weight = _joined(inputs, -(-rows // step) * step, dtype), _joined(weights, len(weights[0]), dtype)
        ctx.save_for_backward(x, weight)
        ctx.widths = [part.shape[1] for part in inputs]
        out = nn.functional.linear(x, weight).resize_(rows, len(weight))
        if bias is not None:
            kernels.add_bias(to_array(out), to_array(bias), False)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), count = ctx.saved_tensors, len(ctx.widths)
        grad, d_bias, d_inputs = _joined(grads, len(x), x.dtype).contiguous(), None, [None] * count
        if ctx.needs_input_grad[0]:
            kernels.add_rows(to_array(grad), (d_bias := torch.zeros(len(weight))).numpy())
        if any(ctx.needs_input_grad[1 : 1 + count]):
            d_inputs = (grad @ weight)[: len(grads[0])].split_with_sizes(ctx.widths, dim=1)
        return d_bias, *d_inputs, *(d.float() for d in (grad.T @ x).split_with_sizes(ctx.widths, dim=1))


class _UnitLength(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scales = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_min_(1e-12).reciprocal_()
        ctx.save_for_backward(out := x * scales, scales)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (out, scales), (grad,) = ctx.saved_tensors, grads
        return grad.addcmul(out, (grad * out).sum(dim=1, keepdim=True), value=-1).mul_(scales)
