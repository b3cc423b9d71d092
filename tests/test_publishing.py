"""Run ids, the checks before LATEST moves, retraining, and looking after old runs."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from safetensors.numpy import load_file
from shardsage import JobError, RunError
from shardsage.publish import run_ids
from shardsage.storage import lease

from tests.graphs import make_job, make_link_job, model_folder, published, ratings, vectors, write

pytestmark = pytest.mark.usefixtures("inline")


def latest(job):
    return Path(job["workdir"], "embeddings/LATEST").read_text().strip()


def manifest(job, run):
    return json.loads(Path(job["workdir"], "embeddings", run, "_manifest.json").read_text())


def drop_edges(job, tables, count):
    write(job["edges"]["link"]["path"], {name: column[count:] for name, column in tables[1].items()})


def test_dated_folders_and_backfills(job, tables, tmp_path):
    for day in (1, 2, 3):
        write(
            tmp_path / f"2027-01-0{day}/edges.parquet",
            {name: column[day:] for name, column in tables[1].items()},
        )
    job["edges"]["link"]["path"] = f"{tmp_path}/{{run_id}}/edges.parquet"
    with pytest.raises(JobError, match="needs --run-id"):
        shardsage.train(job)
    shardsage.run(job, run_id="2027-01-02")
    assert list(shardsage.embed(job, run_id="2027-01-03")) == ["ingest", "embed"]
    assert shardsage.status(job)["embed"]["state"] == "current"
    assert not shardsage.embed(job, run_id="2027-01-01")["embed"]["latest"]
    assert shardsage.embed(job)["embed"]["run"] == "2027-01-03"  # not the backfill's tables
    again = shardsage.embed(job, run_id="2027-01-02")
    assert (list(again), again["embed"]["skipped"], latest(job)) == (["embed"], True, "2027-01-03")
    shardsage.embed(job, run_id="2027-01-01", latest=True)
    assert latest(job) == "2027-01-01"
    assert shardsage.prune(job, keep=1)["prune"]["runs"] == ["2027-01-02"]


@pytest.mark.parametrize(
    ("run", "current", "expected"),
    [
        ("20261231", "2027-01-02", True),
        ("night-2027-01-02T03:00", "night-2027-01-02T04:00", True),
        ("2027-01-02-again", "2027-01-02", False),
        ("2026-01-01", "a20270102fffffff", False),
        ("first", "2027-01-02", False),
    ],
)
def test_what_counts_as_a_backfill(run, current, expected):
    assert run_ids.is_backfill(run, current) == expected


def test_a_replacement_survives_a_crash_at_every_write_and_latest_stays_whole(job, tables, monkeypatch):
    job["graph"] = {"shards": 1}
    shardsage.run(job, run_id="night")
    check, steps_left = lease._check, 0

    def crashing(*arguments):
        nonlocal steps_left
        if (steps_left := steps_left - 1) < 0:
            raise KeyboardInterrupt
        check(*arguments)

    for night, allowed in enumerate(count(2, 2), 1):
        drop_edges(job, tables, night), shardsage.ingest(job)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            steps_left = allowed
            patch.setattr(lease, "_check", crashing)
            shardsage.embed(job, run_id="night", replace=True)
        assert shardsage.verify(job)["verify"]["rows"] == 300
        shardsage.embed(job, run_id="night", replace=True)
        assert manifest(job, latest(job))["graph"] == shardsage.status(job)["ingest"]["graph"]
        assert sorted(path.name for path in Path(job["workdir"], "embeddings").iterdir()) == ["LATEST", "night"]
        if steps_left >= 0:
            break
    assert night > 8


@pytest.mark.parametrize("verb", [shardsage.embed, shardsage.run])
def test_a_half_delivered_table_is_not_published_and_the_whole_one_then_is(job, tables, verb):
    shardsage.run(job, run_id="a")
    drop_edges(job, tables, 750)
    with pytest.raises(
        JobError, match=r"edges\.link has 7\d\d rows, where the run a had 1,4\d\d.*half delivered"
    ):
        verb(job, run_id="b")
    assert (latest(job), len(list(Path(job["workdir"]).glob("models/*/")))) == ("a", 1)
    drop_edges(job, tables, 5)
    verb(job, run_id="b")
    assert latest(job) == "b"


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda x: -x, {}, "drifted"),
        (lambda x: 0 * x, {"edges.link.weight": "none"}, "collapsed"),
        (lambda x: 1e30 * x, {"publish.max_drift": 0.001}, "drifted"),
    ],
)
def test_bad_vectors_are_not_published(tmp_path, tables, change, settings, message):
    job = make_job(tmp_path, tables[0], tables[1] | {"none": np.zeros(1500)})
    shardsage.run(job, settings, run_id="a")
    write(tmp_path / "nodes.parquet", tables[0] | {"x": list(change(np.array(tables[0]["x"].to_pylist())))})
    with pytest.raises(JobError, match=message):
        shardsage.embed(job, settings, run_id="b")
    assert latest(job) == "a"
    assert not Path(job["workdir"], "embeddings/b/_manifest.json").exists()
    assert shardsage.embed(job, settings | {"publish": {"max_drift": 2, "min_spread": 0}}, run_id="b")["embed"][
        "latest"
    ]


def test_growth_can_be_bounded(job, tables):
    drop_edges(job, tables, 1000), shardsage.run(job), drop_edges(job, tables, 0)
    with pytest.raises(JobError, match="max_growth"):
        shardsage.embed(job, {"publish.max_growth": 1})


def test_a_model_that_validates_worse_does_not_become_current(job, tables, tmp_path):
    job["train"] |= {"epochs": 15}
    shardsage.run(job, run_id="a")
    first, nodes = model_folder(job), tables[0]
    wrong = np.where(nodes["split"] == "train", (nodes["label"] + 1) % 3, nodes["label"])
    write(tmp_path / "nodes.parquet", nodes | {"label": wrong})
    for _ in range(2):  # the rerun trains nothing, and does not let it in either
        entry = shardsage.train(job)["train"]
        assert entry["verdict"]["score"] < 0.6 < entry["verdict"]["score_to_match"]
        assert (entry["current"], model_folder(job)) == (False, first)
    assert shardsage.status(job)["train"]["state"] == "current"

    write(tmp_path / "nodes.parquet", nodes), drop_edges(job, tables, 3)
    result = shardsage.run(job, run_id="b")
    assert result["train"]["current"] and result["train"]["verdict"]["against"] == first.name
    assert (manifest(job, "b")["space_changed"], manifest(job, "b")["previous"]) == (True, "a")


def test_without_held_out_rows_the_loss_decides(job, tables):
    shardsage.train(job, {"train.objective": "unsupervised"}), drop_edges(job, tables, 3)
    entry = shardsage.train(job, {"train.objective": "unsupervised"})["train"]
    assert entry["current"] and entry["verdict"]["metric"] == "loss"


def test_a_warm_start_keeps_the_space_and_the_ids_vectors(tmp_path):
    films, log = ratings()
    job = make_link_job(tmp_path, films, log, train={"warm_start": True})
    shardsage.run(job)
    parent, before = model_folder(job), vectors(job, "film")
    newcomer = pa.table({"src": [-1] * 3, "dst": films["id"][:3], "split": ["train"] * 3})
    write(tmp_path / "edges.parquet", pa.concat_tables([pa.table(log), newcomer]))
    gentle = {"train.learning_rate": 1e-6, "train.id_learning_rate": 1e-6}
    assert shardsage.run(job, gentle)["train"]["parent"] == parent.name
    np.testing.assert_allclose(vectors(job, "film")[3:], before[3:], atol=1e-2)
    sizes = [
        len(load_file(folder / "weights.safetensors")["ids.keys"]) for folder in (parent, model_folder(job))
    ]
    assert sizes[1] == sizes[0] + 1
    assert shardsage.run(job, gentle) == {}
    assert shardsage.train(job, {"model.dim": 8})["train"]["parent"] is None


def test_rollback_and_verify(job, tables):
    shardsage.run(job, run_id="a")
    rows, model = published(job), model_folder(job)
    shardsage.run(job, {"seed": 1}, run_id="b")
    assert shardsage.rollback(job)["rollback"]["from"] == "b"
    assert published(job).equals(rows)
    shardsage.embed(job, run_id="b")
    assert latest(job) == "a"
    shardsage.rollback(job, "a", with_model=True)
    assert model_folder(job) == model

    part = next(Path(job["workdir"], "embeddings/b/node").iterdir())
    (stray := part.with_name("copy.parquet")).write_bytes(part.read_bytes())
    with pytest.raises(RunError, match=r"copy\.parquet is not in the manifest"):
        shardsage.verify(job, "b")
    stray.unlink(), part.write_bytes(part.read_bytes()[:-1])
    with pytest.raises(RunError, match=f"{part.name} is missing or damaged"):
        shardsage.rollback(job, "b")
    assert latest(job) == "a"


def test_retention_deletes_only_what_shardsage_wrote_and_was_asked_to(job):
    runs = Path(job["workdir"], "embeddings")
    for seed, name in enumerate("abcd"):
        shardsage.run(job, {"seed": seed}, run_id=name)
    shardsage.rollback(job, "a")
    mine = [runs / "b/notes.txt", runs / "b/node/index.faiss", runs / "mine/node/part-00000.parquet"]
    for path in [*mine, runs / "killed/_unfinished", runs / "killed/node/part-00000.parquet"]:
        path.parent.mkdir(parents=True, exist_ok=True), path.write_text("x")
    entry = shardsage.prune(job)["prune"]
    assert (entry["runs"], entry["unfinished"], len(entry["kept"])) == ([], ["killed"], 4)

    entry = shardsage.prune(job, keep=1, models=True)["prune"]
    assert (entry["runs"], entry["kept"], len(entry["models"])) == (["c", "b"], ["d", "a"], 2)
    assert sorted(path.name for path in runs.iterdir()) == ["LATEST", "a", "b", "d", "mine"]
    assert sorted(path for path in (runs / "b").rglob("*.*")) == sorted(mine[:2]) and mine[2].exists()
    assert shardsage.verify(job)["verify"]["run"] == "a"
    shardsage.embed(job, {"publish.keep": 2}, run_id="e", since="d")
    assert shardsage.prune(job)["prune"]["kept"] == ["e", "d", "a"]
