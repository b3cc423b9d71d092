"""A table is exactly its live files, however they are linked or named."""

import os

import fsspec
import pytest
from shardsage import storage

NAMES = ["day=1/a.parquet", "_day=2/b.parquet", "_temporary/0/c.parquet", ".trash/d.parquet", "day=1/_SUCCESS"]


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    url = str(tmp_path / ".cache/edges") if request.param == "local" else f"memory://{tmp_path}/.cache/edges"
    for name in NAMES:
        with fsspec.open(f"{url}/{name}", "wb", auto_mkdir=True) as file:
            file.write(b"rows")
    return url


def found(url):
    return [file.url.partition("edges/")[2] for file in storage.table_files(str(url))]


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*.parquet", "/*/*.parquet"])
def test_hidden_folders_are_skipped_however_the_path_is_written(root, pattern):
    assert found(root + pattern) == ["_day=2/b.parquet", "day=1/a.parquet"]


@pytest.mark.parametrize("pattern", ["/_temporary", "/_temporary/*/*", "/**/_temporary/**"])
def test_a_hidden_folder_that_the_path_names_is_read(root, pattern):
    assert found(root + pattern) == ["_temporary/0/c.parquet"]


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.parquet"])
def test_links_are_followed_and_each_file_is_read_once(tmp_path, pattern):
    edges = tmp_path / "edges"
    for folder in (edges / "day=1", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
        (folder / "a.parquet").write_text("rows")
    (edges / "current").symlink_to("day=1")
    (edges / "day=2").symlink_to(tmp_path / "elsewhere")
    (edges / "day=1/loop").symlink_to(edges)
    os.link(edges / "day=1/a.parquet", edges / "day=1/b.parquet")
    assert found(f"{edges}{pattern}") == ["day=1/a.parquet", "day=2/a.parquet"]


def test_an_edit_that_keeps_size_and_modification_time_shows(tmp_path):
    (path := tmp_path / "edges.csv").write_text("1,2")
    before, times = storage.table_files(str(path)), path.stat()
    while path.stat().st_ctime_ns == times.st_ctime_ns:  # the clock is coarse
        path.write_text("1,3")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert storage.table_files(str(path)) != before
