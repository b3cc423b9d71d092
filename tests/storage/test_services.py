"""The habits of storage services, played by small file systems."""

import errno
import os
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
import shardsage
from botocore.exceptions import NoCredentialsError
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options
from google.auth.exceptions import DefaultCredentialsError
from pyarrow.fs import LocalFileSystem
from shardsage import JobError, storage
from shardsage.storage.urls import url_of


class Hosted(ArrowFSWrapper):
    """Arrow's wrapper, as for HDFS: real folders, and names without the host, which it cannot do without."""

    protocol = "hosted"

    def __init__(self, host):
        super().__init__(LocalFileSystem())

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {name: value for name, value in infer_storage_options(url).items() if name == "host"}


class Accounts(MemoryFileSystem):
    """As for ADLS: container@account/path stands for container/path."""

    protocol = "accounts"

    @classmethod
    def _strip_protocol(cls, url):
        parts = infer_storage_options(url)
        return parts.get("username", "") + parts["path"]


class SilentBulkDelete(MemoryFileSystem):
    """As s3fs: a bulk delete says nothing of the keys that it failed on."""

    protocol = "silent"

    @classmethod
    def _strip_protocol(cls, url):
        return super()._strip_protocol(url.removeprefix("silent://"))

    def rm(self, path, recursive=False):
        pass

    def rm_file(self, path):
        if "locked" in path:
            raise PermissionError("Access Denied")
        super().rm_file(path)


for kind in (Hosted, Accounts, SilentBulkDelete):
    fsspec.register_implementation(kind.protocol, kind)


@pytest.mark.parametrize(
    ("listed", "name", "url"),
    [
        ("hosted://ann@host:8020/a/b", "/a/b/c", "hosted://ann@host:8020/a/b/c"),
        (
            "accounts://box@acme.dfs.core.windows.net/a*",
            "box/ab/c",
            "accounts://box@acme.dfs.core.windows.net/ab/c",
        ),
        ("accounts://cat@acme.dfs.core.windows.net", "cat/c", "accounts://cat@acme.dfs.core.windows.net/c"),
        ("memory://a/*/c", "/a/b/c", "memory://a/b/c"),
        ("simplecache::memory://a", "/a/b", "simplecache::memory://a/b"),
    ],
)
def test_a_listed_file_keeps_its_host_or_account(listed, name, url):
    assert url_of(name, listed) == url


def test_a_job_on_a_host_with_real_folders_leaves_no_empty_run_behind(job, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(storage.urls, "RETRY_SECONDS", 0)
    root = f"hosted://namenode:8020{tmp_path}"
    job = job | {"workdir": f"{root}/out"}
    overrides = {"edges.link.path": f"{root}/edges.*", "nodes.node.path": f"{root}/nodes.parquet"}
    shardsage.run(job, overrides, run_id="first"), shardsage.embed(job, overrides, run_id="second")
    shardsage.prune(job, overrides, keep=1)
    runs = {path.name for path in (tmp_path / "out/embeddings").iterdir()}
    assert "second" in runs and "first" not in runs


def test_only_an_empty_folder_is_removed(tmp_path):
    (tmp_path / "empty").mkdir(), (tmp_path / "full").mkdir(), (tmp_path / "full/file").touch()
    names = ("empty", "full", "full/file", "missing")
    assert [name for name in names if storage.remove_if_empty(f"hosted://host{tmp_path}/{name}")] == ["empty"]
    assert [path.name for path in tmp_path.rglob("*")] == ["full", "file"]


def test_a_delete_that_fails_in_silence_is_done_again_or_named(tmp_path):
    for name in ("free/a", "free/b/c", "locked/a"):
        storage.write_bytes(f"silent:/{tmp_path}/{name}", b"")
    storage.remove(f"silent:/{tmp_path}/free")
    with pytest.raises(PermissionError, match=r"refused silent:.*locked \(Access Denied\)"):
        storage.remove(f"silent:/{tmp_path}/locked")
    assert storage.files_below(f"silent:/{tmp_path}") == ["locked/a"]


def test_a_name_with_brackets_is_no_pattern_to_delete(tmp_path):
    for name in ("run[1]/a", "run1/a"):
        storage.write_bytes(f"memory:/{tmp_path}/{name}", b"")
    storage.remove(f"memory:/{tmp_path}/run[1]")
    assert storage.files_below(f"memory:/{tmp_path}") == ["run1/a"]


class HttpError(Exception):
    code = 401


@pytest.mark.parametrize(
    "error",
    [
        OSError("Forbidden: b/o\nno storage.objects.list"),
        HttpError(),
        NoCredentialsError(),
        DefaultCredentialsError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_refusal_is_named_and_not_tried_again(job, monkeypatch, error):
    asked = []

    def refuse(_, path):
        asked.append(path)
        raise error

    monkeypatch.setattr(MemoryFileSystem, "info", refuse)
    with pytest.raises(JobError, match=r"edges\.link\.path: .* refused memory://b/o .* credentials"):
        shardsage.ingest(job, {"edges.link.path": "memory://b/o"})
    assert len(asked) == 1


@pytest.mark.parametrize("kind", [RuntimeError, pa.ArrowException, OSError])
def test_any_librarys_error_for_a_full_disk_becomes_the_systems(tmp_path, kind):
    with pytest.raises(OSError, match="weights") as error, storage.writing(str(tmp_path / "weights")) as draft:
        Path(draft).write_bytes(b"half")
        raise kind(f"Error while writing: {os.strerror(errno.ENOSPC)} (os error 28)")
    assert (error.value.errno, list(tmp_path.iterdir())) == (errno.ENOSPC, [])
