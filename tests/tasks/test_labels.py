import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.features.labels import Labels
from shardsage.nn.heads import Head

from tests.graphs import (
    make_job,
    model_card,
    published,
    training_plan,
    write,
)

LONGER = {"train.epochs": 30, "train.learning_rate": 0.01, "model.dropout": 0}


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
    settings = {"train.epochs": 8, "train.learning_rate": 0.01, "train.inductive": True}
    rmse = shardsage.run(job, settings)["evaluate"]["test"]["rmse"]
    assert rmse < 0.8 * coefficients[nodes["split"] == "test"].std()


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


def rare_labels(tables, positive=True, negative=False):
    """A tenth of the nodes of one class, so that none is likelier to have the label than not."""
    rare = (tables[0]["label"] == 0) & (np.arange(300) % 10 < 3)
    return tables[0] | {"label": np.where(rare, positive, negative)}


@pytest.mark.parametrize("values", [(True, False), (0, 1), ("spam", "ham")])
def test_two_classes_publish_the_probability_of_the_greater(tmp_path, tables, values):
    job = make_job(tmp_path, rare_labels(tables, *values), tables[1])
    shardsage.run(job)
    rows = published(job).to_pydict()
    expected = np.where(np.array(rows["prediction"]) == max(values), rows["score"], 1 - np.array(rows["score"]))
    np.testing.assert_allclose(rows["probability"], expected, atol=1e-6)


def test_since_a_run_without_probability_gives_every_row_one(tmp_path, tables, monkeypatch):
    job, decode = make_job(tmp_path, rare_labels(tables), tables[1]), Labels.decode
    with monkeypatch.context() as patch:
        patch.setattr(Labels, "decode", lambda *own: dict(list(decode(*own).items())[:2]))
        shardsage.run(job, run_id="old")
    assert "probability" not in published(job).column_names
    write(tmp_path / "edges.parquet", {name: column[1:] for name, column in tables[1].items()})
    shardsage.embed(job, run_id="since", since="old")
    patched = published(job)["probability"].to_numpy()
    shardsage.embed(job, run_id="full")
    np.testing.assert_allclose(patched, published(job)["probability"].to_numpy(), atol=1e-5)


@pytest.mark.parametrize("unit", [1e-200, 1e37])
def test_a_quantity_of_any_size_gives_the_same_model(tmp_path, tables, unit):
    scores = [
        shardsage.run(
            make_job(tmp_path / str(own), tables[0] | {"label": own * tables[0]["label"]}, tables[1]),
            {"nodes.node.task": "regression"},
        )["evaluate"]["test"]["rmse"]
        / own
        for own in (1.0, unit)
    ]
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)


def test_a_held_out_quantity_too_far_off_to_square_is_refused_by_name(tmp_path, tables):
    labels = np.where(tables[0]["split"] == "val", 1e30, tables[0]["label"] + 0.5)
    with pytest.raises(JobError, match=r"nodes\.node\.label holds 1e\+30"):
        shardsage.train(make_job(tmp_path, tables[0] | {"label": labels}, tables[1]))


@pytest.mark.parametrize("listed", [False, True])
def test_no_step_or_run_of_rows_holds_the_logits_of_many_nodes_for_many_classes(tmp_path, monkeypatch, listed):
    count, sizes, forward = 5000, [], Head.forward
    monkeypatch.setattr(
        Head, "forward", lambda self, rows, *rest: sizes.append(len(rows)) or forward(self, rows, *rest)
    )
    nodes = {
        "id": range(count),
        "label": [[i] if listed else i for i in range(count)],
        "split": ["train"] * count,
    }
    job = make_job(tmp_path, nodes, {"src": [0], "dst": [1]}, graph={"shards": 1})
    shardsage.train(job, {"train.batch_size": None, "train.max_steps": 1, "train.smoothness": 0})
    shardsage.embed(job, only=pa.table({"id": range(1000)}))
    assert max(sizes) * count <= 1 << 22
    assert sum(f.stat().st_size for f in tmp_path.glob("out/_cache/examples*/*")) < 100 * count


def test_a_model_is_evaluated_on_tables_with_no_training_labels_or_no_labels_at_all(job, tables, tmp_path):
    shardsage.run(job, {"train.max_steps": 1})
    write(tmp_path / "nodes.parquet", tables[0] | {"split": ["test"] * 300})
    shardsage.embed(job)
    assert shardsage.evaluate(job)["evaluate"]["test"]["nodes"] == (tables[0]["split"] == "test").sum()
    shardsage.embed(job, {"nodes.node.label": None})
    assert shardsage.evaluate(job, {"nodes.node.label": None})["evaluate"]["task"] == "neighbors"
