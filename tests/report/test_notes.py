"""A poor result is said in a sentence, with its likeliest cause, in the summary and on the page."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
import shardsage
from shardsage import summary

from tests.graphs import make_job, make_link_job, ratings

LONGER = {"train.epochs": 20, "train.learning_rate": 0.02, "model.dropout": 0}


def notes(job, overrides=()):
    result = shardsage.run(job, overrides)
    page, said = (
        html.unescape(Path(result["evaluate"]["report"]).read_text()),
        result["evaluate"].get("notes", []),
    )
    assert all(note in page and note in "\n".join(summary.lines(result)) for note in said)
    return " ".join(said)


def test_a_good_model_gets_none(job, tmp_path):
    assert not notes(job, LONGER)
    assert not notes(
        make_link_job(tmp_path / "link", {"id": ratings()[0]["id"], "title": [""] * 60}, ratings()[1]), LONGER
    )


def test_one_class_for_everyone(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=3000).astype(float)
    nodes = {"id": range(3000), "x": x, "label": (rng.random(3000) < 0.15 * x).astype(int)}
    said = notes(make_job(tmp_path, nodes, {"src": [0], "dst": [1]}), {"model.dropout": 0, "train.epochs": 5})
    assert re.search("Every test node (but 1 )?gets the same prediction", said)
    assert "% of the training labels are 0; rank by `probability`" in said


def test_edges_that_only_add_noise(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 20))
    nodes = {"id": range(1000), "x": list(x), "label": x[:, :3].argmax(axis=1)}
    edges = {"src": rng.integers(1000, size=5000), "dst": rng.integers(1000, size=5000)}
    said = notes(make_job(tmp_path, nodes, edges), LONGER | {"model.aggregator": "gcn"})
    assert "lose to features only (accuracy" in said
    assert "the edges add noise" in said


def test_training_that_was_cut_short(job):
    assert "train.max_steps ended training" in notes(job, {"train.max_steps": 1, "train.learning_rate": 1e-9})


@pytest.mark.parametrize(("cold", "cause"), [(False, "popular items"), (True, "queries have no earlier edge")])
def test_links_that_only_follow_popularity(tmp_path, cold, cause):
    rng = np.random.default_rng(0)
    log = {"src": rng.integers(300, size=5000), "dst": np.minimum(rng.geometric(0.02, 5000), 299)}
    log |= {"split": np.where(log["src"] < 50, "test", "train")} if cold else {}
    said = notes(
        make_link_job(tmp_path, {"id": range(300), "title": [""] * 300, "x": rng.normal(size=300)}, log),
        LONGER | {"train.epochs": 6, "train.batch_size": 256, "model.id_embeddings": False},
    )
    assert re.search(r"lose to (popularity|item to item) \(recall@20", said)
    assert cause in said
