"""Predictions are part of a run, on every night and under every verb."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError, RunError

from tests.graphs import published, write
from tests.payments import payments, payments_job, predictions
from tests.runs import flip_a_bit, manifest


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    shardsage.run(job_in(folder), {"train.max_steps": 3}, run_id="one")
    return folder / "out"


def job_in(folder):
    accounts, paid = payments(200)
    job = payments_job(folder, accounts, paid, paid)
    job["nodes"]["account"]["label"] = "tier"
    return job


@pytest.fixture
def job(tmp_path, first_night):
    shutil.copytree(first_night, tmp_path / "out")
    return job_in(tmp_path)


def ask(job, rows):
    write(job["labels"]["fraud"]["path"], {name: own[rows] for name, own in payments(200)[1].items()})


def test_every_row_of_the_table_has_one_with_the_users_ids_and_time(job):
    rows, paid = predictions(job), pa.table(payments(200)[1])
    assert rows.column_names == ["src", "dst", "timestamp", "ref", "prediction", "score", "probability"]
    assert rows.columns[:4] == paid.select(["payer", "payee", "time", "ref"]).columns
    assert sum(file["rows"] for file in manifest(job, "one")["predictions"].values()) == 200 + 60


@pytest.mark.parametrize(("count", "labels"), [(0, {"fraud": []}), (1, {"fraud": [None]}), (7, {})])
def test_tonights_rows_need_no_label_and_no_training(job, count, labels):
    rows = {name: own[200 - count :] for name, own in payments(200)[1].items() if name != "fraud"}
    write(job["labels"]["fraud"]["path"], rows | labels)
    result = shardsage.embed(job, run_id="two")
    assert "train" not in result and result["embed"]["predicted"]["fraud"] == count
    np.testing.assert_allclose(
        predictions(job)["probability"], predictions(job, run="one")["probability"][200 - count :], atol=1e-6
    )
    assert "test" not in shardsage.evaluate(job)["evaluate"]["labels"]["fraud"]


def test_a_feature_may_be_null_in_all_of_tonights_rows(job, tmp_path):
    lines = ["payer,payee,time,amount,ref", "003,004,190,,a", "005,004,195,1.5,b"]
    found = []
    for count in (2, 3):
        (tmp_path / "new.csv").write_text("\n".join(lines[:count]))
        shardsage.embed(job, {"labels.fraud.path": str(tmp_path / "new.csv")})
        found.append(predictions(job)["probability"][0].as_py())
    assert found[0] == pytest.approx(found[1], abs=1e-6)


def test_since_gives_the_answers_of_a_full_run(job):
    accounts = payments(200)[0]
    opened = np.where(
        accounts["id"] == payments(200)[1]["payer"][0], 100, accounts["opened"]
    )  # as it first pays
    write(job["nodes"]["account"]["path"], accounts | {"opened": opened})
    ask(job, slice(50, None))
    shardsage.embed(job, run_id="since", since="one")
    patched = published(job, "account")["probability"]
    shardsage.embed(job, run_id="full")
    np.testing.assert_allclose(patched, published(job, "account")["probability"], atol=1e-6)
    for name, by in (("fraud", "ref"), ("account", "id")):
        np.testing.assert_allclose(
            *(predictions(job, name, run, by)["score"] for run in ("since", "full")), atol=1e-6
        )


def test_only_answers_the_rows_whose_first_node_is_listed(job):
    shardsage.embed(job, run_id="few", only=pa.table({"id": ["003", "040", "041"]}))
    whole, few = predictions(job, run="one"), predictions(job, run="few")
    whole = whole.filter(np.isin(whole["src"], ["003", "040", "041"]))
    assert few["ref"] == whole["ref"] and len(predictions(job, "account", "few", "id")) == 3
    np.testing.assert_allclose(few["probability"], whole["probability"], atol=1e-6)


def test_replace_verify_rollback_and_prune_know_them(job):
    folder = Path(job["workdir"], "predictions")
    ask(job, slice(100))
    shardsage.embed(job, run_id="one", replace=True)
    assert len(predictions(job)) == 100 and [path.name for path in folder.iterdir()] == ["one"]
    ask(job, slice(50))
    shardsage.embed(job, run_id="two")
    shutil.copy(folder / "two/fraud/part-00000.parquet", stray := folder / "two/fraud/more.parquet")
    with pytest.raises(RunError, match="is not in the manifest"):
        shardsage.verify(job)
    stray.rename(mine := folder / "one/mine.parquet")
    flip_a_bit(folder / "one/fraud/part-00001.parquet")
    with pytest.raises(RunError, match=r"part-00001\.parquet is missing or damaged"):
        shardsage.rollback(job, "one")
    shardsage.prune(job, keep=1)
    assert list((folder / "one").rglob("*")) == [mine]


def test_a_users_files_in_their_place_are_not_overwritten(job):
    write(Path(job["workdir"], "predictions/two/fraud/part-00000.parquet"), {"mine": [1]})
    with pytest.raises(JobError, match="holds files that no manifest lists"):
        shardsage.embed(job, run_id="two")
