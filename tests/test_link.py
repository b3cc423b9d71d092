"""Link training, PinSage and ranking metrics."""

import math

import numpy as np
import pyarrow as pa
import pytest
import shardsage
import torch
from safetensors.torch import load_file
from shardsage import JobError
from shardsage.evaluate import links
from shardsage.features.transforms import model_inputs
from shardsage.nn.files import load_network
from shardsage.nn.hops import inference_hops
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.sampling.links import find_links, link_lists
from shardsage.sampling.neighborhoods import Walks, most_visited
from shardsage.sampling.views import GraphView, Withheld
from shardsage.store.csr import CSR
from shardsage.store.snapshot import Split
from shardsage.tasks import losses, ranking
from shardsage.train.loop import Trainer
from torch.nn import functional
from torch.testing import assert_close

from tests.graphs import (
    make_job,
    make_link_job,
    model_card,
    model_folder,
    neighbor_ids,
    node_numbers,
    open_store,
    published,
    ratings,
    training_plan,
    vectors,
    write,
)
from tests.stock import whole_graph_forward

pytestmark = pytest.mark.usefixtures("inline")

LONGER = {"train.epochs": 8, "train.learning_rate": 0.01}
PINSAGE = {"model.kind": "pinsage", "model.walks": 50, "model.neighborhood": 8}


@pytest.fixture
def job(tmp_path):
    return make_link_job(tmp_path, *ratings())


def pairs_in(store, edges, node_type="user"):
    return {(name, other) for name, own in neighbor_ids(store, edges, node_type).items() for other in own}


def pairs_of(log, keep=slice(None)):
    return set(zip(np.asarray(log["src"])[keep].tolist(), np.asarray(log["dst"])[keep].tolist(), strict=True))


@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize("start", ["film", "user"])
def test_visit_counts_follow_the_exact_walk_probabilities(tmp_path, shards, start):
    weights = np.array([[1, 2, 0, 0], [1, 1, 1, 0], [0, 0, 3, 1.0]])  # users × films
    src, dst = np.nonzero(weights)
    log = {"src": src, "dst": dst, "weight": weights[src, dst]}
    store = open_store(make_link_job(tmp_path, {"id": range(4)}, log, graph={"shards": shards}))
    to_film, to_user = weights / weights.sum(1, keepdims=True), weights.T / weights.T.sum(1, keepdims=True)
    traversal = to_user @ to_film
    first = traversal if start == "film" else to_film
    expected = first + 0.7 * first @ traversal
    if start == "film":
        np.fill_diagonal(expected, 0)

    films, nodes = (np.array(list(node_numbers(store, name).values())) for name in ("film", start))
    arguments = store.reader(), GraphView(True).neighbors(store), nodes, Walks(40_000, 4, 0.3, 0)
    found, top = (most_visited(*arguments, store.layout.parts_of("film"), count) for count in (4, 1))
    seen = np.zeros_like(expected)
    seen[found.targets, (found.nodes[:, None] == films).argmax(axis=1)] = found.weights / 40_000
    np.testing.assert_allclose(seen, expected, atol=0.012)
    assert top.nodes.tolist() == films[seen.argmax(axis=1)].tolist()


def test_pinsage_inference_equals_the_papers_formulas_on_stock_sageconv(job):
    shardsage.run(job, PINSAGE | {"model.id_embeddings": False})
    store, card, weights = (
        open_store(job),
        model_card(job),
        load_file(model_folder(job) / "weights.safetensors"),
    )
    numbers = np.array([n for name in ("film", "user") for n in node_numbers(store, name).values()])
    reader, edges = store.reader(), GraphView(True).neighbors(store)
    lists = reader.sample(inference_hops(store, card, GraphView(True), "all")[0].edges, numbers)
    assert lists.counts.max() == 8
    block = CSR(lists.offsets, (lists.nodes[:, None] == numbers).argmax(axis=1), lists.weights)
    inputs = torch.tensor(reader.gather(model_inputs(store, card.transforms, edges), numbers, np.float32))
    expected = whole_graph_forward(weights, card.architecture, [block] * 2, inputs)
    np.testing.assert_allclose(np.vstack([vectors(job, "film"), vectors(job, "user")]), expected, atol=1e-5)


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
    monkeypatch.setattr(links, "MAX_QUERIES", 30)
    scores = shardsage.run(job)["evaluate"]["test"]
    assert (scores["nodes"], scores["of"]) == (30, 120)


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
            walked = reader.sample(plan.training[index].edges, step.draws[0].seeds[:64])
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
    plan, store = training_plan(job)
    assert pairs_in(store, plan.training[0].edges) == pairs_of(log, log["timestamp"] < 960)
    assert pairs_in(store, plan.links.held_out.truth) == pairs_of(log, log["timestamp"] // 120 == 8)
    for_testing = GraphView(True, withheld=Withheld(plan.links.links, Split.TEST)).neighbors(store)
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
    plan, store = training_plan(make_link_job(tmp_path, films, log))
    val, train = pairs_in(store, plan.links.held_out.truth), pairs_in(store, plan.training[0].edges)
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
    assert scores["method"] == "published"
    assert scores["test"]["recall@10"] > scores["popularity"]["test"]["recall@10"] + 0.3
    store = open_store(job)
    assert all(isinstance(other, int) for _, other in pairs_in(store, GraphView(True).neighbors(store), "film"))


def test_hard_negatives_are_unseen_items_that_come_one_more_each_epoch(tmp_path):
    films, log = ratings(items=800, users=400)
    plan, store = training_plan(make_link_job(tmp_path, films, log), {"train.hard_negatives": 2})
    hard = pairs_in(store, plan.links.hard)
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


def test_the_id_table_is_bounded_and_gives_strangers_zero(job):
    plan, store = training_plan(job, {"model.max_ids": 20})
    trainer, reader = Trainer(plan, store.reader()), store.reader()
    trainer.run()
    numbers = np.array([n for name in ("film", "user") for n in node_numbers(store, name).values()])
    has_row = trainer.network.ids.eval()(reader.gather(reader.keys, numbers), 0, None).any(dim=1).numpy()
    degrees = reader.degrees(plan.training[0].edges, numbers)
    assert has_row.sum() == 20
    assert degrees[has_row].min() >= degrees[~has_row].max()


def test_a_step_updates_only_the_rows_that_it_read(job):
    plan, store = training_plan(job, {"train.batch_size": 2, "train.negatives": 2, "model.fanouts": [1]})
    trainer = Trainer(plan, store.reader())
    table, step = trainer.network.ids, trainer.objective.prepare(trainer.reader, trainer.process_group, 0)
    before = table.vectors.clone()
    trainer.backward(step), trainer._update(step)
    changed = table.keys[(table.vectors != before).any(dim=1)[:-1]].numpy().view(np.uint64)
    assert set() < set(changed) <= set(step.batch.keys)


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


def test_pinsage_also_trains_on_labels_with_isolated_nodes(tmp_path, tables):
    job = make_job(tmp_path, *tables)
    assert shardsage.run(job, PINSAGE | LONGER | {"model.dropout": 0})["evaluate"]["test"]["accuracy"] > 0.7
    assert np.isfinite(vectors(job)).all()


def test_newer_edges_count_more(tmp_path):
    films, log = ratings()
    job = make_link_job(tmp_path, films, log | {"timestamp": log["src"]})  # later users came later
    plan, store = training_plan(job, {"train.batch_size": 960, "train.recency": 8})
    trainer = Trainer(plan, store.reader())
    (group,) = trainer.objective.prepare(trainer.reader, trainer.process_group, 0).draws[0].extra
    weights, users = dict(zip(group.seeds, group.weights, strict=False)), node_numbers(store, "user")
    assert [weights[users[u]] / weights[users[0]] for u in (60, 119)] == pytest.approx([8**0.5, 8], rel=0.03)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_pinsage_with_learned_ids_publishes_what_training_computes(job, layers):
    settings = PINSAGE | {"model.fanouts": [2] * layers}
    shardsage.run(job, settings)
    plan, store = training_plan(job, settings)
    network = load_network(str(model_folder(job)), model_card(job))
    sampler = Sampler(plan.validation.hops, StoredFeatures(plan.validation.inputs, np.float32), False)
    batch = sampler.batch(store.reader(), np.array(list(node_numbers(store, "user").values())))
    np.testing.assert_allclose(vectors(job, "user"), network(batch), atol=1e-5)
