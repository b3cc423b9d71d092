"""The flat table of a label's questions, and the linear models and trees that are fitted on it."""

import numpy as np
import pytest
import shardsage
from shardsage.features.labels import Labels
from shardsage.features.questions import Asked
from shardsage.job import load_job
from shardsage.nn.card import Model
from shardsage.store.snapshot import Split
from shardsage.tasks.labels import aggregates, baselines
from shardsage.tasks.labels.aggregates import Aggregates, reading_relations
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from shardsage.tasks.labels.samples import Sample
from shardsage.tasks.labels.task import LabelTask
from shardsage.tasks.labels.trees import fit_trees
from sklearn.metrics import precision_recall_curve

from tests.graphs import make_job, model_folder, node_numbers, open_store, write
from tests.payments import payments, payments_job

UNTRAINED = {"train.max_steps": 1, "train.learning_rate": 1e-9}


def table_of(job, model, split=Split.TRAIN):
    """The questions of a split, and their rows."""
    task = LabelTask(load_job(job), open_store(job), model=Model.find(str(model)))
    subtask, store = task.subtasks[0], task.store
    config = reading_relations(task, dated=subtask.questions.is_dated)
    flat, asked = (
        Aggregates.of(store, config, task.view(split), subtask.labels.types),
        Sample.draw(task, subtask, split, 10_000).asked,
    )
    return store, asked, np.concatenate(list(flat.runs(store.reader(), asked)))


def has_column(table, wanted):
    """Up to the scale and the centre that an encoder chose."""
    varying = table[:, np.ptp(table, axis=0) > 0]
    return np.corrcoef(wanted, varying.T)[0, 1:].max() > 0.9995


@pytest.fixture(scope="module")
def paid(tmp_path_factory):
    accounts, log = payments()
    accounts["x"] = np.repeat(accounts["x"][::2], 2)  # or else it would tell the mules by heart
    job = payments_job(tmp_path_factory.mktemp("paid"), accounts, log)
    job["model"]["quantiles"] = 0
    return job, shardsage.run(job, UNTRAINED)["evaluate"]


def test_a_dated_row_has_the_aggregates_of_what_came_strictly_before(paid, monkeypatch):
    monkeypatch.setattr(aggregates, "_RUN_VALUES", 1 << 18)
    (store, asked, table), (_, log) = table_of(paid[0], model_folder(paid[0])), payments()
    numbers = node_numbers(store, "account")
    payer, payee = (np.array([numbers[name] for name in log[end]]) for end in ("payer", "payee"))
    ages = asked.times.before[:, None] - log["time"]
    for end, other in (asked.ends, asked.ends[::-1]):
        for own, theirs in ((payer, payee), (payee, payer)):
            past = (own == end[:, None]) & (ages > 0)
            some = past.any(axis=1)
            newer = past[:, ::-1].cumsum(axis=1)[:, ::-1] - 1
            assert has_column(table, np.log1p(past.sum(axis=1)))
            assert has_column(table, np.log1p((past & (theirs == other[:, None])).sum(axis=1)))
            ordered = some & ~(past & np.roll(past, 1, axis=1)).any(axis=1)  # two of one instant are not
            for weights in (past[ordered], (past * np.exp(-newer / 6))[ordered]):
                assert has_column(table[ordered], weights @ log["amount"] / weights.sum(axis=1))


def test_nothing_from_a_questions_time_on_changes_its_row(paid, tmp_path):
    (accounts, log), now = payments(), 300
    asked = {name: column[log["time"] == now] for name, column in log.items()} | {"split": ["train"] * 2}
    others = payments(seed=1)[1] | {"time": now + np.arange(900) % 3}
    tables = []
    for name, future in (("a", log), ("b", others)):
        edges = {key: np.append(log[key][log["time"] < now], future[key][future["time"] >= now]) for key in log}
        job = payments_job(tmp_path / name, accounts, edges, asked)
        job["labels"]["fraud"]["split"], job["graph"]["shards"] = "split", 2 + (name == "b")
        tables.append(table_of(job, model_folder(paid[0]))[2])
    assert len(tables[0]) == 2 and np.allclose(*tables, atol=1e-6)


def test_a_pair_without_a_time_does_not_count_its_own_edge(tmp_path, tables):
    job = make_job(tmp_path, {name: tables[0][name] for name in ("id", "x")}, tables[1])
    src, dst = tables[1]["src"][:600], np.append(tables[1]["dst"][:300], tables[1]["dst"][-300:])
    pairs = {"src": src, "dst": dst, "linked": np.arange(600) < 300}
    job["labels"] = {
        "linked": {
            "path": write(tmp_path / "pairs.parquet", pairs),
            "label": "linked",
            "src": "src",
            "dst": "dst",
        }
    }
    scores = shardsage.run(job, UNTRAINED)["evaluate"]
    assert max(scores[name]["test"]["roc_auc"] for name in ("neighbor_means", "trees_with_neighbors")) < 0.9


def test_trees_find_in_the_neighbours_what_the_row_lacks_and_a_note_says_that_they_win(paid):
    scores = paid[1]["labels"]["fraud"]
    alone, around = (scores[name]["test"]["average_precision"] for name in ("trees", "trees_with_neighbors"))
    assert around > 0.95 > alone + 0.05
    assert "fraud: The embeddings lose to" in paid[1]["notes"][-1] and "train.max_steps" in paid[1]["notes"][-1]


def test_a_table_too_wide_to_hold_keeps_the_columns_that_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_VALUES", 720 * 20)
    scores = shardsage.run(payments_job(tmp_path, *payments()), UNTRAINED)["evaluate"]["trees_with_neighbors"]
    assert scores["settings"]["columns"] <= 21 and scores["test"]["roc_auc"] > 0.95


def test_beside_a_model_that_has_seen_the_future_the_baselines_have_not(tmp_path):
    """A node has edges after its question if and only if its label is true."""
    rng = np.random.default_rng(0)
    label = rng.random(600) < 0.5
    src = np.append(np.arange(600), np.repeat(np.flatnonzero(label), 5))
    edges = {
        "src": src,
        "dst": 600 + rng.integers(50, size=len(src)),
        "timestamp": 1000 * (np.arange(len(src)) >= 600),
    }
    job = make_job(tmp_path, None, edges, train={"objective": "unsupervised"})
    asked = {"id": np.arange(600), "label": label, "time": 1 + np.arange(600)}
    job["labels"] = {
        "busy": {
            "path": write(tmp_path / "asked.parquet", asked),
            "id": "id",
            "label": "label",
            "timestamp": "time",
        }
    }
    scores = shardsage.run(job, {"train.max_steps": 1, "model.id_embeddings": False})["evaluate"]
    assert scores["test"]["roc_auc"] > 0.9 and "may be too high" in scores["notes"][0]
    assert (
        max(
            scores[name]["test"]["roc_auc"]
            for name in ("features_only", "neighbor_means", "trees_with_neighbors")
        )
        < 0.7
    )


def sample_of(targets, weights=None):
    return Sample(Asked(np.zeros((1, len(targets)), np.int64), None, None), targets, len(targets), weights)


def metrics_of(task, outputs):
    values = list(range(outputs)) if task != "regression" else []
    labels = Labels(node_type="node", task=task, value_type="int64", values=values)
    return LabelMetrics.fitting(labels, np.full(outputs, 1 / outputs))


@pytest.mark.parametrize(("task", "outputs"), [("classes", 4), ("multilabel", 3), ("regression", 1)])
@pytest.mark.parametrize("tried", [0, 100])
def test_trees_answer_every_kind_of_label_even_one_that_training_lacks(task, outputs, tried):
    table = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
    targets = {
        "classes": np.where(np.arange(300) == 250, 2, np.array([0, 1, 3])[table[:, :3].argmax(axis=1)]),
        "multilabel": (table[:, :3] > [0, 0, 9]).astype(np.uint8),
        "regression": np.abs(table[:, 0]),
    }[task]
    metrics, sample = metrics_of(task, outputs), sample_of(targets)
    trees = fit_trees(metrics, table[:200], sample[:200], table[200:][:tried], sample[200:][:tried])
    scores = Predictions(metrics, trees.logits(table[200:]), targets[200:]).report()
    assert scores["rmse"] < 0.25 if task == "regression" else scores["micro_f1"] > 0.8


def test_trees_on_a_thinned_common_class_give_the_true_odds():
    table, targets = np.arange(400, dtype=np.float32)[:, None] % 2, np.arange(400) // 200
    sample = sample_of(targets, np.where(targets, 1, 50))
    logits = fit_trees(metrics_of("classes", 2), table, sample, table, sample).logits(table)
    assert np.allclose(logits[:, 0] - logits[:, 1], np.log(50), atol=1e-3)


def test_too_many_classes_get_no_trees():
    table, sample = np.arange(4000, dtype=np.float32)[:, None], sample_of(np.arange(4000) % 40)
    assert fit_trees(metrics_of("classes", 40), table, sample, table, sample) is None


def test_the_precision_recall_curve_is_scikit_learns_with_ties_too():
    rng = np.random.default_rng(0)
    truth = np.arange(500) % 5 == 0
    scores, recalls = (truth + rng.normal(size=500)).round(1).astype(np.float32), np.arange(1, 51) / 50
    found = Predictions(metrics_of("classes", 2), np.stack([0 * scores, scores], axis=1), truth.astype(int))
    precision, recall, _ = precision_recall_curve(truth, scores)
    assert found.precisions(recalls) == pytest.approx(
        [precision[recall >= r - 1e-6][-1] for r in recalls], abs=1e-4
    )
