"""Label tables: what their questions learn from, and what they never see."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from hypothesis import given, settings
from hypothesis import strategies as st
from shardsage import JobError
from shardsage.tasks.labels import subtask
from shardsage.tasks.labels.calibration import platt
from sklearn import metrics

from tests.graphs import make_job, model_card, published, write
from tests.payments import ACCOUNTS, WITH_AGE, payments, payments_job, predictions
from tests.train.test_loop import interrupt


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Dated pairs, and the accounts' own dated label."""
    job = payments_job(tmp_path_factory.mktemp("trained"), *payments())
    job["nodes"]["account"] |= {"label": "tier", **WITH_AGE}
    return job, shardsage.run(job)


def test_dated_pairs_are_split_by_time_and_scored_by_their_published_rows(trained):
    job, result = trained
    scores, truth = result["evaluate"]["labels"]["fraud"], payments()[1]["fraud"]
    newest = slice(-scores["test"]["of"], None)
    assert scores["test"]["of"] == scores["val"]["of"] == 90
    chances = predictions(job)["probability"].to_numpy()
    assert scores["test"]["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth[newest], chances[newest]))
    assert scores["test"]["roc_auc"] > max(0.95, scores["features_only"]["test"]["roc_auc"])
    assert result["train"]["validation"]["fraud/average_precision"] == pytest.approx(
        scores["val"]["average_precision"]
    )


def test_a_types_own_label_is_published_as_predictions_too(trained):
    job, _ = trained
    rows = predictions(job, "account", by="id")
    assert rows.column_names == ["id", "timestamp", "prediction", "score", "probability"]
    assert rows["timestamp"].equals(pa.chunked_array([np.arange(ACCOUNTS)]))
    assert (
        rows.drop_columns("timestamp").to_pydict()
        == published(job, "account").drop_columns("embedding").to_pydict()
    )


@settings(max_examples=4)
@given(now=st.integers(20, 500), seed=st.integers(1, 100))
def test_nothing_from_a_questions_time_on_changes_its_answer(trained, now, seed):
    (accounts, paid), rng = payments(), np.random.default_rng(seed)
    asked = {name: column[paid["time"] <= now] for name, column in paid.items()}
    others = payments(seed=seed)[1] | {"time": now + rng.integers(3, size=900), "ref": 1000 + np.arange(900)}
    others["payer"] = np.where(rng.random(900) < 0.1, "new", others["payer"])
    past = {name: np.append(column[paid["time"] < now], others[name]) for name, column in paid.items()}
    asked = {name: np.append(column, others[name][:50]) for name, column in asked.items()}
    asked["fraud"] = rng.random(len(asked["ref"])) < 0.5
    changed = accounts | {"x": np.where(accounts["opened"] >= now, 9.0, accounts["x"])}
    changed["tier"] = np.where(accounts["opened"] >= now, rng.permutation(accounts["tier"]), accounts["tier"])
    newcomer = {"id": "new", "x": 5.0, "opened": now, "tier": "gold"}
    changed = {name: np.append(column, newcomer[name]) for name, column in changed.items()}
    with tempfile.TemporaryDirectory() as folder:
        job = payments_job(Path(folder), changed, past, asked)
        job["nodes"]["account"] |= WITH_AGE
        shardsage.embed(job, {"graph.shards": 3}, model=trained[0]["workdir"])
        for name, by, count in (
            ("fraud", "ref", (paid["time"] <= now).sum()),
            ("account", "id", min(now, ACCOUNTS)),
        ):
            ours, theirs = (predictions(own, name, by=by)["probability"][:count] for own in (job, trained[0]))
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_nothing_after_the_last_question_changes_what_is_learned(tmp_path):
    (accounts, paid), found = payments(300), []
    asked = {name: column[:200] for name, column in paid.items()}
    accounts["opened"] = np.where(accounts["opened"] < 50, 0, 240)
    for shift in (0, 9):
        nodes = accounts | {"x": accounts["x"] + shift * (accounts["opened"] > 0)}
        edges = paid | {"amount": paid["amount"] + shift * (paid["time"] >= 200)}
        edges["time"] = paid["time"] + shift * (paid["time"] >= 200)
        job = payments_job(tmp_path / str(shift), nodes, edges, asked)
        shardsage.train(job, {"train.max_steps": 2}), shardsage.embed(job)
        found.append(predictions(job)["probability"])
    np.testing.assert_allclose(*found, atol=1e-6)


def test_an_undated_pair_cannot_read_its_label_off_its_own_edge(tmp_path):
    rng = np.random.default_rng(0)
    edges = {"src": np.arange(600), "dst": 600 + np.arange(600) // 2, "stars": rng.integers(2, size=600)}
    job = make_job(tmp_path, None, edges, train={"epochs": 5, "learning_rate": 0.02})
    job["edges"]["link"]["features"] = ["stars"]
    job["labels"] = {"liked": {"path": job["edges"]["link"]["path"], "src": "src", "label": "stars"}}
    assert shardsage.run(job)["evaluate"]["test"]["roc_auc"] < 0.7
    before = predictions(job, "liked", by="src")["probability"].to_numpy()
    write(
        tmp_path / "edges.parquet",
        edges | {"stars": np.where(edges["src"] % 2, edges["stars"], 1 - edges["stars"])},
    )
    shardsage.embed(job, {"publish.max_drift": 2})
    after = predictions(job, "liked", by="src")["probability"].to_numpy()
    np.testing.assert_allclose(after[::2], before[::2], atol=1e-6)
    assert np.abs(after[1::2] - before[1::2]).max() > 1e-5  # the other rating of the same item is fair to see


def test_an_undated_pair_cannot_tell_from_degrees_whether_it_has_an_edge(tmp_path):
    src, dst = np.random.default_rng(0).integers(1500, size=(2, 2000))
    asked = {"src": src, "dst": dst, "label": np.arange(2000) < 1000}
    job = make_job(tmp_path, {"id": range(1500)}, {"src": src[:1000], "dst": dst[:1000]})
    job["labels"] = {"linked": {"path": write(tmp_path / "asked.parquet", asked), "src": "src"}}
    done = shardsage.train(job, {"train.learning_rate": 0.02, "model.dropout": 0})["train"]
    assert done["validation"]["average_precision"] < 0.65


def test_several_tables_of_every_kind_of_label_train_together(tmp_path, tables):
    nodes, edges = tables
    label, shift = nodes.pop("label"), np.random.default_rng(0).normal(size=300)
    asked = {"who": nodes["id"], "kind": pa.array(label, mask=np.arange(300) < 30), "shift": shift}
    asked |= {"tags": [["a"], ["a", "b"], []] * 100, "price": 50 + 10 * label + 20 * shift}
    job = make_job(tmp_path, nodes, edges, model={"dropout": 0}, train={"epochs": 15, "learning_rate": 0.02})
    entry = {"path": write(tmp_path / "asked.parquet", asked), "id": "who"}
    job["labels"] = {name: entry | {"label": name} for name in ("kind", "tags", "price")}
    job["labels"]["price"]["features"] = ["shift"]
    scores = {name: own["test"] for name, own in shardsage.run(job)["evaluate"]["labels"].items()}
    assert min(scores["kind"]["accuracy"], scores["tags"]["micro_f1"]) > 0.75 and scores["price"]["rmse"] < 9
    order = np.argsort(nodes["id"])
    assert (predictions(job, "kind", by="id")["prediction"].to_numpy() == label[order])[order < 30].mean() > 0.7
    assert (
        np.abs(predictions(job, "price", by="id")["prediction"].to_numpy() - asked["price"][order]).mean() < 6
    )
    assert published(job).column_names == ["id", "embedding"]


def test_a_rare_label_is_learned_from_thinned_epochs_and_its_probability_is_calibrated(tmp_path):
    rng, count = np.random.default_rng(0), 120_000
    who, amount, risk = rng.integers(200, size=count), rng.normal(size=count), rng.normal(size=200)
    chance = 1 / (1 + np.exp(7.7 - 1.5 * amount - 1.5 * risk[who]))
    split = np.array(["train", "train", "val", "test"])[np.arange(count) % 4]
    asked = {
        "id": who,
        "amount": amount,
        "label": rng.random(count) < chance,
        "split": split,
        "ref": range(count),
    }
    job = make_job(tmp_path, {"id": range(200), "x": risk}, {"src": [0], "dst": [1]})
    job["labels"] = {"fraud": {"path": write(tmp_path / "asked.parquet", asked), "split": "split"}}
    job["labels"]["fraud"] |= {"features": ["amount"], "keep": ["ref"]}
    done = shardsage.train(job, {"train": {"precision": "fp32", "epochs": 25}})["train"]
    shardsage.embed(job)
    assert chance.mean() < 0.005 and done["examples"] < done["epochs"] * count / 10
    truth, best, found = (
        own[3::4] for own in (asked["label"], chance, predictions(job)["probability"].to_numpy())
    )
    assert metrics.roc_auc_score(truth, found) > metrics.roc_auc_score(truth, best) - 0.02
    assert found.mean() == pytest.approx(best.mean(), rel=0.2)
    bins = np.array_split(np.argsort(found), 20)
    assert np.mean([abs(found[rows].mean() - best[rows].mean()) for rows in bins]) < 0.25 * best.mean()


@pytest.mark.parametrize(("rare", "rate"), [(7, 0.001), (100, 0.01)])
def test_a_rare_labels_base_rate_is_that_of_training_unless_validation_clearly_differs(rare, rate):
    truth = np.arange(10_000) < rare
    factor, offset = platt(np.full(len(truth), -6), truth, np.ones(len(truth)), usual=np.log(0.001))
    assert np.exp(offset - 6 * factor) == pytest.approx(rate, rel=0.25)


def test_retraining_turns_the_vectors_but_no_answer(tmp_path, trained):
    job, found = trained[0] | {"workdir": shutil.copytree(trained[0]["workdir"], tmp_path / "out")}, []
    for keep in (True, False):
        settings = {"seed": 1, "train": {"max_steps": 2, "promotion_margin": None, "keep_space": keep}}
        shardsage.train(job, settings), shardsage.embed(job, settings)
        assert bool(model_card(job).rotated_onto) == keep
        found.append(
            [*predictions(job)["probability"].to_numpy(), *published(job, "account")["probability"].to_numpy()]
        )
    np.testing.assert_allclose(*found, atol=1e-5)


def test_thinned_epochs_resume_exactly_and_do_not_depend_on_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(subtask, "_FEWEST_COMMON", 0)
    (accounts, paid), found = payments(400), []
    paid["fraud"] = paid["ref"] % 40 == 0
    settings = {"train": {"batch_size": 16, "epochs": 3, "checkpoint_seconds": 0}, "model.dropout": 0.1}
    for name, shards in (("whole", 2), ("resumed", 2), ("cut", 5)):
        job = payments_job(tmp_path / name, accounts, paid) | {"graph": {"shards": shards}}
        if name == "resumed":
            interrupt(job, settings, monkeypatch, at_step=25)
        done = shardsage.train(job, settings)["train"]
        assert done["examples"] < 3 * 320 and bool(done["resumed_at_step"]) == (name == "resumed")
        shardsage.embed(job)
        found.append(predictions(job)["probability"])
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_allclose(found[0], found[2], atol=1e-5)


def test_the_gate_reads_each_models_rows_with_its_own_encoders(tmp_path):
    accounts, paid = payments()
    job = payments_job(tmp_path, accounts, paid)
    job["labels"]["fraud"]["features"] = ["amount", "channel"]
    shardsage.train(job)
    later = payments(1100)[1]
    later["channel"] = np.where(later["ref"] % 9, later["channel"], "cash")
    write(
        tmp_path / "paid.parquet",
        later | {"fraud": np.where(later["ref"] < 880, later["ref"] % 3 == 0, later["fraud"])},
    )
    entry = shardsage.train(job)["train"]
    assert not entry["current"] and entry["verdict"]["score_to_match"] > 0.9
    assert model_card(job).labels[0].features["channel"].vocabulary == ["card", "wire"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"fraud": [None] * 20}, "null in all 20 rows"),
        ({"fraud": np.arange(20) > 17}, "the same label.* the oldest four fifths"),
        ({"amount": [None] * 20}, "'amount' is null in every row"),
    ],
)
def test_a_table_with_nothing_to_learn_from_says_why(tmp_path, columns, message):
    accounts, paid = payments(20)
    with pytest.raises(JobError, match=message):
        shardsage.train(payments_job(tmp_path, accounts, paid, paid | columns))


def test_a_model_that_would_see_the_future_or_has_no_head_answers_nothing(tmp_path):
    job = payments_job(tmp_path, *payments(100))
    shardsage.train(job, {"labels.fraud.timestamp": None, "train.max_steps": 1})
    with pytest.raises(JobError, match=r"not trained on labels\.fraud with these node types and a timestamp"):
        shardsage.embed(job)
    assert not shardsage.train(job, {"train.warm_start": True, "train.max_steps": 1})["train"]["parent"]
    with pytest.raises(JobError, match=r"not trained on labels\.more"):
        shardsage.embed(job, {"labels.more": job["labels"]["fraud"]})
