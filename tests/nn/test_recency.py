"""The layer for dated events: its formula, and that it learns what only the order of events tells."""

import numpy as np
import pytest
import shardsage
import torch
from shardsage.nn import tensors
from shardsage.nn.aggregators import recency
from shardsage.nn.fused import messages
from shardsage.nn.layer import LayerShape
from shardsage.sampling.block import Block, Lists
from shardsage.store.csr import offsets_of
from torch.testing import assert_close

from tests.graphs import model_card, write

WIDTH = 8


def random_block():
    rng = np.random.default_rng(0)
    edges = (offsets := offsets_of(rng.integers(0, 30, 50)))[-1]
    strata = rng.integers(1, 4, edges).astype(np.float32)
    block = Block(
        offsets,
        rng.integers(0, 60, edges),
        strata * rng.uniform(0.5, 2, edges).astype(np.float32),
        relations=rng.integers(2, size=edges),
        ages=np.where(rng.random(edges) < 0.1, np.nan, rng.random(edges) ** 8).astype(np.float32),
        strata=strata,
        edge_rows=rng.normal(size=(edges, 3)).astype(np.float32),
        types=np.zeros(50, np.int64),
    )
    return Block(**vars(block) | {"lists": Lists.of(block, 2)})


def by_formula(conv, block, h):
    """With each draw repeated for every event of its stratum."""
    rows = []
    for target in range(len(block)):
        row = conv.own.weights["0"] @ torch.cat([h[target], torch.ones(1)])
        for relation in np.unique(block.relations[block.targets == target]):
            drawn = np.flatnonzero((block.targets == target) & (block.relations == relation))
            events = np.repeat(drawn, block.strata[drawn].astype(int))
            left = np.nan_to_num(np.exp(-block.ages[events, None] * 4.0 ** np.arange(9)))
            inputs = np.column_stack([block.edge_rows[events], left, np.ones(len(events))])
            weights = (block.weights / block.strata)[events, None]
            shares = weights * np.exp(-np.square(np.arange(len(events))[::-1, None] / [np.inf, 3, 1, 9, 3]))
            shares, sources = torch.tensor(shares / shares.sum(axis=0)).float(), h[block.nodes[events]]
            if conv.messages:
                terms = torch.tensor(inputs).float() @ conv.messages.from_edge.weights[str(relation)].T
                means = (shares[:, :4].repeat_interleave(2, dim=1) * (sources + terms).relu()).sum(dim=0)
                newest = inputs[-1, :-1]
            else:
                means, newest = (sources.T @ shares[:, [0, 4]]).flatten(), shares[:, 4].numpy() @ inputs[:, :-1]
            average = np.average(inputs[:, :-1], axis=0, weights=weights[:, 0])
            extras = np.r_[1, np.log(len(events)) / 2, average, np.log1p(average[3:] * len(events)) / 2, newest]
            row = row + conv.sent.weights[str(relation)] @ torch.cat([means, torch.tensor(extras).float()])
        rows.append(row)
    return torch.stack(rows)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("reads_inputs", [True, False])
def test_outputs_and_gradients_follow_the_formula(kernels, reads_inputs, monkeypatch):
    monkeypatch.setattr(tensors, "has_kernels", lambda _: kernels)
    monkeypatch.setattr(messages, "_RUN_VALUES", 1)
    torch.manual_seed(0)
    conv, block = (
        recency.Conv(LayerShape(WIDTH, 5, 2, 3, True, (WIDTH,), (WIDTH, WIDTH), reads_inputs)),
        random_block(),
    )
    for parameter in conv.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    h, direction = torch.randn(60, WIDTH, requires_grad=True), torch.randn(50, 5)
    found, expected = conv(block, h, h[:50]), by_formula(conv, block, h)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(out, [h, *conv.parameters()], direction) for out in (found, expected))
    assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_by_default_a_question_is_answered_from_the_newest_event_before_it(tmp_path):
    rng, count = np.random.default_rng(0), 2000
    accounts, amounts = np.arange(count) % 50, rng.normal(size=count)
    paid = {"src": accounts, "dst": 50 + rng.integers(20, size=count), "t": np.arange(count), "amount": amounts}
    asked = {"id": accounts[50:], "t": np.arange(50, count), "label": amounts[:-50] > 0}
    job = {
        "workdir": str(tmp_path / "out"),
        "edges": {
            "paid": {"path": write(tmp_path / "e.parquet", paid), "timestamp": "t", "features": ["amount"]}
        },
        "labels": {"large": {"path": write(tmp_path / "q.parquet", asked), "label": "label", "timestamp": "t"}},
        "model": {"fanouts": [4], "dim": 8},
        "train": {"epochs": 8, "learning_rate": 0.03},
    }
    assert shardsage.run(job)["evaluate"]["test"]["roc_auc"] > 0.95
    assert model_card(job).architecture.aggregator == "recency"
