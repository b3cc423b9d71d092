"""Run ids: new, repeated, dated and replaced."""

from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import shardsage
from shardsage import JobError, RunError
from shardsage.publish import run_ids
from shardsage.storage import lease
from shardsage.tables import reading as reading

from tests.graphs import make_link_job, ratings, write
from tests.runs import drop_edges, latest, manifest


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


def test_tables_of_changes_never_claim_to_fit_an_id_that_has_had_other_rows(job, tables):
    def since(run):
        return manifest(job, run)["changes"]["since"]

    shardsage.run(job, run_id="a"), drop_edges(job, tables, 1)
    shardsage.embed(job, run_id="b", since="a")
    assert since("b") == "a"
    shardsage.embed(job, run_id="a", replace=True)
    shardsage.embed(job, run_id="c", since="a")
    assert since("b") == since("c") == "a~replaced"
    shardsage.verify(job, "b"), shardsage.prune(job, keep=1)
    shardsage.embed(job, run_id="b"), shardsage.embed(job, run_id="d", since="b")  # b comes back after a prune
    assert since("d") == "b~replaced"


@pytest.mark.parametrize("file", ["_manifest.json", "node/part-00001.parquet"])
def test_both_pieces_of_advice_about_a_damaged_run_work(job, tables, file):
    shardsage.run(job, run_id="a"), drop_edges(job, tables, 1)
    shardsage.embed(job, run_id="b", since="a")
    Path(job["workdir"], "embeddings/b", file).write_bytes(b"")
    with pytest.raises(RunError, match=r"embed --run-id b --replace.*rollback"):
        shardsage.verify(job)
    assert shardsage.rollback(job)["rollback"]["run"] == "a"
    shardsage.embed(job, run_id="b", replace=True)
    assert shardsage.verify(job)["verify"]["run"] == "b"
    assert not Path(job["workdir"], "changes/b").exists()


def test_damaged_records_stop_no_later_night(job, tables):
    job["publish"] = {"keep": 2}
    shardsage.run(job, run_id="a"), shardsage.embed(job, run_id="b")
    for pattern in ("embeddings/*/_manifest.json", "_*.json", "_graph/*/manifest.json", "evaluations/*.json"):
        for path in Path(job["workdir"]).glob(pattern):
            path.write_text("{}")
    entry = shardsage.embed(job, run_id="c", since="LATEST")["embed"]
    assert entry["latest"] and entry["space_changed"] and "run b is missing or damaged" in entry["unchecked"][0]
    assert shardsage.prune(job, keep=1)["prune"]["unreadable"] == ["a", "b"]
    Path(job["workdir"], "embeddings/LATEST").write_bytes(b"c\0\xff")
    assert "LATEST is damaged" in shardsage.embed(job, run_id="d")["embed"]["unchecked"][0]


def test_names_may_have_any_letters(tmp_path):
    job = make_link_job(tmp_path / "josé", *ratings())
    job["nodes"] = {"映画": job["nodes"]["film"]}
    job["edges"] = {"évalue": job["edges"]["link"] | {"src_type": "étudiant", "dst_type": "映画"}}
    shardsage.run(job, run_id="été"), shardsage.embed(job, run_id="冬", since="été")
    assert shardsage.recommend(job, k=1)["recommend"]["rows"] == len(shardsage.vectors(job, "étudiant"))
    assert shardsage.rollback(job)["rollback"]["run"] == latest(job) == "été"
    shardsage.rollback(job, "冬")
    assert shardsage.prune(job, keep=1)["prune"]["runs"] == ["été"]
