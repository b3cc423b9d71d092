"""Three hosts that share no disk, with everything on a real S3 server, and each fault in each stage."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import shardsage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import faults
from tests.graphs import make_job, vectors
from tests.payments import predictions
from tests.testbed import PATH, SECRET, isolated

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("CI") and not shutil.which("weed", path=PATH), reason="needs SeaweedFS"
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    result = isolated("tests.faults", "matrix", folder, capture_output=True, timeout=2700)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder


@pytest.fixture
def undisturbed(folder):
    return json.loads((folder / "undisturbed.json").read_text())


def test_jobs_go_in_through_ray_job_submit_and_end_with_a_true_status(undisturbed):
    assert undisturbed["statuses"] == [1, 0, 0]
    assert "10.77.0.12, 10.77.0.13 cannot reach the workdir" in undisturbed["log"]
    assert "Traceback" not in undisturbed["log"]
    train = json.loads(re.search(r'^\{"ingest".*', undisturbed["log"], re.MULTILINE)[0])["train"]
    assert train["workers"] == 2 <= undisturbed["busy_hosts"]
    assert train["remote_bytes"] > 0


def test_three_hosts_give_the_embeddings_of_one(folder, tmp_path):
    fetched = {"workdir": str(folder / "undisturbed")}
    job = make_job(tmp_path, *faults.tables(), train=faults.JOB["train"] | {"workers": 1})
    shardsage.embed(job, model=fetched["workdir"])
    np.testing.assert_allclose(vectors(fetched), vectors(job), atol=1e-5)
    alone = job | {"workdir": str(tmp_path / "alone")}  # trained on one host, too
    shardsage.run(alone)
    np.testing.assert_allclose(vectors(fetched), vectors(alone), atol=1e-3)


def test_a_users_layer_goes_in_with_the_working_directory_and_hosts_copy_what_fits(folder):
    found = json.loads((folder / "layer.json").read_text())
    assert found["status"] == 0, found["log"]
    result = json.loads(re.search(r'^\{"ingest".*', found["log"], re.MULTILINE)[0])
    assert result["embed"]["computed"] == faults.NODES
    assert result["train"]["remote_bytes"] == 0


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("ids", lambda job: vectors(job, "user") @ vectors(job, "film").T),
        ("labels", lambda job: predictions(job)["probability"].to_numpy()),
    ],
)
def test_id_vectors_and_label_tables_give_the_results_of_one_host(folder, tmp_path, name, published):
    found = json.loads((folder / "other.json").read_text())
    assert found["status"] == 0, found["log"]
    shardsage.run(alone := faults.other_jobs(tmp_path)[name])
    expected = published(alone)
    np.testing.assert_allclose(published({"workdir": folder / name}), expected, atol=1e-3 * abs(expected).max())


def test_credentials_reach_no_file_and_no_log(folder, undisturbed):
    files = [path for path in (folder / "undisturbed").rglob("*") if path.is_file()]
    assert any(path.suffix == ".html" for path in files)
    assert SECRET not in undisturbed["log"]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_metrics_reach_ray_and_tensorboard(folder, undisturbed):
    runs = [EventAccumulator(str(run)).Reload() for run in (folder / "undisturbed/tensorboard").iterdir()]
    tags = {tag.partition("/")[2] for run in runs for tag in run.Tags()["scalars"]}
    for name in ("examples_per_second", "seconds_waiting", "remote_bytes", "cache_hits", "parts_done"):
        assert name in tags
        assert f"shardsage_{name}" in undisturbed["metrics"]


@pytest.mark.parametrize("fault", faults.MATRIX)
def test_a_fault_in_every_stage_changes_no_row(folder, fault):
    found = json.loads((folder / f"{fault}.json").read_text())
    assert found["landed"] == faults.MATRIX[fault]
    assert found["difference"] < (1e-3 if fault == "host" else 1e-5)  # fewer hosts add up in another order
    assert found["seen"] == ["night", "undisturbed"]
    if fault == "driver":
        assert found["submissions"] == 4
        assert not {"ingest", "train"} & set(found["result"])
        assert found["result"]["embed"]["computed"] < faults.NODES
    elif fault != "host":
        assert found["submissions"] == 1
