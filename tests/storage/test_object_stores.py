"""Object stores and damaged files."""

import shutil
import tempfile
import uuid
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
import shardsage
from shardsage import JobError, RunError, storage

from tests.graphs import published


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return f"memory://{uuid.uuid4().hex}"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_job_entirely_on_an_object_store(job, tmp_path, bucket):
    fs = fsspec.filesystem("memory")
    for name in ("nodes", "edges"):
        fs.put_file(str(tmp_path / f"{name}.parquet"), f"{bucket}/{name}/part-0.parquet")
    overrides = {
        "workdir": f"{bucket}/out",
        "nodes.node.path": f"{bucket}/nodes",
        "edges.link.path": f"{bucket}/e*/*",
    }
    shardsage.run(job), shardsage.train(job, overrides)
    (cache,) = tmp_path.glob("shardsage-cache-*")
    for copy in cache.iterdir():
        flip_a_bit(copy)
    path = shardsage.run(job, overrides)["embed"]["path"]
    assert (
        pq.read_table(f"/{path.removeprefix('memory://')}/node", filesystem=fs)
        .sort_by("id")
        .equals(published(job))
    )
    assert shardsage.run(job, overrides) == {}


def test_the_local_cache_is_bounded(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(storage.copies, "CACHE_SHARE", 2500 / shutil.disk_usage(tmp_path).free)
    for name in "abcd":
        storage.write_bytes(f"{bucket}/{name}", name.encode() * 1000)
        newest = Path(storage.local_copy(f"{bucket}/{name}"))
    assert len(list(newest.parent.iterdir())) == 2
    assert Path(storage.local_copy(f"{bucket}/a")).read_bytes() == b"a" * 1000


def test_a_stale_copy_stays_there_for_other_tasks_until_the_new_one_is_whole(bucket, monkeypatch):
    storage.write_bytes(url := f"{bucket}/a", b"new")
    expected = storage.checksum(str(copy := Path(storage.local_copy(url))), "sha256")
    copy.write_bytes(b"stale")
    download, seen = storage.copies._download, []
    monkeypatch.setattr(
        storage.copies, "_download", lambda *to: (seen.append(copy.read_bytes()), download(*to))
    )
    assert storage.is_intact(url, expected)
    assert (seen, copy.read_bytes()) == ([b"stale"], b"new")


def test_a_damaged_cache_is_rebuilt_and_a_damaged_store_is_named(job):
    shardsage.run(job)
    first = published(job)
    for path in Path(job["workdir"]).glob("_cache/*/*.arrow"):
        flip_a_bit(path)
    shardsage.embed(job, run_id="second")
    assert published(job).equals(first)
    flip_a_bit(next(Path(job["workdir"]).glob("_graph/*/edges/link/*.arrow")))
    with pytest.raises(RunError, match=r"edges/link/\d+\.arrow is missing or damaged"):
        shardsage.embed(job, run_id="third")


def test_a_store_that_is_away_is_waited_for_and_then_named(bucket, monkeypatch):
    storage.write_bytes(f"{bucket}/file", b"whole")
    memory, failures = type(fsspec.filesystem("memory")), [ConnectionError("refused")] * 2
    info = memory.info

    def failing(*arguments, **options):
        if failures:
            raise failures.pop()
        return info(*arguments, **options)

    monkeypatch.setattr(memory, "info", failing)
    assert storage.exists(f"{bucket}/file")
    monkeypatch.setattr(storage.urls, "RETRY_SECONDS", 0)
    failures.append(ConnectionError("refused"))
    with pytest.raises(RunError, match=f"kept failing .* {bucket}/file: refused"):
        storage.exists(f"{bucket}/file")


@pytest.mark.parametrize("url", ["s3://key:hush@bucket/a", "https://host/a.parquet?Signature=hush"])
def test_credentials_in_a_url_are_refused_without_being_shown(job, url):
    with pytest.raises(JobError, match="Give credentials through") as error:
        shardsage.run(job, {"edges.link.path": url})
    assert "hush" not in str(error.value)


def test_a_job_that_the_disk_cannot_hold_is_refused_at_once(job, monkeypatch):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(RunError, match=r"Ingest needs about .* but the disk has 1\.0 kB free"):
        shardsage.run(job)


def test_the_local_cache_keeps_within_a_pods_limit(bucket, monkeypatch):
    monkeypatch.setenv("SHARDSAGE_DISK_BYTES", "5000")
    for name in "abcd":
        storage.write_bytes(f"{bucket}/{name}", name.encode() * 1000)
        newest = Path(storage.local_copy(f"{bucket}/{name}"))
    assert len(list(newest.parent.iterdir())) == 2
