"""Typed layers: their formula, and one result in every stage."""

import numpy as np
import pytest
import shardsage
import torch
from shardsage import JobError
from shardsage.nn import tensors
from shardsage.nn.aggregators import attention, mean, sum
from shardsage.nn.fused import grouped
from shardsage.nn.layer import LayerShape
from shardsage.nn.relational import RelationalSage
from shardsage.nn.type_encoder import words_of
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.sampling.block import Block, Lists
from shardsage.store.csr import offsets_of
from shardsage.store.native import HALF
from shardsage.store.packed import Packed
from torch.testing import assert_close

from tests import graphs
from tests.graphs import write

RELATION_WIDTHS = (8, None, 5, 8)


def random_block(*, edge_features=0):
    rng = np.random.default_rng(0)
    edges = (offsets := offsets_of(rng.integers(0, 7, 40)))[-1]
    types = rng.integers(2, size=40)
    # Relation 0 reaches most nodes of one type, relation 2 few of the other, and relation 3 both types.
    relations = np.where(
        np.repeat(types, np.diff(offsets)), rng.choice([2, *[3] * 5], edges), rng.choice([0, 3], edges)
    )
    block = Block(
        offsets,
        rng.integers(0, 60, edges),
        rng.uniform(0.1, 2, edges).astype(np.float32),
        relations=relations,
        strata=rng.uniform(1, 3, edges).astype(np.float32),
        edge_rows=rng.normal(size=(edges, edge_features)).astype(np.float32) if edge_features else None,
        types=types,
    )
    return Block(**vars(block) | {"lists": Lists.of(block, len(RELATION_WIDTHS))})


def by_formula(conv, aggregator, block, h):
    rows = []
    for target in range(len(block)):
        weight = conv.own.weights[str(block.types[target])]
        row = weight[:, :-1] @ h[target, : weight.shape[1] - 1] + weight[:, -1]
        for relation in np.unique(block.relations[block.targets == target]):
            edges = (block.targets == target) & (block.relations == relation)
            sent, size = h[block.nodes[edges]], float(block.strata[edges].sum())
            shares = torch.tensor(block.weights[edges] / block.weights[edges].sum())
            extras = torch.tensor([1, np.log(size) / 2], dtype=torch.float32)
            if block.edge_rows is not None:
                features, weight = (
                    torch.tensor(block.edge_rows[edges]),
                    conv.messages.from_edge.weights[str(relation)],
                )
                sent = (sent + features @ weight[:, :-1].T + weight[:, -1]).relu()
                extras = torch.cat([extras, shares @ features])
            reduced = shares @ sent * (size if aggregator == "sum" else 1)
            if aggregator == "attention":
                query, heads = conv.query(h[target]) + conv.relation_query.weight[relation], sent.view(-1, 4, 2)
                odds = shares[:, None] * ((heads * query.view(4, 2)).sum(dim=2) / 2**0.5).exp()
                reduced = ((odds / odds.sum(dim=0))[:, :, None] * heads).sum(dim=0).flatten()
            inputs = torch.cat([reduced[: RELATION_WIDTHS[relation]], extras])
            row = row + conv.sent.weights[str(relation)] @ inputs
        rows.append(row)
    return torch.stack(rows)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("aggregator", "edge_features"),
    [("mean", 0), ("dgl", 0), ("sum", 0), ("sum", 3), ("attention", 0), ("attention", 3)],
)
def test_outputs_and_gradients_follow_the_formula(aggregator, edge_features, kernels, monkeypatch):
    monkeypatch.setattr(tensors, "has_kernels", lambda _: kernels)
    monkeypatch.setattr(grouped, "_RUN_ROWS", 16)
    torch.manual_seed(0)
    shape = LayerShape(8, 6, 4, edge_features, type_widths=(8, 5), relation_widths=RELATION_WIDTHS)
    kind = {"sum": sum.Conv, "attention": attention.Conv}.get(aggregator)
    conv = kind(shape) if kind else RelationalSage(shape, mean.Conv, stock=aggregator == "dgl")
    for parameter in conv.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    block, h = random_block(edge_features=edge_features), torch.randn(60, 8, requires_grad=True)
    direction, results = torch.randn(40, 6), []
    for out in (conv(block, h, h[:40]), by_formula(conv, aggregator, block, h)):
        results.append((out, *torch.autograd.grad(out, [h, *conv.parameters()], direction)))
    assert_close(*results, atol=2e-4, rtol=1e-4)


def test_only_a_dense_relation_shares_its_node_types_product(monkeypatch):
    found, products = [], grouped._products
    monkeypatch.setattr(grouped, "_products", lambda terms: found.extend(products(terms)) or found)
    shape = LayerShape(8, 6, 4, type_widths=(8, 5), relation_widths=RELATION_WIDTHS)
    RelationalSage(shape, mean.Conv, stock=False)(random_block(), h := torch.randn(60, 8), h[:40])
    assert [len(product.parts) for product in found] == [2, 1, 1, 1]


PAYMENTS = 300
_RNG = np.random.default_rng(0)
FLAGGED = _RNG.integers(2, size=PAYMENTS)
_BAD, _FINE = _RNG.integers(20, size=PAYMENTS), 20 + _RNG.integers(20, size=PAYMENTS)
PAYERS, PAYEES = np.where(FLAGGED, _FINE, _BAD), np.where(FLAGGED, _BAD, _FINE)
X, WORDS = _RNG.normal(size=(PAYMENTS, 3)), (_RNG.random((PAYMENTS, 1100)) < 0.01).astype(np.float32)
SHOPS = _RNG.integers(12, size=(PAYMENTS, 6))  # a dense relation, with repeats


def payments(folder, *, words=False, **model):
    """A payment's label says whether its payee is flagged. If not, its payer is."""
    rows = {"id": np.arange(PAYMENTS), "payer": PAYERS, "payee": PAYEES, "y": FLAGGED}
    rows |= {"x": list(X), "kind": np.array(["a", "b", "c"])[SHOPS[:, 0] % 3], "words": list(WORDS)}
    path = write(folder / "payments.parquet", rows)
    accounts = write(folder / "accounts.parquet", {"id": np.arange(40), "flagged": np.arange(40) < 20})
    near = {"src": SHOPS.ravel(), "dst": np.repeat(np.arange(PAYMENTS), 6), "weight": 1.0 + SHOPS.ravel()}
    ends = {"src_type": "account", "dst_type": "payment", "directed": True}
    return {
        "workdir": str(folder / "out"),
        "nodes": {
            "payment": {"path": path, "features": ["kind", "x", *["words"] * words], "label": "y"},
            "account": {"path": accounts, "features": ["flagged"]},
        },
        "edges": {
            **{end: {"path": path, "src": end, "dst": "id", **ends} for end in ("payer", "payee")},
            "near": {
                "path": write(folder / "near.parquet", near),
                **ends,
                "src_type": "shop",
                "weight": "weight",
            },
        },
        "model": {"dim": 16, "fanouts": [2, 3], **model},
        "train": {"epochs": 8, "batch_size": 32, "learning_rate": 0.02, "precision": "fp32"},
    }


def new_payment(embedder, row, *, words=False):
    features = {"kind": "abc"[SHOPS[row, 0] % 3], "x": X[row].tolist()} | (
        {"words": WORDS[row].tolist()} if words else {}
    )
    neighbors = {"payer": [PAYERS[row]], "payee": [PAYEES[row]], "near": SHOPS[row].tolist()}
    return embedder.embed(
        features, neighbors, weights=[1, 1, *1.0 + SHOPS[row]], node_type="payment", node_id=row
    )


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"words": True},
        {"backend": "dgl"},
        *({"aggregator": name} for name in ("pool", "lstm", "sum", "attention")),
    ],
    ids=str,
)
def test_payer_and_payee_differ_in_training_inference_and_serving(tmp_path, model):
    job = payments(tmp_path, **model)
    job["edges"]["near"].pop("weight") if "lstm" in model.values() else None
    assert shardsage.run(job)["evaluate"]["test"]["roc_auc"] > 0.99
    embedder, published = shardsage.load(job), graphs.vectors(job, "payment")
    for row in range(3):
        np.testing.assert_allclose(
            new_payment(embedder, row, words="words" in model), published[row], atol=1e-4
        )


def test_a_sampled_run_draws_the_same_for_a_new_node(tmp_path):
    shardsage.run(job := payments(tmp_path) | {"embed": {"neighbors": "sampled"}})
    np.testing.assert_allclose(
        new_payment(shardsage.load(job), 0), graphs.vectors(job, "payment")[0], atol=1e-4
    )


def test_each_relation_has_its_own_fanout_and_only_lists_that_exist(tmp_path):
    plan, store = graphs.training_plan(payments(tmp_path))
    seeds = np.array([graphs.node_numbers(store, name)[0] for name in ("payment", "account")])
    sampler = Sampler(plan.training.hops[0], StoredFeatures(plan.training.inputs, np.float32), True)
    batch = sampler.batch(store.reader(), seeds)
    lists = batch.blocks[-1].lists  # near, payee, payer
    assert (lists.owners.tolist(), lists.numbers.tolist(), lists.counts.tolist()) == (
        [0] * 3,
        [0, 2, 4],
        [2, 1, 1],
    )
    assert lists.sizes.tolist() == [len(set(SHOPS[0])), 1, 1]
    assert batch.inputs.shape[1] == max(map(plan.config.transforms.width_of, store.layout.types))


def test_any_cut_gives_the_same_model(tmp_path):
    found = []
    for shards in (1, 3):
        shardsage.run(
            job := payments(tmp_path / str(shards), words=True), {"graph.shards": shards, "train.epochs": 1}
        )
        found.append(graphs.vectors(job, "payment"))
    np.testing.assert_allclose(*found, atol=1e-4)


def test_an_edge_that_changes_its_relation_is_embedded_anew(tmp_path):
    shardsage.run(job := payments(tmp_path), {"train.epochs": 1})
    swapped = {
        "id": np.arange(PAYMENTS),
        "payer": np.append(PAYEES[0], PAYERS[1:]),
        "payee": np.append(PAYERS[0], PAYEES[1:]),
    }
    before = graphs.vectors(job, "payment")
    for end in ("payer", "payee"):
        job["edges"][end]["path"] = write(tmp_path / "swapped.parquet", swapped)
    shardsage.embed(job, since="LATEST")
    assert (graphs.vectors(job, "payment") != before).any(axis=1).nonzero()[0].tolist() == [0]
    with pytest.raises(JobError, match=r"edges\.payer leads between other node types, or in other directions"):
        shardsage.embed(job, {"edges.payer.directed": False})


def test_a_bare_edge_list_keeps_its_spectral_start_under_a_typed_layer(tmp_path):
    job = graphs.make_job(
        tmp_path, None, graphs.random_tables()[1], model={"aggregator": "sum", "fanouts": [5]}
    )
    assert shardsage.run(job)["evaluate"]["edges"]["roc_auc"] > 0.5
    assert graphs.model_card(job).architecture.spectral_start


def test_dropout_takes_words_but_never_an_identity():
    rows = np.arange(50)
    codes = Packed.of(np.empty((50, 0), HALF), [(rows, rows % 2, np.ones(50))]).codes
    kept = words_of(codes, rows.astype(np.uint64), np.uint64(1), 0.5, np.array([False, True]))
    assert kept.weights[kept.nodes == 1].tolist() == [1] * 25
    assert 0 < len(words := kept.weights[kept.nodes == 0]) < 25 and set(words) == {2}
