from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shardsage
import torch
from safetensors.torch import load_file
from shardsage import JobError
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.sampling.splits import node_splits
from shardsage.store.snapshot import Split
from shardsage.train import plan as planning
from shardsage.train import validation
from shardsage.train.loop import Trainer, learning_rate
from shardsage.train.process_group import ProcessGroup
from torch.testing import assert_close

from tests.graphs import (
    make_job,
    model_card,
    model_folder,
    node_numbers,
    open_store,
    published,
    random_tables,
    training_plan,
    vectors,
)

pytestmark = pytest.mark.usefixtures("inline")

LONGER = {"train.epochs": 30, "train.learning_rate": 0.01, "model.dropout": 0}


def weights(job, overrides=()):
    shardsage.train(job, overrides)
    return load_file(model_folder(job) / "weights.safetensors")


def test_the_graph_beats_features_alone_and_training_agrees_with_the_published_rows(job, tables):
    result = shardsage.run(job, LONGER)
    scores = result["evaluate"]
    assert scores["test"]["accuracy"] > scores["features_only"]["test"]["accuracy"] + 0.1
    history = [epoch.validation["accuracy"] for epoch in model_card(job).history]
    nodes = pa.table(tables[0]).sort_by("id")
    right = (published(job)["prediction"].to_numpy() == nodes["label"].to_numpy())[
        nodes["split"].to_numpy() == "val"
    ]
    assert (
        result["train"]["validation"]["accuracy"] == max(history) == scores["val"]["accuracy"] == right.mean()
    )


@pytest.mark.parametrize("objective", ["supervised", "unsupervised", "joint"])
def test_the_same_job_gives_the_same_rows_however_it_is_cut(tmp_path, tables, objective):
    rows = []
    for i, (shards, seed) in enumerate([(3, 0), (3, 0), (8, 0), (3, 1)]):
        job = make_job(tmp_path / str(i), *tables, graph={"shards": shards}, train={"objective": objective})
        shardsage.run(job, {"seed": seed})
        rows.append(vectors(job))
    np.testing.assert_array_equal(rows[0], rows[1])
    np.testing.assert_allclose(rows[0], rows[2], atol=1e-5)
    assert not np.allclose(rows[0], rows[3], atol=0.01)


@pytest.mark.parametrize("workers", [1, 7, 100])
def test_an_epoch_uses_every_seed_once(job, workers):
    plan, store = training_plan(job)
    trainer, steps = Trainer(plan, store.reader()), range(plan.steps_per_epoch)
    shares = [
        trainer.objective.prepare(trainer.reader, ProcessGroup(r, workers), s)
        for s in steps
        for r in range(workers)
    ]
    expected = np.concatenate([plan.labelled.table.read(part)["node"] for part in store.layout.parts])
    assert sorted(np.concatenate([step.draws[0].seeds for step in shares])) == sorted(expected)


@pytest.mark.parametrize("aggregator", ["mean", "gcn"])
def test_averaging_the_outer_hop_at_its_owner_changes_nothing(job, aggregator):
    plan, store = training_plan(job, {"model.aggregator": aggregator, "model.dropout": 0})
    network, seeds = Trainer(plan, store.reader()).network, np.array(list(node_numbers(store).values())[:50])
    results = []
    for average in (True, False):
        out = network(
            Sampler(plan.training[0].hops, StoredFeatures(plan.training[0].inputs, np.float32), average).batch(
                store.reader(), seeds
            )
        )
        results.append((out, torch.autograd.grad(out[:, 0].sum(), list(network.layers.parameters()))))
    assert_close(*results)


def test_a_long_run_on_a_large_graph_averages_coarse_inputs(tmp_path, monkeypatch):
    job = make_job(tmp_path, *random_tables(features=40))
    settings = {"train.precision": "auto", "train.epochs": 20}
    assert not training_plan(job, settings)[0].coarse
    monkeypatch.setattr(planning, "_CACHED_VALUES", 0)
    assert not training_plan(job, settings | {"train.precision": "fp32"})[0].coarse
    plan, store = training_plan(job, settings)
    view, seeds = plan.training[0], np.array(list(node_numbers(store).values()))
    exact, coarse = (
        Sampler(view.hops, StoredFeatures(view.inputs, np.float32, column), True).batch(store.reader(), seeds)
        for column in (None, plan.coarse)
    )
    np.testing.assert_array_equal(coarse.inputs, exact.inputs)
    assert 0 < np.linalg.norm(coarse.outer_mean - exact.outer_mean) < 0.02 * np.linalg.norm(exact.outer_mean)
    assert shardsage.run(job, settings)["evaluate"]["test"]["accuracy"] > 0.8


def test_an_lstm_reads_a_new_order_at_each_step(job):
    plan, store = training_plan(job, {"model.aggregator": "lstm", "model.fanouts": [100]})
    sampler, seeds = (
        Sampler(plan.training[0].hops, StoredFeatures(plan.training[0].inputs, np.float32), False),
        np.arange(5),
    )
    first, second = (
        batch.keys[batch.blocks[0].nodes] for batch in (sampler.batch(store.reader(), seeds, s) for s in (0, 1))
    )
    assert sorted(first) == sorted(second)
    assert first.tolist() != second.tolist()


def interrupt(job, overrides, monkeypatch, at_step):
    update = Trainer._update

    def failing(self, step):
        if self.state.position.step == at_step:
            raise KeyboardInterrupt
        update(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_update", failing)
        with pytest.raises(KeyboardInterrupt):
            shardsage.train(job, overrides)


RESUMABLE = {"train.batch_size": 4, "train.checkpoint_seconds": 0, "train.objective": "joint"}


@pytest.mark.parametrize(("damage", "resumed_at"), [(False, 40), (True, 20)])
def test_training_resumes_exactly_from_the_last_whole_checkpoint(
    tmp_path, tables, monkeypatch, damage, resumed_at
):
    eval_mode, job = make_job(tmp_path / "eval_mode", *tables), make_job(tmp_path, *tables)
    interrupt(job, RESUMABLE, monkeypatch, 41)
    if damage:
        newest = max(Path(job["workdir"]).glob("_checkpoints/*/*.safetensors"))
        newest.write_bytes(newest.read_bytes()[:1000])
    assert shardsage.train(job, RESUMABLE)["train"]["resumed_at_step"] == resumed_at
    assert_close(weights(job, RESUMABLE), weights(eval_mode, RESUMABLE), atol=0, rtol=0)
    assert model_card(job).history == model_card(eval_mode).history


def test_changed_settings_never_resume_stale_work(job, monkeypatch):
    interrupt(job, RESUMABLE, monkeypatch, 41)
    assert shardsage.train(job, RESUMABLE | {"train.learning_rate": 0.1})["train"]["resumed_at_step"] == 0


def test_an_error_in_the_background_stops_training(job, monkeypatch):
    batch = Sampler.batch
    monkeypatch.setattr(
        Sampler, "batch", lambda self, r, s, step, *_: batch(self, r, s, step) if step < 3 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        shardsage.train(job)


def test_patience_stops_early_and_null_never_does(job):
    impatient = shardsage.train(job, LONGER | {"train.patience": 2})["train"]
    assert impatient["epochs"] == impatient["best_epoch"] + 2 < 30
    assert shardsage.train(job, LONGER | {"train.patience": None})["train"]["epochs"] == 30


def test_the_rate_warms_up_and_decays(job):
    train_config = training_plan(job, {"train.learning_rate": 1, "train.warmup": 0.1})[0].config.train
    rates = [learning_rate(train_config, step, 100) for step in range(100)]
    assert rates[:11] == pytest.approx([*np.arange(1, 11) / 10, 1])
    assert rates[10:] == sorted(rates[10:], reverse=True)
    assert rates[-1] < 0.02


def test_validation_on_a_graph_too_large_for_it_says_what_it_did(job, monkeypatch):
    monkeypatch.setattr("shardsage.nn.card._BATCH_EDGES", 10)
    monkeypatch.setattr(validation, "MIN_NODES", 8)
    facts = shardsage.train(job)["train"]["validation"]
    assert (facts["nodes"], facts["exact"]) == (8, False)
    assert facts["of"] > 8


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


def splits_by_id(job):
    store = open_store(job)
    numbers = np.array(list(node_numbers(store).values()))
    return store.reader().gather(node_splits(store, 0, inductive=False), numbers)


@pytest.mark.parametrize(
    "as_time",
    [
        lambda days: days,
        lambda days: days.astype("datetime64[D]"),
        lambda days: days.astype("datetime64[D]").astype(str),
    ],
)
def test_without_a_split_the_newest_nodes_are_held_out(tmp_path, as_time):
    nodes = {"id": range(100), "label": [0, 1] * 50, "timestamp": as_time(np.arange(100))}
    splits = splits_by_id(make_job(tmp_path, nodes, {"src": [0], "dst": [1]}))
    assert splits.tolist() == [Split.TRAIN] * 80 + [Split.VAL] * 10 + [Split.TEST] * 10


def test_without_a_time_the_split_follows_the_id(tmp_path):
    few, many = (
        splits_by_id(
            make_job(tmp_path / str(n), {"id": range(n), "label": [0, 1] * (n // 2)}, {"src": [0], "dst": [1]})
        )
        for n in (1000, 4000)
    )
    assert (few == many[:1000]).all()
    assert np.bincount(many)[1:] / 4000 == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


def test_string_labels_and_nulls(tmp_path, tables):
    names = np.array(["cat", "dog", "eel"])[tables[0]["label"]]
    job = make_job(tmp_path, tables[0] | {"label": pa.array(names, mask=np.arange(300) % 7 == 0)}, tables[1])
    result = shardsage.run(job, LONGER)
    assert result["train"]["examples"] < result["train"]["epochs"] * (tables[0]["split"] == "train").sum()
    assert (published(job)["prediction"].to_numpy() == names[np.argsort(tables[0]["id"])]).mean() > 0.8
    assert 1 / 3 <= published(job)["score"].to_numpy().min() <= published(job)["score"].to_numpy().max() <= 1


@pytest.mark.parametrize(
    "forms", [[["a"], ["a", "b"], []], [[1, 0], [1, 1], [0, 0]]], ids=["values", "indicators"]
)
def test_several_labels(tmp_path, tables, forms):
    labels = [forms[label] for label in tables[0]["label"]]
    job = make_job(tmp_path, tables[0] | {"label": labels}, tables[1])
    scores = shardsage.run(job, LONGER)["evaluate"]["test"]
    assert min(scores["micro_f1"], scores["macro_f1"], scores["roc_auc"]) > 0.8
    predicted = published(job)["prediction"].to_pylist()
    assert np.mean([p == labels[i] for p, i in zip(predicted, np.argsort(tables[0]["id"]), strict=True)]) > 0.8


def test_regression_is_in_the_labels_own_unit(tmp_path, tables):
    prices = 1e6 + 100.5 * tables[0]["label"]
    job = make_job(tmp_path, tables[0] | {"label": prices}, tables[1])
    rmse = shardsage.run(job, LONGER)["evaluate"]["test"]["rmse"]
    order = np.argsort(tables[0]["id"])
    errors = (published(job)["prediction"].to_numpy() - prices[order])[tables[0]["split"][order] == "test"]
    assert rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert rmse < 0.7 * prices.std()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": [1] * 300}, "the same label"),
        ({"split": ["test"] * 300}, "no node of the train split has a label"),
    ],
)
def test_labels_that_teach_nothing_are_refused(tmp_path, tables, change, message):
    with pytest.raises(JobError, match=message):
        shardsage.train(make_job(tmp_path, tables[0] | change, tables[1]))


def test_features_of_any_scale_give_the_same_model(tmp_path, job, tables):
    x = np.array(tables[0]["x"].to_pylist()) * [1e-12, 1e30, 1, 1, 1, 1] + [0, 0, 1e9, 0, 0, 0]
    scaled = make_job(tmp_path / "scaled", tables[0] | {"x": list(x)}, tables[1])
    shardsage.run(job), shardsage.run(scaled)
    np.testing.assert_allclose(vectors(scaled), vectors(job), atol=0.01)


def test_embeddings_learned_without_labels_hold_the_classes(job):
    scores = shardsage.run(job, LONGER | {"train.objective": "unsupervised"})["evaluate"]
    assert scores["method"] == "probe"
    assert scores["test"]["accuracy"] > scores["features_only"]["test"]["accuracy"] + 0.1


def test_a_bare_edge_list_is_enough(tmp_path):
    cliques = [(100 * size + i, 100 * size + j) for size in range(3, 12) for i in range(size) for j in range(i)]
    job = make_job(tmp_path, None, dict(zip(("src", "dst"), zip(*cliques, strict=True), strict=True)))
    scores = shardsage.run(job, LONGER)["evaluate"]
    assert published(job).column_names == ["id", "embedding"]
    assert scores["edges"]["roc_auc"] > 0.85


def test_a_pool_model_learns_clustering_coefficients(tmp_path):
    """Theorem 1 of the GraphSAGE paper: it can, if nodes have distinct features."""
    rng, size, graphs = np.random.default_rng(0), 10, 300
    upper = np.triu(rng.random((graphs, size, size)) < rng.uniform(0.15, 0.9, (graphs, 1, 1)), 1)
    adjacency = (upper | upper.transpose(0, 2, 1)).astype(float)
    degrees, triangles = adjacency.sum(2), np.einsum("gij,gjk,gki->gi", adjacency, adjacency, adjacency)
    coefficients = (triangles / np.maximum(degrees * (degrees - 1), 1)).ravel()
    graph, src, dst = np.nonzero(upper)
    nodes = {"id": range(graphs * size), "x": list(np.tile(np.eye(size), (graphs, 1))), "label": coefficients}
    nodes["split"] = np.repeat(["train"] * 240 + ["val"] * 30 + ["test"] * 30, size)
    model = {"aggregator": "pool", "fanouts": [size, size], "dim": 32, "dropout": 0}
    job = make_job(tmp_path, nodes, {"src": graph * size + src, "dst": graph * size + dst}, model=model)
    rmse = shardsage.run(job, {"train.epochs": 15, "train.inductive": True})["evaluate"]["test"]["rmse"]
    assert rmse < 0.8 * coefficients[nodes["split"] == "test"].std()


def test_bf16_trains_as_well(tmp_path):
    job = make_job(tmp_path, *random_tables(), train={"precision": "bf16"})
    result = shardsage.run(job, LONGER | {"model.layer_norm": True, "model.dropout": 0.1})
    assert result["train"]["precision"] == "bf16"
    assert result["evaluate"]["test"]["accuracy"] > 0.8


@pytest.mark.parametrize(("offset", "smoothness"), [(3, 1), (1, 0)], ids=["alike", "unlike"])
def test_few_labels_lean_on_neighbours_only_if_those_share_their_class(tmp_path, offset, smoothness):
    nodes = {"id": range(60), "label": np.arange(60) % 3, "split": ["train"] * 60}
    job = make_job(tmp_path, nodes, {"src": np.arange(60), "dst": (np.arange(60) + offset) % 60})
    assert training_plan(job)[0].config.train.smoothness == smoothness


def test_a_graph_without_edges_still_trains_on_features(tmp_path, tables):
    job = make_job(tmp_path, tables[0], {name: column[:0] for name, column in tables[1].items()})
    assert shardsage.run(job, LONGER)["evaluate"]["test"]["accuracy"] > 0.5
    with pytest.raises(JobError, match="needs edges"):
        shardsage.train(job, {"train.objective": "unsupervised"})
