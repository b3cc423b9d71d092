"""Workdirs that the first release wrote open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import shardsage
from shardsage.store.files import as_numpy

from tests.graphs import model_card, write

FIRST, SECOND = "2027-01-01", "2027-01-02"


def copy_of(name, folder):
    shutil.copytree(Path(__file__).with_name("v1") / name, folder / name)
    return folder / name / "job.yaml"


@pytest.fixture(params=["supervised", "link", "pinsage"])
def job(request, tmp_path):
    return copy_of(request.param, tmp_path)


def manifest(job, run):
    return json.loads((job.parent / "out/embeddings" / run / "_manifest.json").read_text())


def assert_same_vectors(job, run, other):
    for node_type in manifest(job, run)["id_types"]:
        ours, theirs = (
            pq.read_table(job.parent / "out/embeddings" / name / node_type).sort_by("id")
            for name in (run, other)
        )
        assert ours["id"].equals(theirs["id"])
        a, b = (as_numpy(table["embedding"].combine_chunks()) for table in (ours, theirs))
        assert ((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min() >= 0.999


def test_runs_verify_roll_back_and_are_pruned(job):
    assert shardsage.verify(job)["verify"]["run"] == SECOND
    assert shardsage.rollback(job, with_model=True)["rollback"]["run"] == FIRST
    shardsage.rollback(job, SECOND)
    assert shardsage.prune(job, keep=1, models=True)["prune"]["runs"] == [FIRST]
    assert not list(job.parent.glob(f"out/**/{FIRST}*"))
    assert shardsage.verify(job)["verify"]["run"] == SECOND


def test_the_evaluation_is_read(job):
    shardsage.rollback(job)
    stored = json.loads((job.parent / f"out/evaluations/{FIRST}.json").read_text())["scores"]
    assert shardsage.status(job)["evaluate"]["test"] == stored["test"]


def test_recommendations_are_read(tmp_path):
    job = copy_of("link", tmp_path)
    entry = shardsage.recommend(job, k=3)["recommend"]
    assert entry["skipped"]
    assert len(pq.read_table(entry["path"])) == entry["rows"] > 0


def test_the_model_embeds_the_same_vectors_without_training(job):
    result = shardsage.run(job, run_id="again")
    assert "train" not in result
    assert result["embed"]["model"] == manifest(job, SECOND)["model"]
    assert_same_vectors(job, "again", SECOND)


def test_since_an_old_run_equals_a_full_run(job):
    edges = pq.read_table(job.with_name("edges.parquet"))
    write(job.with_name("edges.parquet"), edges[1:])
    shardsage.embed(job, run_id="since", since=SECOND)
    shardsage.embed(job, run_id="full")
    assert manifest(job, "since")["changes"]["since"] == SECOND
    assert_same_vectors(job, "since", "full")


def test_load_embeds_a_new_node(job):
    nodes = pq.read_table(job.with_name("nodes.parquet"))[:3].to_pydict()
    if "colour" in nodes:
        vector = shardsage.load(job).embed({name: nodes[name][0] for name in ("x", "colour")}, nodes["id"])
    else:
        vector = shardsage.load(job).embed(neighbors=nodes["id"], node_type="user")
    assert np.linalg.norm(vector) == pytest.approx(1)


def test_an_interrupted_training_goes_on_from_its_checkpoint(tmp_path):
    resumed, undisturbed = (copy_of(name, tmp_path) for name in ("interrupted", "supervised"))
    assert shardsage.train(resumed)["train"]["resumed_at_step"] == 4
    ours, theirs = (model_card({"workdir": job.with_name("out")}) for job in (resumed, undisturbed))
    np.testing.assert_allclose(*([epoch.loss for epoch in card.history] for card in (ours, theirs)), rtol=1e-3)
