"""Which epoch is kept, and which model becomes CURRENT."""

import numpy as np
import pytest
import shardsage
from shardsage import JobError

from tests.graphs import make_job, make_link_job, model_card, model_folder, ratings, write

COUNT = 6000
SPLITS = np.array(["train", "val"])[np.arange(COUNT) % 2]
UNTRAINED = {"train.max_steps": 1, "train.learning_rate": 1e-9, "train.id_learning_rate": 1e-9}


def weak_labels(form):
    """Labels that one feature tells a little about: too little to move accuracy, or RMSE by 5%."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(COUNT, 12))
    rare = (rng.random(COUNT) < 1 / (1 + np.exp(3.5 - x[:, 0]))).astype(int)
    labels = {
        "rare": rare,
        "rare and lesser": np.where(rare, "fraud", "ok"),
        "rare among three": np.where(rare, 2, rng.random(COUNT) < 0.05),
        "several": np.stack([rare, rng.random(COUNT) < 0.02], axis=1),
        "quantity": 0.25 * x[:, 0] + rng.normal(size=COUNT),
    }[form]
    return {"id": range(COUNT), "x": list(x), "label": labels, "split": SPLITS}


def job_on(folder, nodes):
    model, train = {"fanouts": [1], "dropout": 0}, {"epochs": 5, "batch_size": 256, "learning_rate": 0.02}
    return make_job(
        folder, nodes | {"label": list(nodes["label"])}, {"src": [0], "dst": [1]}, model=model, train=train
    )


@pytest.mark.parametrize("form", ["rare", "rare and lesser", "rare among three", "several", "quantity"])
def test_a_model_of_shuffled_labels_is_turned_down(tmp_path, form):
    nodes = weak_labels(form)
    shardsage.train(job_on(tmp_path, nodes))
    nodes["label"][::2] = np.random.default_rng(1).permutation(nodes["label"][::2])
    assert not shardsage.train(job_on(tmp_path, nodes))["train"]["current"]


def test_equally_good_models_pass_though_their_scores_differ_by_more_than_the_margin(tmp_path):
    job = job_on(tmp_path, {name: column[:1500] for name, column in weak_labels("rare").items()})
    entries = [shardsage.train(job, {"seed": seed, "train.epochs": 12})["train"] for seed in range(6)]
    assert all(entry["current"] for entry in entries)
    assert any(e["verdict"]["score"] < 0.95 * e["verdict"]["score_to_match"] for e in entries[1:])


def test_with_a_rare_class_the_epoch_of_the_least_loss_is_kept(tmp_path):
    job = job_on(tmp_path, weak_labels("rare"))
    kept = shardsage.train(job, {"train.epochs": 12})["train"]["validation"]
    history = [epoch.validation for epoch in model_card(job).history]
    assert kept["loss"] == min(scores["loss"] for scores in history)
    assert np.ptp([scores["accuracy"] for scores in history[1:]]) < 0.005  # which could not have told


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"seed": 1},
        {"model.dim": 8, "model.fanouts": [2], "model.kind": "pinsage", "model.aggregator": "meanpool"},
        {"edges.link.directed": True},
    ],
)
def test_a_failed_experiment_publishes_nothing_and_names_the_override(tmp_path, other):
    job = make_link_job(tmp_path, *ratings(), train={"epochs": 6})
    good = shardsage.run(job)["embed"]
    with pytest.raises(JobError, match=r"Nothing was published.*train\.promotion_margin=null"):
        shardsage.run(job, UNTRAINED | other)
    assert model_folder(job).name == good["model"]
    assert shardsage.status(job)["embed"]["run"] == good["run"]
    forced = shardsage.run(job, UNTRAINED | other | {"train.promotion_margin": None})
    assert forced["embed"]["model"] == model_folder(job).name != good["model"]


@pytest.mark.parametrize("objective", ["supervised", "joint", "unsupervised"])
def test_without_validation_rows_an_untrained_model_is_still_turned_down(tmp_path, tables, objective):
    nodes = tables[0] | {"split": np.where(tables[0]["split"] == "val", "test", tables[0]["split"])}
    job = make_job(
        tmp_path, nodes, tables[1], train={"epochs": 15, "learning_rate": 0.02, "objective": objective}
    )
    shardsage.train(job, {"model.dropout": 0})
    assert not shardsage.train(job, UNTRAINED)["train"]["current"]
    assert shardsage.train(job, {"model.dropout": 0.1})["train"]["current"]


def test_a_model_gains_nothing_from_having_learned_the_new_validation_rows(tmp_path):
    """Under another seed, most of them were its training rows."""
    rng = np.random.default_rng(0)
    nodes = {"id": range(1500), "x": list(rng.normal(size=(1500, 400))), "label": rng.integers(4, size=1500)}
    job = job_on(tmp_path, nodes)
    shardsage.train(job, {"model.input_dropout": 0})
    entry = shardsage.train(job, {"model.input_dropout": 0, "seed": 1})["train"]
    assert entry["current"]
    assert entry["verdict"]["score_to_match"] < 0.65


def test_models_are_compared_across_a_new_class_and_a_new_scale(job, tables, tmp_path):
    job["train"] |= {"epochs": 15, "learning_rate": 0.02}
    nodes, one = tables[0], np.arange(300) == np.argmax(tables[0]["split"] == "train")
    for labels, added in ((nodes["label"], -1), (nodes["label"] + 0.5, 30)):
        write(tmp_path / "nodes.parquet", nodes | {"label": labels})
        before = shardsage.run(job, {"model.dropout": 0})["evaluate"]["val"] | {"roc_auc": 0.97}
        write(tmp_path / "nodes.parquet", nodes | {"label": np.where(one, added, labels)})
        verdict = shardsage.train(job, UNTRAINED)["train"]["verdict"]
        assert verdict["score_to_match"] == pytest.approx(before[verdict["metric"]], abs=0.03)
        assert model_card(job).train.max_steps is None


def test_a_model_with_other_features_is_held_to_the_recorded_score(tmp_path, tables):
    job = make_job(tmp_path, tables[0] | {"y": np.ones(300)}, tables[1], train={"epochs": 15})
    good = shardsage.train(job)["train"]["validation"]["accuracy"]
    entry = shardsage.train(job, {"nodes.node.features": ["y"]})["train"]
    assert (entry["current"], entry["verdict"]["score_to_match"]) == (False, good)
    assert shardsage.train(job, {"nodes.node.features": ["x", "y"]})["train"]["current"]


def test_a_model_of_another_objective_takes_over_unjudged(job):
    shardsage.train(job)
    entry = shardsage.train(job, {"train.objective": "unsupervised"})["train"]
    assert entry["current"]
    assert "verdict" not in entry


@pytest.mark.parametrize("verb", [shardsage.run, shardsage.train])
def test_a_backfills_model_does_not_become_current(tmp_path, verb):
    films, log = ratings()
    job = make_link_job(tmp_path, films, log, train={"promotion_margin": None})
    job["edges"]["link"]["path"] = str(tmp_path / "{run_id}.parquet")
    for day in (1, 2, 3, 4):
        write(tmp_path / f"2027-01-0{day}.parquet", {name: own[: 1100 + 10 * day] for name, own in log.items()})
    current = verb(job, run_id="2027-01-02")["train"]["model"]
    backfill = verb(job, run_id="2027-01-01")
    assert "backfill" in backfill["train"]["reason"]
    assert verb is shardsage.train or backfill["embed"]["model"] == backfill["train"]["model"] != current
    assert shardsage.embed(job, run_id="2027-01-03")["embed"]["model"] == current
    assert verb(job, run_id="2027-01-04")["train"]["current"]
