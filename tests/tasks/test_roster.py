"""A model carries its split: no later command or table has rows that it learned scored as held out."""

import json

import numpy as np
import pytest
import shardsage
from shardsage import RunError
from shardsage.store.snapshot import Split
from shardsage.tasks import roster

from tests.graphs import make_job, make_link_job, model_folder, open_task, write

COUNT = 1000
MEMORISING = {"epochs": 12, "learning_rate": 0.03, "batch_size": 200, "patience": None}
EDGES = {"src": np.arange(COUNT), "dst": np.arange(COUNT)[::-1]}


@pytest.fixture
def nodes():
    rng = np.random.default_rng(0)
    return {"id": range(COUNT), "x": list(rng.normal(size=(COUNT, 300))), "label": rng.integers(5, size=COUNT)}


def memorising(folder, nodes):
    job = make_job(folder, nodes, EDGES, model={"dropout": 0, "input_dropout": 0, "dim": 32}, train=MEMORISING)
    return job, shardsage.run(job)["evaluate"]


def drawn(seed, count=COUNT):
    return np.random.default_rng(seed).choice(["train", "test"], count, p=[0.45, 0.55])


@pytest.mark.parametrize("first_release", [False, True])
def test_no_setting_of_a_later_command_moves_the_split(tmp_path, nodes, first_release):
    job, honest = memorising(tmp_path, nodes)
    if first_release:
        card = model_folder(job) / "model.json"
        card.write_text(json.dumps({k: v for k, v in json.loads(card.read_text()).items() if k != "splits"}))
    for overrides in ({"seed": 1}, {"seed": 2, "train.inductive": True}, {"train.objective": "link"}):
        assert shardsage.evaluate(job, overrides)["evaluate"]["test"] == honest["test"]


def test_a_split_column_that_is_drawn_anew_scores_only_rows_held_out_both_times(tmp_path, nodes):
    job, _ = memorising(tmp_path, nodes | {"split": drawn(0)})
    write(tmp_path / "nodes.parquet", nodes | {"split": drawn(1)})
    shardsage.embed(job)
    scores = shardsage.evaluate(job)["evaluate"]["test"]
    assert scores["nodes"] == ((drawn(0) == "test") & (drawn(1) == "test")).sum()
    assert scores["accuracy"] < 0.28


def test_new_rows_are_scored_but_not_learned_ones_with_a_new_time(tmp_path, nodes):
    first = {name: column[:800] for name, column in nodes.items()} | {"timestamp": np.arange(800)}
    job = make_job(tmp_path, first, {"src": [0], "dst": [1]}, train={"epochs": 1})
    assert shardsage.run(job)["evaluate"]["test"]["nodes"] == 80
    write(
        tmp_path / "nodes.parquet", nodes | {"timestamp": np.where(np.arange(COUNT) < 100, 5000, range(COUNT))}
    )
    shardsage.embed(job)
    scores = shardsage.evaluate(job)["evaluate"]
    assert (scores["val"]["nodes"], scores["test"]["nodes"], scores["test"]["of"]) == (80, 280, 380)


def test_a_renamed_type_hashes_to_another_split_but_is_not_flattered(tmp_path, nodes):
    job, honest = memorising(tmp_path, nodes)
    job["nodes"] = {"paper": job["nodes"]["node"]}
    shardsage.embed(job, {"publish.max_shrink": 1})
    assert 0 < shardsage.evaluate(job)["evaluate"]["test"]["nodes"] < honest["test"]["nodes"] / 3


def test_a_warm_start_inherits_what_its_parent_has_learned(tmp_path, nodes):
    job, _ = memorising(tmp_path, nodes | {"split": drawn(0)})
    write(tmp_path / "nodes.parquet", nodes | {"split": drawn(1)})
    result = shardsage.run(
        job, {"train.warm_start": True, "train.max_steps": 1, "train.promotion_margin": None}
    )
    assert result["train"]["parent"]
    assert result["evaluate"]["test"]["nodes"] == ((drawn(0) == "test") & (drawn(1) == "test")).sum()


def test_edges_keep_their_relation_and_their_split(tmp_path):
    src, dst = np.unique(np.random.default_rng(0).integers(300, size=(2, 3000)), axis=1)
    log = {"src": src, "dst": dst, "split": drawn(0, len(src))}
    job = make_link_job(tmp_path, {"id": range(300)}, log, train=MEMORISING | {"relation": "link"})
    job["edges"]["other"] = job["edges"]["link"] | {
        "path": write(tmp_path / "other.parquet", log),
        "split": None,
        "messages": False,
    }
    honest = shardsage.run(job)["evaluate"]["test"]
    assert shardsage.evaluate(job, {"seed": 1, "train.relation": "other"})["evaluate"]["test"] == honest
    write(tmp_path / "edges.parquet", log | {"split": drawn(1, len(src))})
    shardsage.embed(job, {"publish.max_drift": 2})
    assert shardsage.evaluate(job)["evaluate"]["test"]["recall@20"] < 1.5 * 20 / 300


def test_a_sampled_roster_never_takes_a_learned_row_for_a_held_out_one(tmp_path, nodes, monkeypatch):
    monkeypatch.setattr(roster, "MAX_LISTED", 60)
    task = open_task(make_job(tmp_path, nodes, EDGES))
    assert len(task.roster.keys) < 4 * 60
    for split in (Split.TRAIN, Split.VAL, Split.TEST):
        examples, reader = task.examples(split), task.store.reader()
        found = task.roster.split_of(reader, examples.seeds(reader, examples.table.sample(COUNT, np.uint64(0))))
        assert (found <= split).all()
        assert (found == split).sum() > 40


def test_the_roster_travels_with_its_model_and_damage_is_refused(job, tables, tmp_path):
    shardsage.train(job)
    other = make_job(tmp_path / "other", tables[0], {name: column[1:] for name, column in tables[1].items()})
    shardsage.embed(other, model=job["workdir"])
    assert shardsage.evaluate(other)["evaluate"]["test"]["nodes"] == (tables[0]["split"] == "test").sum()
    next((tmp_path / "other/out/models").glob("*/splits.safetensors")).write_bytes(b"")
    with pytest.raises(RunError, match="does not match its checksum"):
        shardsage.evaluate(other, {"seed": 1})
