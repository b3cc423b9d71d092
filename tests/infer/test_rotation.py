"""A retrained model's vectors lie where the last run's did, and rank as they would have."""

from pathlib import Path

import numpy as np
import pytest
import shardsage
from shardsage.infer.rotation import procrustes
from shardsage.publish.reading import unit_length
from sklearn.linear_model import LogisticRegression

from tests import graphs
from tests.graphs import model_card, published, vectors
from tests.runs import manifest

AGAIN = ["seed=1", "train.promotion_margin=null"]


def mean_cosine(first, second):
    return (unit_length(first) * unit_length(second)).sum(axis=1).mean()


def test_procrustes_finds_the_rotation_and_leaves_unused_directions_alone():
    rng = np.random.default_rng(0)
    rotation, rows = np.eye(8), np.zeros((100, 8))
    rotation[:5, :5], rows[:, :5] = np.linalg.qr(rng.normal(size=(5, 5)))[0], rng.normal(size=(100, 5))
    assert np.allclose(procrustes(rows, rows @ rotation), rotation, atol=1e-2)


def test_a_downstream_model_survives_a_retrain_that_changes_no_product_or_prediction(job, tables, tmp_path):
    job["train"] |= {"epochs": 8, "learning_rate": 0.02}
    shardsage.run(job)
    before, labels = vectors(job), tables[0]["label"][np.argsort(tables[0]["id"])]
    downstream = LogisticRegression().fit(before, labels)
    alone = job | {"workdir": str(tmp_path / "alone")}
    shardsage.run(alone, overrides=AGAIN)
    run = shardsage.run(job, overrides=AGAIN)["embed"]["run"]
    after, unrotated = vectors(job), vectors(alone)

    assert np.allclose(after @ after.T, unrotated @ unrotated.T, atol=1e-4)
    assert np.allclose(published(job)["score"], published(alone)["score"], atol=1e-4)
    assert mean_cosine(before, unrotated) < 0.5 < 0.75 < mean_cosine(before, after)
    refitted = LogisticRegression().fit(after, labels).score(after, labels)
    assert downstream.score(after, labels) > refitted - 0.05 > downstream.score(unrotated, labels) + 0.2
    assert model_card(job).rotated_onto
    assert model_card(alone).rotated_onto is None
    assert not list(Path(job["workdir"]).glob("models/*/unfinished.json"))
    assert manifest(job, run)["moved"]["node"] == pytest.approx(1 - mean_cosine(before, after), abs=1e-3)


@pytest.mark.parametrize("dated", [False, True])
def test_a_retrained_recommender_keeps_its_space_and_its_scores(tmp_path, dated):
    _, log = graphs.ratings()
    log = {"src": log["src"], "dst": log["dst"], "t": np.random.default_rng(0).permutation(len(log["src"]))}
    edges = {"path": graphs.write(tmp_path / "log.parquet", log), "src_type": "user", "dst_type": "film"}
    job = {
        "workdir": str(tmp_path / "out"),
        "edges": {"rated": edges | ({"timestamp": "t"} if dated else {})},
        "model": {"dim": 16},
        "train": {"epochs": 1, "precision": "fp32"},
    }
    alone = job | {"workdir": str(tmp_path / "alone")}
    shardsage.run(job)
    before = vectors(job, "film")
    for own in (job, alone):
        shardsage.run(own, overrides=AGAIN)
    scores = [vectors(own, "user") @ vectors(own, "film").T for own in (job, alone)]
    assert np.allclose(*scores, atol=1e-3)
    assert mean_cosine(before, vectors(job, "film")) > mean_cosine(before, vectors(alone, "film")) + 0.05
