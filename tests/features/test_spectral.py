"""The spectral start: its vectors, and the jobs that begin with them."""

import numpy as np
import pytest
import shardsage
from shardsage.features import spectral
from shardsage.nn.card import Model
from shardsage.sampling.views import GraphView
from shardsage.tasks.links.start import LinkStart

from tests.graphs import (
    PINSAGE,
    make_job,
    make_link_job,
    model_card,
    open_store,
    ratings,
    training_plan,
    vectors,
)

UNTRAINED = {"epochs": None, "batch_size": None}


def groups(nodes=400, count=4, degree=8):
    rng = np.random.default_rng(0)
    src = np.repeat(np.arange(nodes), degree)
    dst = rng.integers(nodes // count, size=len(src)) * count + src % count
    return {"src": src[src != dst], "dst": dst[src != dst]}


def start_of(job, dim, seed=0):
    """In the order of the ids."""
    store = open_store(job)
    reader, layout = store.reader(), store.layout
    wanted = store.cached("all", _all_nodes).column("node")
    column = spectral.spectral_vectors(store, GraphView(True).neighbors(store), wanted, dim, seed)
    ids = np.concatenate([layout.nodes.read(part)["id"].to_numpy() for part in layout.parts])
    return reader.gather(column, np.concatenate([layout.numbers(part) for part in layout.parts]))[ids.argsort()]


def _all_nodes(reader, part):
    return {"node": reader.layout.numbers(part)}


def visits(folder, log, films=60, features=None, **sections):
    names = np.char.mod("%04d", np.arange(films))
    sections = {"model": {"fanouts": [20], "dim": 8}, "train": UNTRAINED} | sections
    return make_link_job(folder, {"id": names, "title": names} | (features or {}), log, **sections)


@pytest.mark.parametrize(("nodes", "dim"), [(400, 32), (20, 100)], ids=["narrow", "wider-than-the-graph"])
def test_the_vectors_follow_from_the_seed_however_the_graph_is_cut(tmp_path, nodes, dim):
    few, many = (make_job(tmp_path / str(n), None, groups(nodes), graph={"shards": n}) for n in (1, 31))
    np.testing.assert_allclose(start_of(few, dim), start_of(many, dim), atol=1e-5)
    assert not np.allclose(start_of(few, dim), start_of(few, dim, seed=1), atol=1e-2)


@pytest.mark.parametrize("ids", [None, 300], ids=["every-id", "some-ids"])
def test_a_bare_edge_list_keeps_its_groups_together_by_default(tmp_path, ids):
    job = make_job(tmp_path, None, groups()) | {"model": {"max_ids": ids}, "train": {"max_steps": 20}}
    shardsage.run(job)
    nearest = np.argsort(-vectors(job) @ vectors(job).T, axis=1)[:, 1:11]
    assert np.mean(nearest % 4 == np.arange(400)[:, None] % 4) > 0.95


def test_held_out_edges_do_not_shape_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(LinkStart, "tuned", lambda start, *_: start)
    _, log = ratings()
    other = log | {
        "dst": np.select([log["split"] == "val", log["split"] == "test"], ["0060", "0061"], log["dst"])
    }
    starts = []
    for name, own in (("a", log), ("b", other)):
        plan, store = training_plan(visits(tmp_path / name, own, films=62))
        reader, learned = store.reader(), plan.learned_ids
        starts.append(reader.gather(learned.start, learned.share(reader)[1]))
    assert starts[0].any()
    np.testing.assert_array_equal(*starts)


def test_the_start_is_the_model_and_takes_in_the_held_out_edges(tmp_path):
    _, log = ratings()
    del log["split"]
    result = shardsage.run(job := visits(tmp_path, log))
    entry, scores = result["train"], result["evaluate"]
    assert (entry["best_epoch"], entry["examples"], entry["refit_steps"]) == (0, 0, 0)
    assert scores["test"]["recall@10"] > scores["popularity"]["test"]["recall@10"] + 0.2
    model = Model.find(job["workdir"])
    assert model.card.checksums != model.validated.card.checksums
    assert shardsage.train(job, {"train.epochs": 2})["train"]["epochs"] == 2
    assert training_plan(job, {"train.learning_rate": 0.001})[0].steps


@pytest.mark.parametrize("settings", [{}, PINSAGE], ids=["graphsage", "pinsage"])
def test_a_start_that_was_kept_places_new_users(tmp_path, settings):
    _, log = ratings()
    job = visits(tmp_path, log)
    shardsage.run(job, settings)
    assert model_card(job).best_epoch == 0
    new = {
        "src": [120, 120, 120, 121],
        "dst": ["0001", "0005", "0009", "0002"],
        "split": ["train"] * 3 + ["test"],
    }
    shardsage.embed(visits(tmp_path, {name: np.append(log[name], new[name]) for name in log}), settings)
    fan, stranger = np.argsort(-vectors(job, "user")[-2:] @ vectors(job, "film").T, axis=1)
    assert np.mean(fan[:8] % 4 == 1) > 0.8
    assert np.mean(stranger[:8]) < 15  # the lower a film's number, the more popular


def test_pinsage_adds_its_neighbourhood_by_importance(tmp_path):
    job, found = visits(tmp_path, ratings()[1]), []
    for importance in (True, False):
        settings = PINSAGE | {"model.importance": importance, "train.keep_space": False}
        shardsage.run(job, settings | {"train.promotion_margin": None})
        found.append(vectors(job, "user"))
    assert 0.001 < np.linalg.norm(found[0] - found[1]) / np.linalg.norm(found[0]) < 0.2


def test_the_start_places_cold_items_by_their_features(tmp_path):
    job = visits(tmp_path, ratings()[1], films=64, features={"x": list(np.eye(4)[np.arange(64) % 4])})
    assert shardsage.run(job)["train"]["best_epoch"] == 0
    favourites = (vectors(job, "user") @ vectors(job, "film")[60:].T).argmax(axis=1)
    assert np.mean(favourites == np.arange(120) % 4) > 0.95


def test_a_link_start_is_the_same_however_the_graph_is_cut(tmp_path):
    starts = []
    for shards in (1, 7):
        plan, store = training_plan(visits(tmp_path / str(shards), ratings()[1], graph={"shards": shards}))
        starts.append(store.reader().gather(plan.learned_ids.start, plan.learned_ids.share(store.reader())[1]))
    np.testing.assert_allclose(*starts, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{"model.normalize": "end"}, {"model.fanouts": [5, 5]}, {"train.loss": "margin"}], ids=str
)
def test_a_link_model_that_cannot_hand_the_vectors_on_starts_at_random(tmp_path, settings):
    plan, _ = training_plan(visits(tmp_path, ratings()[1]), settings)
    assert plan.learned_ids.start is None
    assert plan.config.architecture.normalize == "end"
