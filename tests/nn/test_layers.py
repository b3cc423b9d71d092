"""Layers against their formulas and against stock DGL."""

import math
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from shardsage.nn.fused import dense, ops, pooling
from shardsage.nn.layer import LayerShape
from shardsage.sampling.block import Block
from shardsage.store.csr import offsets_of
from shardsage.store.hashing import salt
from torch.testing import assert_close

from tests.stock import StockConv

AGGREGATORS = ["mean", "gcn", "pool", "meanpool", "lstm"]

# Node 0 hears from nodes 1 and 2, node 1 from nobody.
BLOCK = Block(np.array([0, 2, 2]), np.array([1, 2]))
H = torch.tensor([[1.0], [-2.0], [4.0]])


def layer(width_in, width_out, aggregator, *, stock=False):
    conv = import_module(f"shardsage.nn.aggregators.{aggregator}").Conv(LayerShape(width_in, width_out))
    conv.stock = stock
    return conv


def call(conv, block, h):
    return conv(block, h, h[: len(block)])


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def lstm_by_hand(values):
    """All weights are 1 and all biases 0, so the four gates see the same sum."""
    h = c = 0.0
    for x in values:
        gate = sigmoid(x + h)
        c = gate * c + gate * math.tanh(x + h)
        h = gate * math.tanh(c)
    return h


@pytest.mark.parametrize(
    ("aggregator", "expected"),
    [
        ("mean", [1 + (-2 + 4) / 2, -2]),
        ("gcn", [(1 - 2 + 4) / 3, -2]),
        ("pool", [1 + max(0, 4), -2]),
        ("meanpool", [1 + (0 + 4) / 2, -2]),
        ("lstm", [1 + lstm_by_hand([-2, 4]), -2]),
    ],
)
def test_aggregators_match_their_formulas(aggregator, expected):
    conv = layer(1, 1, aggregator)
    for name, parameter in conv.named_parameters():
        parameter.data.fill_("weight" in name)
    assert_close(call(conv, BLOCK, H)[:, 0], torch.tensor(expected).float())


def random_block(weighted):
    rng = np.random.default_rng(0)
    offsets = offsets_of(rng.integers(0, 9, 30))
    weights = rng.uniform(0.1, 2, offsets[-1]).astype(np.float32) if weighted else None
    return Block(offsets, rng.integers(0, 70, offsets[-1]), weights)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("widths", [(19, 24), (24, 5)])
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_outputs_and_gradients_equal_stock_sageconv(aggregator, widths, weighted, monkeypatch):
    monkeypatch.setattr(pooling, "_runs", lambda sources: [slice(0, 32), slice(32, 100)])
    torch.manual_seed(0)
    block, ours = random_block(weighted), layer(*widths, aggregator)
    stock = StockConv(ours.state_dict(), aggregator)
    h, direction = torch.randn(70, widths[0]), torch.randn(30, widths[1])
    results = []
    for conv in (partial(call, ours), stock):
        inputs = h.clone().requires_grad_()
        (out := conv(block, inputs)).backward(direction)
        results.append((out, inputs.grad))
    assert_close(results[0], results[1], atol=2e-5, rtol=1e-4)
    for name, parameter in ours.named_parameters():
        assert_close(parameter.grad, stock.gradient(name), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_bf16_follows_fp32(aggregator):
    torch.manual_seed(0)
    conv, h, results = layer(32, 32, aggregator), torch.randn(70, 32).bfloat16(), []
    for dtype in (torch.float32, torch.bfloat16):
        inputs = h.to(dtype, copy=True).requires_grad_()
        out = call(conv, random_block(False), inputs)
        results.append([out, *torch.autograd.grad(out.float().square().sum(), [inputs, *conv.parameters()])])
    for exact, rounded in zip(*results, strict=True):
        assert torch.cosine_similarity(exact.flatten(), rounded.flatten().float(), dim=0) > 0.995


@pytest.mark.parametrize("rows", [0, 128, 1001])
def test_products_and_unit_length_equal_torchs_own(rows):
    torch.manual_seed(0)
    a, b, v, w, bias = leaves = [
        torch.randn(shape, requires_grad=True) for shape in ((rows, 3), (rows, 5), (7, 3), (7, 5), (7,))
    ]
    direction = torch.randn(rows, 7)
    ours = dense.unit_length(dense.summed_products([a, b], [v, w], bias))
    theirs = torch.nn.functional.normalize(a @ v.T + b @ w.T + bias)
    results = [(out, torch.autograd.grad(out, leaves, direction)) for out in (ours, theirs)]
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_of_mostly_empty_rows_skip_their_zeros(dtype, monkeypatch):
    torch.manual_seed(0)
    a, b = (torch.randn(2, 70, 600) * (torch.rand(2, 70, 600) < 0.02) * (torch.arange(70) % 9 > 0)[:, None]).to(
        dtype
    )
    v, w, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in ((7, 600), (7, 600), (7,))]
    theirs, direction = (a.float() @ v.T + b.float() @ w.T + bias).to(dtype), torch.randn(70, 7).to(dtype)
    monkeypatch.delattr(torch.nn.functional, "linear")
    ours = dense.summed_products([a, b], [v, w], bias)
    assert_close(*((out, torch.autograd.grad(out, leaves, direction)) for out in (ours, theirs)))


@pytest.mark.parametrize("targets", [0, 3])
@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("stock", [False, True])
def test_a_batch_without_edges_still_uses_every_parameter(aggregator, targets, stock):
    """DDP would wait for ever for a gradient that never comes."""
    conv = layer(4, 4, aggregator, stock=stock)
    call(
        conv, Block(np.zeros(targets + 1, np.int64), np.empty(0, np.int64)), torch.ones(targets, 4)
    ).sum().backward()
    assert all(
        parameter.grad is not None and parameter.grad.isfinite().all() for parameter in conv.parameters()
    )


def test_dropout_keeps_the_mean_and_follows_the_node():
    keys, inputs = np.arange(400, dtype=np.uint64), torch.ones(400, 250, requires_grad=True)
    signs = torch.tensor([-1.0] * 50 + [1.0] * 200)
    out = ops.relu_dropout(inputs * signs, keys, salt(1), 0.25)
    out.sum().backward()
    assert_close(inputs.grad, out.detach())
    kept = out.detach()[:, 50:]
    assert (out[:, :50] == 0).all()
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert kept.mean().item() == pytest.approx(1, abs=0.01)
    assert np.abs(np.corrcoef(kept.T.numpy()) - np.eye(200)).max() < 0.25
    assert_close(ops.input_dropout(-torch.ones(1, 250), keys[7:], salt(1), 0.25)[0, 50:], -kept[7])
