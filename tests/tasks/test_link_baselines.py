"""Popularity, recent popularity and the item-to-item model: strong, and blind to what the model may not see."""

import numpy as np
import pytest
import shardsage
from shardsage import summary
from shardsage.store.csr import CSR
from shardsage.store.hashing import salt
from shardsage.store.snapshot import Split
from shardsage.tasks.links import interactions
from shardsage.tasks.links.baselines import Baselines, chosen_settings
from shardsage.tasks.links.item_to_item import Settings
from shardsage.tasks.links.lists import Lists
from shardsage.tasks.links.ranking import HeldOutLinks

from tests.graphs import make_job, make_link_job, model_card, node_numbers, open_task, ratings, vectors, write

BRIEF = {"train.max_steps": 1, "train.learning_rate": 1e-9}


def films(count):
    return {"id": range(count), "title": [""] * count}


def lists_before_test(job, settings=None, overrides=()):
    """{user: [films, best first]} of the item-to-item model, and its settings."""
    task = open_task(job, overrides)
    store, settings = task.store, settings or chosen_settings(task)
    held_out = HeldOutLinks.find(store, task.links, Split.TEST, [])
    queries = held_out.draw(store.reader(), 1000, salt("val"), 10**6).queries
    names = {number: int(name) for t in store.layout.types for name, number in node_numbers(store, t).items()}
    listed = Baselines.before(task, held_out, queries).item_to_item(settings).items
    return {
        names[q]: [names[i] for i in own if i >= 0] for q, own in zip(queries, listed, strict=True)
    }, settings


def test_lists_are_the_best_of_the_dense_scores():
    rng = np.random.default_rng(0)
    left, right = (
        rng.normal(size=shape).astype("f4") * (rng.random(shape) < 0.4) for shape in [(30, 20), (20, 25)]
    )
    scales, barred = rng.random(25, np.float32), rng.random((30, 25)) < 0.3

    def csr(dense):
        return CSR(
            np.append(0, (dense != 0).sum(axis=1).cumsum()), np.nonzero(dense)[1].copy(), dense[dense != 0]
        )

    scores = np.where(barred, -np.inf, left @ right * scales)
    dense = Lists.of_vectors(left, (right * scales).T, csr(barred), 22)
    np.testing.assert_allclose(dense.scores, -np.sort(-scores)[:, :22], atol=1e-5)
    sparse = Lists.of_product(csr(left), csr(right), scales, csr(barred), 22)
    scores[scores == 0] = -np.inf
    np.testing.assert_allclose(sparse.scores, -np.sort(-scores)[:, :22], atol=1e-5)
    np.testing.assert_array_equal(
        sparse.items, np.where(sparse.scores > -np.inf, np.argsort(-scores)[:, :22], -1)
    )


def test_ease_is_the_closed_form(tmp_path):
    table, log = ratings()
    found, _ = lists_before_test(make_link_job(tmp_path, table, log), Settings(ease_items=60, trend=0, power=0))
    known, seen = np.zeros((2, 120, 60))
    for pairs, rows in ((known, log["split"] == "train"), (seen, log["split"] != "test")):
        pairs[log["src"][rows], log["dst"][rows].astype(int)] = 1
    inverse = np.linalg.inv(known.T @ known + 0.25 * known.sum(axis=0).max() * np.eye(60))
    scores = np.where(seen, -np.inf, known @ (np.eye(60) - inverse / inverse.diagonal()))
    assert {user: own[:5] for user, own in found.items()} == dict(
        enumerate(np.argsort(-scores)[:, :5].tolist())
    )


def fashions(rows=4000):
    """Every 100 rows, one film comes into fashion and one goes out. Each user stays for a while."""
    rng, times = np.random.default_rng(0), np.arange(rows)
    return {
        "src": times // 40 + rng.integers(60, size=rows),
        "dst": times // 100 + rng.integers(25, size=rows),
        "timestamp": times,
    }


def test_recent_popularity_follows_fashion_and_the_output_says_that_it_wins(tmp_path):
    job = make_link_job(tmp_path, films(300), fashions(), model={"aggregator": "mean"})
    result = shardsage.run(job, BRIEF)
    scores, said = result["evaluate"], "\n".join(summary.lines(result))
    for split in ("test", "test_cold_users"):
        recent, plain = (scores[name][split]["recall@20"] for name in ("recent_popularity", "popularity"))
        assert recent > plain + 0.25
    assert scores["recent_popularity"]["settings"]["half_life"] <= 0.2
    users, start = fashions()["src"], int(model_card(job).splits.edges.test_from[0])
    assert scores["test_cold_users"]["nodes"] == len(np.setdiff1d(users[start:], users[:start]))
    assert all(
        words in said for words in ("  recent popularity", "  item to item", "cold users, with no", "lose to")
    )
    assert "for cold users." in said


@pytest.mark.parametrize("table", [{}, {"directed": True}, {"messages": False}], ids=str)
def test_nothing_from_the_test_split_on_reaches_a_baseline(tmp_path, table):
    log, found = fashions(), []
    log["split"] = np.repeat(["train", "val", "test"], [3200, 400, 400])
    log["dst"][[3200, 3600]] = 150, 151  # a split begins with its first new pair
    for name, later in (("a", log["dst"][3600:]), ("b", 299 - log["dst"][3600:])):
        own = log | {"dst": np.append(log["dst"][:3600], later)}
        job = make_link_job(tmp_path / name, films(300), own, train={"relation": "link"})
        views = write(tmp_path / name / "views.parquet", {key: own[key] for key in ("src", "dst", "timestamp")})
        job["edges"]["viewed"] = {k: v for k, v in job["edges"]["link"].items() if k != "split"} | {
            "path": views
        }
        job["edges"]["link"] |= table
        found.append(lists_before_test(job, overrides={"graph.shards": 2 + 3 * len(found)}))
    users = found[0][0].keys() & found[1][0].keys()
    assert len(users) > 30 and found[0][1] == found[1][1]
    assert all(found[0][0][user] == found[1][0][user] for user in users)


def test_an_earlier_view_predicts_its_purchase(tmp_path):
    src, dst = np.random.default_rng(0).integers(300, size=(2, 2000))
    job = make_link_job(
        tmp_path, films(300), {"src": src, "dst": dst, "timestamp": np.arange(2000)}, train={"relation": "link"}
    )
    views = write(tmp_path / "views.parquet", {"src": src, "dst": dst, "timestamp": np.arange(2000) - 300})
    job["edges"]["viewed"] = job["edges"]["link"] | {"path": views}
    found, _ = lists_before_test(job)
    assert (
        np.mean([film in found.get(user, [])[:5] for user, film in zip(src[1850:], dst[1850:], strict=True)])
        > 0.9
    )


def test_within_one_type_common_neighbours_are_found(tmp_path):
    rng = np.random.default_rng(0)
    src = rng.integers(400, size=2000)
    job = make_job(
        tmp_path,
        None,
        {"src": src, "dst": src // 16 * 16 + rng.integers(16, size=2000)},
        train={"objective": "link"},
    )
    found, _ = lists_before_test(job)
    assert all(node not in own for node, own in found.items())
    assert np.mean([own[0] // 16 == node // 16 for node, own in found.items()]) > 0.95


def test_a_large_log_is_sampled_but_keeps_the_queries(tmp_path, monkeypatch):
    monkeypatch.setattr(interactions, "MAX_PAIRS", 240)
    monkeypatch.setattr(interactions, "_LONGEST", (5, 5))
    task = open_task(make_link_job(tmp_path, *ratings()))
    queries = np.array(list(node_numbers(task.store, "user").values())[:3])
    log = Baselines.before(task, HeldOutLinks.find(task.store, task.links, Split.TEST, []), queries).problem.log
    assert log.share == 0.1 and len(log.owners) < 150
    assert [np.sum(log.owners == query) for query in queries] == [5] * 3


def test_coverage_and_the_metrics_of_lists_equal_a_direct_computation(tmp_path):
    table, log = ratings(users=30, items=400)
    job = make_link_job(tmp_path, table | {"x": list(np.random.default_rng(0).normal(size=(400, 4)))}, log)
    scores, direct = shardsage.run(job)["evaluate"], vectors(job, "user") @ vectors(job, "film").T
    tested = log["split"] == "test"
    direct[log["src"][~tested], log["dst"][~tested].astype(int)] = -np.inf
    assert scores["test"]["coverage@20"] == pytest.approx(
        len(np.unique(np.argsort(-direct)[:, :20])) / 400, abs=0.006
    )
    found, own = lists_before_test(job)[0], scores["item_to_item"]["test"]
    assert own["coverage@20"] == len({film for films in found.values() for film in films[:20]}) / 400
    assert own["recall@10"] == np.mean(
        [int(film) in found[user][:10] for user, film in enumerate(log["dst"][tested])]
    )
