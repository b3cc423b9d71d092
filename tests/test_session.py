"""Commands that run at the same time on one workdir, each in a thread that the test can hold still."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import shardsage
from shardsage import RunError
from shardsage.infer import writing
from shardsage.ingest import edges
from shardsage.storage import lease
from shardsage.train import checkpoint

from tests.graphs import model_folder, vectors
from tests.runs import drop_edges, latest, manifest

PLACES = {
    "ingest": (edges, "build_part"),
    "train": (checkpoint.State, "save"),
    "embed": (writing, "_row_groups"),  # before the first part is written
}
RETRAIN = {"seed": 1, "train.checkpoint_seconds": 0, "train.promotion_margin": None}


@pytest.fixture
def job(job, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lease, "EXPIRY_BEATS", 10_000)
    shardsage.train(job), shardsage.embed(job, run_id="a")
    return job


@contextmanager
def held_in(stage, command, *arguments, **options):
    """Start the command, and keep it in that stage for the block. Yields its future."""
    arrived, released, work = threading.Event(), threading.Event(), getattr(*PLACES[stage])

    def held(*passed):
        result = work(*passed)
        if not arrived.is_set():
            arrived.set(), released.wait()
        return result

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(*PLACES[stage], held)
        future = pool.submit(command, *arguments, **options)
        future.add_done_callback(lambda _: arrived.set())
        try:
            arrived.wait()
            assert not future.done(), future.result()
            yield future
        finally:
            released.set()


@contextmanager
def until_one_waits():
    """Ends once a command that the block starts has met another's lease."""
    waiting, outwait = threading.Event(), lease.Lease._outwait
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease.Lease, "_outwait", lambda *passed: waiting.set() or outwait(*passed))
        yield
        assert waiting.wait(120)


def own_files(job, *folders):
    return {path for folder in folders for path in Path(job["workdir"], folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("tables_change", [True, False])
def test_nights_rollbacks_and_prunes_leave_a_training_alone(job, tables, tmp_path, tables_change):
    job["train"]["keep_space"] = False  # as the undisturbed job has no run to be rotated onto
    undisturbed = job | {"workdir": str(tmp_path / "undisturbed")}
    shardsage.train(undisturbed, RETRAIN)
    with held_in("train", shardsage.train, job, RETRAIN) as training:
        needed = own_files(job, "_graph", "_cache", "_checkpoints", "models")
        for night in "bc":
            if tables_change:
                drop_edges(job, tables, ord(night))
            assert shardsage.embed(job, {"publish.keep": 2}, run_id=night, since="LATEST")["embed"]["latest"]
        shardsage.rollback(job, with_model=True), shardsage.prune(job, keep=1), shardsage.recommend(job)
        for refused in (shardsage.train, shardsage.run, lambda job: shardsage.prune(job, models=True)):
            with pytest.raises(RunError, match=r"Another job is writing .*training"):
                refused(job)
        assert all(path.exists() for path in needed)
    assert training.result()["train"]["current"]
    ours, theirs = (model_folder(own) / "weights.safetensors" for own in (job, undisturbed))
    assert ours.read_bytes() == theirs.read_bytes()

    graph = shardsage.embed(job, run_id="d") and manifest(job, "d")["graph"]
    shardsage.prune(job)
    assert len(list(Path(job["workdir"]).glob("_graph/*/"))) == 1
    assert all(graph in folder.name for folder in Path(job["workdir"], "_cache").iterdir())
    assert not own_files(job, "_lease", "_checkpoints")


def test_a_training_on_later_tables_leaves_an_embed_alone(job, tables):
    expected = vectors(job)
    with held_in("embed", shardsage.embed, job, run_id="b") as embedding:
        drop_edges(job, tables, 50)
        newer = shardsage.train(job, RETRAIN)["train"]["model"]
        for refused in (shardsage.embed, shardsage.prune, shardsage.rollback):
            with pytest.raises(RunError, match="Another job is writing"):
                refused(job)
    assert embedding.result()["embed"]["model"] != newer == model_folder(job).name
    assert latest(job) == "b"
    np.testing.assert_array_equal(vectors(job), expected)


def test_an_ingest_is_waited_for_and_shared(job, tables):
    drop_edges(job, tables, 5)
    with (
        ThreadPoolExecutor(1) as pool,
        held_in("ingest", shardsage.ingest, job) as ingesting,
        until_one_waits(),
    ):
        embedding = pool.submit(shardsage.embed, job, run_id="b")
    assert list(embedding.result()) == ["embed"]
    assert manifest(job, "b")["graph"] == ingesting.result()["ingest"]["graph"]


def test_a_run_that_has_trained_does_not_undo_the_night_that_passed(job, tables):
    with held_in("train", shardsage.run, job, RETRAIN, run_id="retrained") as running:
        drop_edges(job, tables, 5)
        shardsage.embed(job, run_id="b")
    assert running.result()["embed"]["model"] == running.result()["train"]["model"]
    assert manifest(job, latest(job))["graph"] == manifest(job, "b")["graph"]


def test_a_night_that_passes_makes_no_training_a_backfill(job):
    with held_in("train", shardsage.train, job, RETRAIN, run_id="2027-01-01") as training:
        shardsage.embed(job, run_id="2027-01-02")
    assert training.result()["train"]["current"]


@pytest.mark.parametrize(("stage", "command"), [("embed", shardsage.embed), ("train", shardsage.run)])
def test_a_command_that_stalled_and_was_taken_over_changes_nothing(job, tables, monkeypatch, stage, command):
    monkeypatch.setattr(lease.Lease, "_beat", lambda _: None)
    monkeypatch.setattr(lease, "EXPIRY_BEATS", 2)
    with held_in(stage, command, job, RETRAIN, run_id="b") as stalled:
        drop_edges(job, tables, 5)
        shardsage.run(job, RETRAIN, run_id="b")
        published = {path: path.read_bytes() for path in own_files(job, "embeddings", "models", "_checkpoints")}
    with pytest.raises(RunError, match="took over"):
        stalled.result()
    assert published == {
        path: path.read_bytes() for path in own_files(job, "embeddings", "models", "_checkpoints")
    }
