import numpy as np
import pytest
from shardsage.features.labels import Labels
from shardsage.tasks.labels.metrics import LabelMetrics, Predictions
from sklearn import metrics


def labels_of(task, outputs):
    return Labels(node_type="node", task=task, value_type="int64", values=list(range(outputs)))


def reported(task, logits, targets, shares):
    fitting = LabelMetrics.fitting(labels_of(task, logits.shape[1]), np.array(shares))
    return Predictions(fitting, logits.astype(np.float32), targets).report()


@pytest.mark.parametrize("classes", [2, 5])
def test_class_metrics_equal_scikit_learns(classes):
    rng = np.random.default_rng(0)
    targets = rng.integers(classes, size=300)
    truth = np.eye(classes)[targets]
    logits = (rng.normal(size=truth.shape) + truth)[rng.integers(300, size=300) if classes > 2 else slice(None)]
    logits = logits.round() if classes == 2 else logits  # either way, many rows tie
    odds, chosen = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), logits.argmax(axis=1)
    truth, odds = (truth, odds) if classes > 2 else (targets, odds[:, 1].round(9))
    assert reported("classes", logits, targets, [1 / classes] * classes) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(targets, chosen),
            "micro_f1": metrics.f1_score(targets, chosen, average="micro"),
            "macro_f1": metrics.f1_score(targets, chosen, average="macro"),
            "roc_auc": metrics.roc_auc_score(truth, odds),
            "average_precision": metrics.average_precision_score(truth, odds),
        }
    )


def test_multilabel_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    targets = (rng.random((300, 4)) < 0.3).astype(np.uint8)
    logits = (rng.normal(size=targets.shape) + targets - 1).round(1)
    assert reported("multilabel", logits, targets, [0.3] * 4) == pytest.approx(
        {
            "micro_f1": metrics.f1_score(targets, logits > 0, average="micro"),
            "macro_f1": metrics.f1_score(targets, logits > 0, average="macro"),
            "roc_auc": metrics.roc_auc_score(targets, logits),
            "average_precision": metrics.average_precision_score(targets, logits),
        }
    )


def test_one_score_for_everyone_is_chance_for_the_rare_class_whichever_value_it_has():
    rare = np.arange(100) < 5
    for targets, shares in ((rare, [0.95, 0.05]), (~rare, [0.05, 0.95])):
        scores = reported("classes", np.zeros((100, 2)), targets.astype(int), shares)
        assert (scores["roc_auc"], scores["average_precision"]) == pytest.approx((0.5, 0.05))


def test_a_class_that_training_never_saw_counts_as_missed_and_one_class_has_no_ranking():
    scores = reported("classes", np.eye(3)[[0, 0, 0, 0]], np.array([0, 0, 0, -1]), [1 / 3] * 3)
    assert (scores["accuracy"], scores["micro_f1"], scores["macro_f1"]) == pytest.approx((0.75, 0.75, 3 / 7))
    assert "roc_auc" not in reported("classes", np.eye(3), np.zeros(3, int), [1 / 3] * 3)


@pytest.mark.parametrize(
    ("task", "shares", "main", "selection"),
    [
        ("classes", [0.5, 0.5], "average_precision", "average_precision"),
        ("classes", [0.94, 0.06], "average_precision", "loss"),
        ("classes", [0.4, 0.35, 0.25], "accuracy", "accuracy"),
        ("classes", [0.49, 0.49, 0.02], "average_precision", "loss"),
        ("classes", [0.8, 0.1, 0.1], "average_precision", "loss"),
        ("multilabel", [0.5, 0.3], "micro_f1", "micro_f1"),
        ("multilabel", [0.5, 0.03], "average_precision", "loss"),
        ("multilabel", [0.3] * 95 + [0.03] * 5, "micro_f1", "micro_f1"),
    ],
)
def test_the_metrics_that_decide_can_see_every_class(task, shares, main, selection):
    fitting = LabelMetrics.fitting(labels_of(task, len(shares)), np.array(shares))
    assert (fitting.main, fitting.selection) == (main, selection)
