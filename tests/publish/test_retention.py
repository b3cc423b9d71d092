"""Rollback and prune: what stays, and that only listed files go."""

import errno
import shutil
from pathlib import Path

import pytest
import shardsage
from shardsage import JobError, RunError, storage
from shardsage.tables import reading as reading

from tests.graphs import model_folder, published, write
from tests.runs import latest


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


def test_runs_that_readers_were_sent_to_stay_however_old(job):
    shardsage.train(job)
    for name in "abcd":
        shardsage.embed(job, run_id=name)
    shardsage.rollback(job, "a"), shardsage.rollback(job, "c")
    assert shardsage.prune(job, keep=2)["prune"]["runs"] == ["b"]


def test_copies_of_runs_and_models_are_the_users(job):
    shardsage.run(job, run_id="a")
    out = Path(job["workdir"])
    shutil.copytree(out / "embeddings/a", out / "embeddings/backup")
    shutil.copytree(model_folder(job), out / "models/best")
    copies = [path for name in ("embeddings/backup", "models/best") for path in (out / name).rglob("*")]
    shardsage.run(job, {"seed": 1, "train.promotion_margin": None}, run_id="b")
    assert shardsage.prune(job, keep=1, models=True)["prune"]["runs"] == ["a"]
    assert all(path.exists() for path in copies)
    with pytest.raises(JobError, match="a copy of another run"):
        shardsage.embed(job, run_id="backup")


@pytest.mark.parametrize(
    "path", ["embeddings/b/node/part-00000.parquet", "changes/b/node/part-00000.parquet", "changes/b/node/mine"]
)
def test_a_users_file_is_neither_overwritten_nor_mixed_with_rows(job, path):
    shardsage.run(job, run_id="a")
    mine = Path(write(Path(job["workdir"], path), {"id": [1], "change": ["mine"]}))
    with pytest.raises(JobError, match=f"no manifest lists, such as {mine.name}. Move them away"):
        shardsage.embed(job, run_id="b", since="a")
    shardsage.prune(job)
    mine.rename(Path(job["workdir"], "moved"))
    assert shardsage.embed(job, run_id="b", since="a")["embed"]["latest"]


def test_rollback_and_prune_need_no_room(job, monkeypatch):
    shardsage.run(job, run_id="a"), shardsage.embed(job, run_id="second"), shardsage.embed(job, run_id="third")
    write_bytes = storage.write_bytes

    def on_a_full_disk(url, data, **options):
        if data:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(url, data, **options)

    monkeypatch.setattr(storage, "write_bytes", on_a_full_disk)
    shardsage.rollback(job, "a")
    assert Path(job["workdir"], "embeddings/LATEST").read_text() == "a\n"
    assert shardsage.prune(job, keep=1)["prune"]["runs"] == ["second"]
