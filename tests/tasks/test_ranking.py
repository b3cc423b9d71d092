import numpy as np
import pytest
import shardsage
from shardsage.store.csr import CSR
from shardsage.tasks.links import evaluation, ranking

from tests.graphs import (
    make_link_job,
    ratings,
    vectors,
)

LONGER = {"train.epochs": 8, "train.learning_rate": 0.01}


@pytest.fixture
def job(tmp_path):
    return make_link_job(tmp_path, *ratings())


@pytest.mark.parametrize("directed", [False, True])
def test_metrics_equal_a_direct_computation_from_the_parquet(tmp_path, monkeypatch, directed):
    monkeypatch.setattr(ranking, "_ITEM_RUN", 7)
    monkeypatch.setattr(ranking, "_QUERY_RUN", 50)
    films, log = ratings()
    log["split"][::3] = "test"
    job = make_link_job(tmp_path, films, log)
    found = shardsage.run(job, {"edges.link.directed": directed})["evaluate"]["test"]
    scores, films_of = vectors(job, "user") @ vectors(job, "film").T, log["dst"].astype(int)
    expected = []
    for user, own in enumerate(scores):
        mine = log["src"] == user
        own[films_of[mine & (log["split"] != "test")]] = -np.inf
        hits = np.isin(np.argsort(-own), films_of[mine & (log["split"] == "test")])
        gains = 1 / np.log2(np.arange(10) + 2)
        ndcg = gains @ hits[:10] / gains[: hits.sum()].sum()
        expected.append([hits[:20].sum() / hits.sum(), ndcg, hits[:10].any(), 1 / (1 + hits.argmax())])
    names = ["recall@20", "ndcg@10", "hit_rate@10", "mrr"]
    assert [found[name] for name in names] == pytest.approx(np.mean(expected, axis=0), abs=5e-3)  # a near-tie


def test_a_large_evaluation_samples_its_queries_and_says_so(job, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_QUERIES", 30)
    scores = shardsage.run(job)["evaluate"]["test"]
    assert (scores["nodes"], scores["of"]) == (30, 120)


def test_cold_items_are_scored_apart(tmp_path):
    films, log = ratings()
    log["split"][log["dst"].astype(int) >= 20] = "test"
    scores = shardsage.run(make_link_job(tmp_path, films, log), LONGER)["evaluate"]
    assert (
        scores["content_only"]["test_cold"]["recall@10"]
        > 0.8
        > 0.5
        > scores["popularity"]["test_cold"]["recall@10"]
    )
    assert scores["test_cold"]["recall@10"] > 0.5


def ranks_among(queries, items, truth):
    """Query i holds out the items truth[i], and has seen none."""
    lists = CSR(np.arange(len(truth) + 1) * truth.shape[1], truth.ravel())
    ranking_set = ranking.RankingSet(
        -1 - np.arange(len(truth)), lists, np.arange(truth.size, dtype=np.uint64), lists
    )
    bands = ranking_set.tie_bands(queries, items[lists.nodes])
    return lists, ranking_set.ranks(ranking_set.count_rivals(queries, bands, items, np.arange(len(items))))


@pytest.mark.parametrize("dim", [1, 7, 128, 1000])
@pytest.mark.parametrize("scale", [0, 1e-6, 1, 1e6])
def test_items_with_one_vector_rank_at_random_whatever_the_rounding(dim, scale):
    rng = np.random.default_rng(0)
    queries, items = rng.random((600, dim), np.float32), np.tile(scale * rng.random(dim, np.float32), (200, 1))
    lists, ranks = ranks_among(queries, items, rng.random((600, 200)).argsort(axis=1)[:, :10])
    assert (np.diff(ranks.reshape(600, 10)) > 0).all()
    assert (ranks.min(), ranks.max()) == (0, 199)
    assert ranking.query_scores(lists, ranks)["recall@20"].mean() == pytest.approx(0.1, abs=0.015)


def test_held_out_items_that_tie_at_the_top_score_one_and_no_more():
    items = np.repeat(np.float32([[0.3, 0.7], [0, 0]]), 30, axis=0)
    scores = ranking.query_scores(*ranks_among(np.ones((1, 2), np.float32), items, np.arange(30)[None]))
    assert [scores[name][0] for name in ("ndcg@20", "mrr", "recall@20")] == pytest.approx([1, 1, 20 / 30])
