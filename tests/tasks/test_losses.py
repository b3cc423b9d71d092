"""Losses against their formulas."""

import math

import pytest
import torch
from scipy.special import expit as sigmoid
from shardsage.tasks import losses


def test_walk_loss_matches_the_papers_formula():
    anchors, near = torch.tensor([[1.0, 0.0]]), torch.tensor([[0.6, 0.8]])
    negatives = torch.tensor([[0.0, 1.0], [-1.0, 0.0]])
    expected = -math.log(sigmoid(0.6)) - math.log(sigmoid(0)) - math.log(sigmoid(1))
    assert losses.walk_loss(anchors, near, negatives, 2, 1).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("task", "logits", "targets", "expected"),
    [
        ("classes", [[0.0, math.log(3)]], [1], -math.log(3 / 4)),
        ("multilabel", [[1.0, 2.0]], [[1, 0]], -(math.log(sigmoid(1)) + math.log(sigmoid(-2))) / 2),
        ("regression", [[1.0], [2.0]], [3.0, 2.5], 4.25),
    ],
)
def test_label_losses_match_their_formulas(task, logits, targets, expected):
    assert losses.label_loss(task, torch.tensor(logits), torch.tensor(targets).numpy()).item() == pytest.approx(
        expected
    )
