import math

import numpy as np
import pyarrow as pa
import pytest
import shardsage
import torch
from shardsage import JobError
from shardsage.sampling.links import find_links, link_lists
from shardsage.sampling.views import GraphView
from shardsage.store.snapshot import Split
from shardsage.tasks import losses
from shardsage.train.loop import Trainer
from torch.nn import functional
from torch.testing import assert_close

from tests.graphs import (
    PINSAGE,
    make_link_job,
    neighbor_ids,
    node_numbers,
    open_store,
    open_task,
    published,
    ratings,
    training_plan,
    vectors,
    write,
)

LONGER = {"train.epochs": 8, "train.learning_rate": 0.01}


@pytest.fixture
def job(tmp_path):
    return make_link_job(tmp_path, *ratings())


def pairs_in(store, edges, node_type="user"):
    return {(name, other) for name, own in neighbor_ids(store, edges, node_type).items() for other in own}


def pairs_of(log, keep=slice(None)):
    return set(zip(np.asarray(log["src"])[keep].tolist(), np.asarray(log["dst"])[keep].tolist(), strict=True))


@pytest.mark.parametrize(
    "settings",
    [{}, {"train.loss": "margin"}, PINSAGE, PINSAGE | {"train.loss": "margin", "train.hard_negatives": 2}],
    ids=["softmax", "margin", "pinsage", "pinsage-hard"],
)
def test_link_training_beats_popularity_and_agrees_with_the_published_rows(job, settings):
    result = shardsage.run(job, LONGER | settings)
    scores = result["evaluate"]
    assert result["train"]["objective"] == "link"
    assert scores["test"]["recall@10"] > scores["popularity"]["test"]["recall@10"] + 0.2
    assert result["train"]["validation"]["recall@20"] == scores["val"]["recall@20"]


@pytest.mark.parametrize("settings", [{}, PINSAGE | {"train.hard_negatives": 1}], ids=["graphsage", "pinsage"])
def test_the_same_link_job_gives_the_same_rows_however_it_is_cut(tmp_path, settings):
    films, log = ratings()
    del log["split"]
    jobs = [make_link_job(tmp_path / str(i), films, log, graph={"shards": n}) for i, n in enumerate((2, 2, 7))]
    for job in jobs:
        shardsage.run(job, settings)
    np.testing.assert_array_equal(vectors(jobs[0], "user"), vectors(jobs[1], "user"))
    np.testing.assert_allclose(vectors(jobs[0], "user"), vectors(jobs[2], "user"), atol=1e-4)


@pytest.mark.parametrize("settings", [{}, PINSAGE], ids=["graphsage", "pinsage"])
def test_the_edge_being_predicted_carries_no_message(job, settings):
    plan, store = training_plan(job, settings | {"model.fanouts": [100, 100]})
    trainer, reader = Trainer(plan, store.reader()), store.reader()
    for index in range(4):
        step = trainer.objective.prepare(reader, trainer.process_group, index)
        queries, items = reader.gather(reader.keys, step.draws[0].seeds[:128]).reshape(2, 64).tolist()
        predicted = set(zip(queries, items, strict=True)) | set(zip(items, queries, strict=True))
        for block in step.batch.blocks:
            sent = set(
                zip(step.batch.keys[block.targets].tolist(), step.batch.keys[block.nodes].tolist(), strict=True)
            )
            assert sent
            assert not sent & predicted
        if settings:  # nor did a walk cross it
            walked = reader.sample(
                open_task(job, settings).training_views()[index].neighbors(store), step.draws[0].seeds[:64]
            )
            assert not (walked.nodes == step.draws[0].seeds[64:128][walked.targets]).any()


@pytest.mark.parametrize("settings", [{}, PINSAGE], ids=["graphsage", "pinsage"])
def test_test_edges_change_neither_the_model_nor_the_rows(tmp_path, job, settings):
    films, log = ratings()
    other = make_link_job(
        tmp_path / "b", films, {name: column[log["split"] != "test"] for name, column in log.items()}
    )
    shardsage.run(job, settings), shardsage.run(other, settings)
    np.testing.assert_array_equal(vectors(job, "user"), vectors(other, "user"))


def test_without_a_split_the_newest_edges_are_held_out_but_published(tmp_path):
    films, log = ratings()
    log = {"src": log["src"], "dst": log["dst"], "timestamp": np.random.default_rng(0).permutation(1200)}
    job = make_link_job(tmp_path, films, log)
    store = (task := open_task(job)).store
    assert pairs_in(store, task.edges) == pairs_of(log, log["timestamp"] < 960)
    assert pairs_in(store, link_lists(store, task.links, [Split.VAL], positive=True)) == pairs_of(
        log, log["timestamp"] // 120 == 8
    )
    for_testing = task.view(Split.TEST).neighbors(store)
    assert pairs_in(store, for_testing) == pairs_of(log, log["timestamp"] < 1080)
    assert pairs_in(store, GraphView(True).neighbors(store)) == pairs_of(log)
    assert shardsage.run(job)["evaluate"]["method"] == "recomputed"


def test_own_test_edges_do_not_leak_into_their_score(tmp_path):
    """Random edges cannot be predicted, unless they were seen."""
    src, dst = np.random.default_rng(0).integers(400, size=(2, 2000))
    job = make_link_job(tmp_path, {"id": range(400)}, {"src": src, "dst": dst})
    assert shardsage.run(job, LONGER)["evaluate"]["test"]["recall@20"] < 2 * 20 / 400


def test_a_split_without_val_gets_one_from_train(tmp_path):
    films, log = ratings()
    log["split"][log["split"] == "val"] = "train"
    store = (task := open_task(make_link_job(tmp_path, films, log))).store
    val, train = (
        pairs_in(store, link_lists(store, task.links, [Split.VAL], positive=True)),
        pairs_in(store, task.edges),
    )
    assert 70 < len(val) < 150
    assert not val & train
    assert val | train == pairs_of(log, log["split"] == "train")


def test_low_ratings_count_as_seen_but_are_not_predicted(tmp_path):
    log = {"src": [1, 1, 1], "dst": [1, 2, 3], "weight": [0, 2, 5], "split": ["train"] * 3}
    job = make_link_job(tmp_path, {"id": [1, 2, 3]}, log)
    store = open_store(job, {"edges.link.min_weight": 4})
    seen, liked = (
        link_lists(store, find_links(store, "link", 0), [Split.TRAIN], positive=p) for p in (False, True)
    )
    assert pairs_in(store, seen) == {(1, 1), (1, 2), (1, 3)}
    assert pairs_in(store, GraphView(True).neighbors(store)) == {(1, 2), (1, 3)}
    assert pairs_in(store, liked) == {(1, 3)}
    with pytest.raises(JobError, match=r"no training edges of weight 6\.0 or more"):
        shardsage.train(job, {"edges.link.min_weight": 6})


@pytest.mark.parametrize("directed", [False, True])
def test_a_table_of_related_items_can_be_the_target(tmp_path, job, directed):
    names = np.char.mod("%04d", np.arange(60))
    src, dst = np.nonzero(np.triu(np.arange(60) % 4 == np.arange(60)[:, None] % 4, 1))
    related = {"path": write(tmp_path / "related.parquet", {"src": names[src], "dst": names[dst]})}
    job["edges"]["related"] = related | {
        "src_type": "film",
        "dst_type": "film",
        "messages": False,
        "directed": directed,
    }
    scores = shardsage.run(job, LONGER | PINSAGE)["evaluate"]
    assert scores["method"] == "recomputed"
    assert scores["test"]["recall@10"] > scores["popularity"]["test"]["recall@10"] + 0.3
    store = open_store(job)
    assert all(isinstance(other, int) for _, other in pairs_in(store, GraphView(True).neighbors(store), "film"))


def test_hard_negatives_are_unseen_items_that_come_one_more_each_epoch(tmp_path):
    films, log = ratings(items=800, users=400)
    plan, store = training_plan(make_link_job(tmp_path, films, log), {"train.hard_negatives": 2})
    hard = pairs_in(store, plan.training.terms[0].hard)
    assert not hard & pairs_of(log, log["split"] == "train")
    assert np.mean([user % 4 == int(film) % 4 for user, film in hard]) > 0.6  # near, unlike a random film
    trainer = Trainer(plan, store.reader())
    steps = [
        trainer.objective.prepare(trainer.reader, trainer.process_group, e * plan.steps_per_epoch)
        for e in range(4)
    ]
    assert [step.draws[0].extra[0].has_hard.shape[1] for step in steps] == [0, 1, 2, 2]


def test_link_losses_match_their_formulas():
    torch.manual_seed(0)
    queries, shared = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    clashes, rates = torch.tensor([-1, 2, -1]), torch.tensor([0.1, 0.2, 0.3, 0.4, 1.0])
    scores, hard = queries @ shared.T, torch.tensor([[0.5], [-math.inf], [2.0]])
    positive = torch.stack([queries[0].sum(), scores[1, 2], queries[2].sum()])
    others = torch.arange(5) != clashes[:, None]
    partition = positive.exp() + (scores.exp() / rates * others).sum(1) + hard.exp().sum(1)
    hinges = functional.relu(
        torch.cat([scores.masked_fill(~others, -math.inf), hard], 1) - positive[:, None] + 0.3
    )
    for ours, formula in (
        (
            losses.softmax_losses(queries, positive, shared, rates.log(), clashes, hard),
            -(positive.exp() / partition).log(),
        ),
        (losses.margin_losses(queries, positive, shared, clashes, hard, 0.3), hinges.mean(1)),
    ):
        both = [
            (t, torch.autograd.grad(t, [queries, shared], retain_graph=True))
            for t in (ours.sum(), formula.sum())
        ]
        assert_close(*both, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("settings", [{}, PINSAGE], ids=["graphsage", "pinsage"])
def test_nodes_that_are_new_tonight_get_useful_vectors(tmp_path, job, settings):
    shardsage.run(job, LONGER | settings)
    films, log = (pa.table(table) for table in ratings())
    new_films = {"id": ["new"], "x": [[0.0, 1, 0, 0]], "title": ["No ratings yet"]}
    new_log = {"src": [999] * 3, "dst": ["0002", "0006", "0010"], "split": ["train"] * 3}
    write(tmp_path / "nodes.parquet", pa.concat_tables([films, pa.table(new_films).cast(films.schema)]))
    write(tmp_path / "edges.parquet", pa.concat_tables([log, pa.table(new_log)]))
    shardsage.embed(job, settings)
    users, items = vectors(job, "user"), vectors(job, "film")
    assert published(job, "film")["id"][0].as_py() == "0000"
    assert (items[:60] @ users[-1]).reshape(-1, 4).mean(axis=0).argmax() == 2
    assert (users[:120] @ items[-1]).reshape(-1, 4).mean(axis=0).argmax() == 1


def test_newer_edges_count_more(tmp_path):
    films, log = ratings()
    job = make_link_job(tmp_path, films, log | {"timestamp": log["src"]})  # later users came later
    plan, store = training_plan(job, {"train.batch_size": 960, "train.recency": 8, "model.aggregator": "mean"})
    trainer = Trainer(plan, store.reader())
    (group,) = trainer.objective.prepare(trainer.reader, trainer.process_group, 0).draws[0].extra
    weights, users = dict(zip(group.seeds, group.weights, strict=False)), node_numbers(store, "user")
    assert [weights[users[u]] / weights[users[0]] for u in (60, 119)] == pytest.approx([8**0.5, 8], rel=0.03)
