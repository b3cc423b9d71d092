"""Link training on a dated log, where each step predicts what came next from what came before."""

from dataclasses import asdict, replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import shardsage
from shardsage import JobError
from shardsage.sampling.views import GraphView
from shardsage.store.snapshot import Split
from shardsage.train.loop import Trainer
from shardsage.train.plan import make_plan

from tests.graphs import make_link_job, model_card, neighbor_ids, open_task, vectors, write

USERS, FILMS, EVENTS = 200, 60, 3000
SETTINGS = {"model.dim": 32, "model.fanouts": [20], "train.epochs": 4, "train.batch_size": 64}


def trending_log(events=EVENTS, seed=0):
    """Users of four tastes. Every 150 events another film is the one that a third of them watch."""
    rng, times = np.random.default_rng(seed), np.arange(events)
    users = rng.integers(USERS, size=events)
    by_taste = rng.integers(FILMS // 4, size=events) * 4 + users % 4
    return {"src": users, "dst": np.where(rng.random(events) < 0.3, times // 150, by_taste), "timestamp": times}


def job_of(folder, log, **sections):
    job = make_link_job(folder, {"id": np.arange(FILMS)}, log, **sections)
    del job["nodes"]["film"]["display"]
    job["nodes"]["user"] = {"path": write(folder / "users.parquet", {"id": np.arange(USERS + 1)})}
    return job


def scores(job):
    """The last user has no history."""
    return vectors(job, "user") @ vectors(job, "film").T


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = job_of(tmp_path_factory.mktemp("trained"), trending_log())
    shardsage.run(job, SETTINGS)
    return job


def test_users_get_their_taste_and_a_newcomer_what_is_popular_now(trained):
    assert model_card(trained).architecture.aggregator == "history"
    found = scores(trained)
    assert found[USERS].argmax() == 19
    assert np.mean(found[:USERS, 20:].argmax(axis=1) % 4 == np.arange(USERS) % 4) > 0.9


def test_embedding_alone_refreshes_the_trend_and_since_and_only_agree_with_it(trained, tmp_path):
    job, model = job_of(tmp_path / "a", trending_log()), trained["workdir"]
    shardsage.embed(job, SETTINGS, model=model, run_id="before")
    added = {"src": np.arange(60), "dst": np.full(60, 47), "timestamp": EVENTS + np.arange(60)}
    log = {name: np.append(column, added[name]) for name, column in trending_log().items()}
    job, afresh = job_of(tmp_path / "a", log), job_of(tmp_path / "b", log)
    shardsage.embed(job, SETTINGS, model=model, since="before")
    shardsage.embed(afresh, SETTINGS, model=model)
    assert scores(job)[USERS].argmax() == 47
    np.testing.assert_allclose(scores(job), scores(afresh), atol=1e-5)
    listed = write(tmp_path / "only.parquet", {"id": [47], "type": ["film"]})
    path = shardsage.embed(job, SETTINGS, model=model, only=listed)["embed"]["path"]
    row = pq.read_table(f"{path}/film")["embedding"][0].as_py()
    np.testing.assert_allclose(row, vectors(job, "film")[47], atol=1e-5)


def test_a_new_user_is_embedded_from_what_they_watch_now(trained):
    embedder, films = shardsage.load(trained), vectors(trained, "film")
    np.testing.assert_allclose(embedder.embed(node_type="user"), vectors(trained, "user")[USERS], atol=1e-5)
    for taste in range(4):
        vector = embedder.embed(neighbors=list(range(20 + taste, 40, 4)), node_type="user")
        assert (films[40:] @ vector).argmax() % 4 == taste


def test_nothing_from_a_steps_limit_on_reaches_the_step(tmp_path):
    """In any relation. The same seeds are embedded from two graphs that agree only before the limit."""
    logs = {"link": trending_log(), "saw": trending_log(seed=1)}

    def objective_of(folder, logs):
        job = job_of(folder, logs["link"], train={"relation": "link"})
        job["edges"]["saw"] = job["edges"]["link"] | {"path": write(folder / "saw.parquet", logs["saw"])}
        task = open_task(job, SETTINGS | {"model.fanouts": [5, 5], "model.id_embeddings": True})
        plan = make_plan(task, "model")
        return Trainer(plan, task.store.reader()), task._log(plan.config)

    trainer, _ = objective_of(tmp_path / "a", logs)
    step = trainer.objective.prepare(trainer.reader, trainer.process_group, 1)
    (draw,) = step.draws
    assert 100 < draw.limit < 2300 and step.batch.id_vectors.any()
    later, others = np.arange(EVENTS) >= draw.limit, trending_log(seed=2)
    changed = {
        name: log | {end: np.where(later, others[end], log[end]) for end in ("src", "dst")}
        for name, log in logs.items()
    }
    other, other_log = objective_of(tmp_path / "b", changed)
    placed_at = next(
        time for time, own in trainer.plan.training.terms[0].places.items() if own == draw.id_vectors
    )
    # The clock's unit is a constant of the model, like its weights.
    sampler = other.objective.samplers[0].before(draw.limit, other_log.places(placed_at))
    unit = trainer.plan.config.transforms.pace.unit
    hops = [
        replace(h, history=replace(h.history, clock=replace(h.history.clock, unit=unit))) for h in sampler.hops
    ]
    batch = replace(sampler, hops=tuple(hops)).batch(other.reader, draw.seeds, 1)
    assert len(batch.blocks[0].nodes) > 100
    np.testing.assert_equal(asdict(batch), asdict(step.batch))


def test_a_dated_log_gives_the_same_rows_however_it_is_cut(trained, tmp_path):
    job = job_of(tmp_path, trending_log(), graph={"shards": 7})
    shardsage.run(job, SETTINGS)
    np.testing.assert_allclose(scores(job), scores(trained), atol=1e-3)


def test_each_behaviour_has_its_own_weight(tmp_path):
    """Carts follow a user's taste, and clicks, which are more and newer, do not."""
    rng = np.random.default_rng(0)
    users, times = rng.integers(USERS, size=(3, EVENTS)), np.arange(EVENTS)
    films = rng.integers(FILMS // 4, size=(3, EVENTS)) * 4 + users % 4
    bought, carts = ({"src": users[i], "dst": films[i], "timestamp": times} for i in range(2))
    clicks = {"src": users[2], "dst": rng.integers(FILMS, size=EVENTS), "timestamp": times}
    job = job_of(tmp_path, bought)
    for name, log in {"cart": carts, "click": clicks}.items():
        job["edges"][name] = job["edges"]["link"] | {"path": write(tmp_path / f"{name}.parquet", log)}
    job["edges"]["link"]["messages"] = False
    shardsage.run(job, SETTINGS)
    assert np.mean(scores(job)[:USERS].argmax(axis=1) % 4 == np.arange(USERS) % 4) > 0.95
    embedder = shardsage.load(job)
    for taste in range(4):
        neighbors = {"cart": [taste, taste + 4], "click": [taste + 1, taste + 5, taste + 9]}
        assert (vectors(job, "film") @ embedder.embed({}, neighbors, node_type="user")).argmax() % 4 == taste


def test_repeat_purchases_are_predicted(tmp_path):
    """Each user has one staple, which half of their purchases repeat. The others follow their taste."""
    rng = np.random.default_rng(0)
    users, staples = rng.integers(USERS, size=EVENTS), rng.integers(FILMS, size=USERS)
    films = np.where(
        rng.random(EVENTS) < 0.5, staples[users], rng.integers(FILMS // 4, size=EVENTS) * 4 + users % 4
    )
    job = job_of(tmp_path, {"src": users, "dst": films, "timestamp": np.arange(EVENTS)})
    shardsage.run(job, SETTINGS)
    assert np.mean(scores(job)[:USERS].argmax(axis=1) == staples) > 0.7


def test_pinsage_pools_its_walks_into_the_same_model(trained, tmp_path):
    shardsage.run(job := job_of(tmp_path, trending_log(), model={"kind": "pinsage"}), SETTINGS)
    ours, usual = (model_card(own).validation["recall@20"] for own in (job, trained))
    assert ours > 0.95 * usual
    assert scores(job)[USERS].argmax() == 19
    assert np.abs(vectors(job, "film") - vectors(trained, "film")).max() > 0.05


def test_a_film_without_events_is_placed_by_its_features(tmp_path):
    """No film joins the catalogue in training, so only id dropout can teach that."""
    job = job_of(tmp_path, trending_log())
    films = {"id": np.arange(FILMS + 4), "genre": [str(film % 4) for film in range(FILMS + 4)]}
    job["nodes"]["film"] = {"path": write(tmp_path / "films.parquet", films), "features": ["genre"]}
    shardsage.run(job, SETTINGS)
    assert np.mean(scores(job)[:USERS, FILMS:].argmax(axis=1) == np.arange(USERS) % 4) > 0.9


def test_the_seed_hardly_moves_the_scores(trained, tmp_path):
    shardsage.run(job := job_of(tmp_path, trending_log()), SETTINGS | {"seed": 1})
    ours, theirs = (own - own.mean(axis=1, keepdims=True) for own in (scores(job), scores(trained)))
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("settings", "aggregator"),
    [
        ({"model.aggregator": "attention"}, "attention"),
        ({"model.backend": "dgl"}, "mean"),
        ({"train.loss": "margin"}, "mean"),
        ({"edges.link.directed": True}, "mean"),
    ],
)
def test_a_job_that_asks_for_something_else_gets_it(tmp_path, settings, aggregator):
    assert open_task(job_of(tmp_path, trending_log(300)), settings).aggregator == aggregator


@pytest.mark.parametrize("settings", [{"model.dim": 4}, {"model.dense_layers": 1}])
def test_a_short_log_that_begins_with_an_import_trains_any_network(tmp_path, settings):
    job = job_of(tmp_path, trending_log(300) | {"timestamp": np.arange(300).clip(150)})
    shardsage.train(job, settings)
    shardsage.embed(job, settings)
    assert model_card(job).architecture.aggregator == "history"
    assert np.isfinite(scores(job)).all() and scores(job)[USERS].argmax() in (0, 1)


def test_a_log_of_one_instant_has_no_history(tmp_path):
    job = job_of(tmp_path, trending_log(300) | {"timestamp": np.full(300, 7)})
    assert open_task(job).aggregator == "mean"
    with pytest.raises(JobError, match="timestamp with several values"):
        shardsage.train(job, {"model.aggregator": "history"})


@pytest.mark.parametrize("dated", [False, True])
def test_a_repeat_among_the_test_rows_does_not_erase_the_purchase_before_it(tmp_path, dated):
    log = {"src": [0, 0, 1, 1], "dst": [5, 5, 5, 6], "split": ["train", "test", "test", "train"]}
    task = open_task(job_of(tmp_path, log | ({"timestamp": [1, 3, 4, 2]} if dated else {})))
    assert len(task.examples(Split.TRAIN)) == 2
    assert len(task.examples(Split.TEST)) == 1
    for view in (task.view(Split.TRAIN), GraphView(weighted=False)):
        lists = neighbor_ids(task.store, view.neighbors(task.store), "user")
        assert (lists[0], lists[1]) == ([5], [6])
