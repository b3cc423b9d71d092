"""An ingest of added files gives the store of a fresh one."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest
import shardsage
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shardsage import JobError
from shardsage.tables.reading import Piece

from tests.graphs import write

IDS = st.integers(0, 11)
FORMS = st.sampled_from(["int32", "int64", "csv"])
# New node ids, whether their vectors are known, and the file's form; then edges and their file's form.
NIGHT = st.tuples(
    st.sets(IDS, max_size=3), st.booleans(), FORMS, st.lists(st.tuples(IDS, IDS), max_size=3), FORMS
)


def save(path, form, ids, **columns):
    table = pa.table(
        {name: pa.array(own, "int64" if form == "csv" else form) for name, own in ids.items()} | columns
    )
    if form != "csv":
        return write(f"{path}.parquet", table)
    if "x" in columns:
        table = table.set_column(
            1, "x", pa.array([row and str(row) for row in table["x"].to_pylist()], pa.string())
        )
    path.parent.mkdir(exist_ok=True)
    return pyarrow.csv.write_csv(table, f"{path}.csv")


def job_in(folder, unknown):
    job = {
        "workdir": str(folder / "out"),
        "edges": {"e": {"path": str(folder / "edges")}},
        "graph": {"shards": 2},
    }
    if unknown:
        job["nodes"] = {"node": {"path": str(folder / "nodes"), "features": "x", "kinds": {"x": "number"}}}
        job["edges"]["e"]["unknown_nodes"] = unknown
    return job


def outcome(job):
    try:
        return shardsage.ingest(job)["ingest"]["graph"]
    except JobError as error:
        return str(error)[:20]


NOTHING = (set(), True, "int64", [], "int64")


@settings(max_examples=10)
@given(st.lists(NIGHT, min_size=2, max_size=4), st.sampled_from(["add", "drop", None]))
@example([({1, 2}, True, "int64", [(1, 3)], "int64"), NOTHING, ({3}, True, "int64", [], "int64")], "drop")
@example([({1}, True, "int32", [(1, 3)], "csv"), ({2}, True, "int32", [], "csv")], "add")
@example([({1}, False, "int64", [], "int64"), ({2}, True, "int64", [(1, 2)], "int64")], "add")
def test_after_any_sequence_of_nights(nights, unknown):
    with tempfile.TemporaryDirectory() as name:
        job, listed = job_in(folder := Path(name), unknown), set()
        for i, (nodes, known, node_form, edges, edge_form) in enumerate(nights):
            new, listed = sorted(nodes - listed), listed | nodes
            x = pa.array([[n, 0.5] if known else None for n in new], pa.list_(pa.float64()))
            save(folder / f"nodes/{i}", node_form, {"id": new}, x=x)
            save(folder / f"edges/{i}", edge_form, {"src": [a for a, _ in edges], "dst": [b for _, b in edges]})
            assert outcome(job) == outcome(job | {"workdir": str(folder / f"fresh{i}")})


@pytest.mark.parametrize("unknown", ["add", None])
def test_only_the_added_files_are_read(tmp_path, monkeypatch, unknown):
    job, read, batches = job_in(tmp_path, unknown), set(), Piece.batches
    for night, ids in enumerate([[1, 2], [3, 5]]):
        save(tmp_path / f"nodes/{night}", "int64", {"id": ids}, x=[0.5, 1.5])
        save(tmp_path / f"edges/{night}", "int64", {"src": ids, "dst": [3, 1]})
        shardsage.ingest(job)
        monkeypatch.setattr(
            Piece, "batches", lambda own, *a, **k: read.add(Path(own.url).name) or batches(own, *a, **k)
        )
    assert read == {"1.parquet"}
    if unknown:
        save(tmp_path / "nodes/2", "int64", {"id": [3]}, x=[0.5])
        with pytest.raises(JobError, match="duplicate ids"):
            shardsage.ingest(job)


def test_a_touched_file_is_read_again_and_keeps_the_graph(job):
    graph = shardsage.ingest(job)["ingest"]["graph"]
    Path(job["edges"]["link"]["path"]).chmod(0o600)
    assert shardsage.ingest(job)["ingest"]["graph"] == graph
