import numpy as np
import pytest
import shardsage
import torch
from safetensors.torch import load_file
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.train import defaults
from shardsage.train import plan as planning
from shardsage.train.loop import Trainer
from torch.testing import assert_close

from tests.graphs import (
    make_job,
    model_folder,
    node_numbers,
    random_tables,
    training_plan,
    vectors,
)


def weights(job, overrides=()):
    shardsage.train(job, overrides)
    return load_file(model_folder(job) / "weights.safetensors")


@pytest.mark.parametrize("aggregator", ["mean", "gcn"])
def test_averaging_the_outer_hop_at_its_owner_changes_nothing(job, aggregator):
    plan, store = training_plan(job, {"model.aggregator": aggregator, "model.dropout": 0})
    network, seeds = Trainer(plan, store.reader()).network, np.array(list(node_numbers(store).values())[:50])
    results = []
    for average in (True, False):
        out = network(
            Sampler(plan.training.hops[0], StoredFeatures(plan.training.inputs, np.float32), average).batch(
                store.reader(), seeds
            )
        )
        results.append((out, torch.autograd.grad(out[:, 0].sum(), list(network.layers.parameters()))))
    assert_close(*results)


@pytest.mark.parametrize("typed", [False, True])
def test_a_long_run_on_a_large_graph_averages_coarse_inputs(tmp_path, monkeypatch, typed):
    job = make_job(tmp_path, *random_tables(features=40))
    if typed:  # whose rows have another width
        job["edges"]["link"] |= {"src_type": "node", "dst_type": "node"}
        job["edges"]["sells"] = job["edges"]["link"] | {"src_type": "shop"}
    settings = {"train.precision": "auto", "train.epochs": 20}
    assert not training_plan(job, settings)[0].training.coarse
    monkeypatch.setattr(planning, "CACHED_VALUES", 0)
    assert not training_plan(job, settings | {"train.precision": "fp32"})[0].training.coarse
    plan, store = training_plan(job, settings)
    view, seeds = plan.training, np.array(list(node_numbers(store).values()))
    exact, coarse = (
        Sampler(view.hops[0], StoredFeatures(view.inputs, np.float32, column), True).batch(
            store.reader(), seeds
        )
        for column in (None, plan.training.coarse)
    )
    np.testing.assert_array_equal(coarse.inputs, exact.inputs)
    rounded, mean = coarse.blocks[0].reduced, exact.blocks[0].reduced
    assert 0 < np.linalg.norm(rounded - mean) < 0.02 * np.linalg.norm(mean)
    assert shardsage.run(job, settings)["evaluate"]["test"]["accuracy"] > 0.8


def test_an_lstm_reads_a_new_order_at_each_step(job):
    plan, store = training_plan(job, {"model.aggregator": "lstm", "model.fanouts": [100]})
    sampler, seeds = (
        Sampler(plan.training.hops[0], StoredFeatures(plan.training.inputs, np.float32), False),
        np.arange(5),
    )
    first, second = (
        batch.keys[batch.blocks[0].nodes] for batch in (sampler.batch(store.reader(), seeds, s) for s in (0, 1))
    )
    assert sorted(first) == sorted(second)
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize("objective", ["supervised", "unsupervised", "joint"])
@pytest.mark.parametrize("features", [True, False])
def test_hidden_nodes_change_no_weight(tmp_path, tables, objective, features):
    nodes, edges = tables
    hidden, x = nodes["split"] == "test", np.array(nodes["x"].to_pylist(), np.float32)
    changed = nodes | {
        "label": np.where(hidden, 77, nodes["label"]),
        "x": list(np.where(hidden[:, None], x + 9, x)),
    }
    more = {
        "src": np.append(edges["src"], nodes["id"][hidden]),
        "dst": np.append(edges["dst"], nodes["id"][: hidden.sum()]),
    }
    settings = {"train.objective": objective, "train.inductive": True, "nodes.node.features": ["x"] * features}
    first = weights(make_job(tmp_path / "a", nodes, edges), settings)
    assert_close(first, weights(make_job(tmp_path / "b", changed, more), settings), atol=0, rtol=0)
    if objective == "supervised":  # without induction the change does show
        settings["train.inductive"] = False
        assert not first["head.weight"].equal(
            weights(make_job(tmp_path / "b", changed, more), settings)["head.weight"]
        )


def test_test_labels_change_no_weight(tmp_path, job, tables):
    nodes, edges = tables
    changed = nodes | {"label": np.where(nodes["split"] == "test", 77, nodes["label"])}
    assert_close(weights(job), weights(make_job(tmp_path / "b", changed, edges)), atol=0, rtol=0)


def test_features_of_any_scale_give_the_same_model(tmp_path, job, tables):
    x = np.array(tables[0]["x"].to_pylist()) * [1e-12, 1e30, 1, 1, 1, 1] + [0, 0, 1e9, 0, 0, 0]
    scaled = make_job(tmp_path / "scaled", tables[0] | {"x": list(x)}, tables[1])
    shardsage.run(job), shardsage.run(scaled)
    np.testing.assert_allclose(vectors(scaled), vectors(job), atol=0.01)


@pytest.mark.parametrize(
    ("relations", "edges", "fanout"), [(1, 3000, 10), (4, 3000, 2), (4, 300, 10), (12, 3000, 1)]
)
def test_many_dense_relations_share_a_seeds_neighbours(tmp_path, monkeypatch, relations, edges, fanout):
    job = make_job(tmp_path, *random_tables(edges=edges), model={"fanouts": None, "typed": True})
    job["edges"] = {f"r{index}": job["edges"]["link"] for index in range(relations)}
    assert training_plan(job)[0].config.architecture.fanouts == [10, 25]
    monkeypatch.setattr(defaults, "_MAX_BATCH", 1)
    assert training_plan(job)[0].config.architecture.fanouts == [fanout, 25]
