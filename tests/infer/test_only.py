"""Runs of listed nodes."""

import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.infer import passes
from shardsage.tables import reading as reading

from tests.graphs import make_link_job, ratings
from tests.runs import assert_rows, rows_of


def test_only_falls_back_to_passes_around_a_hub(job, tables, tmp_path, monkeypatch):
    expected = rows_of(shardsage.run(job)["embed"]["path"])
    monkeypatch.setattr("shardsage.nn.card._BATCH_EDGES", 10)
    monkeypatch.setattr(passes.Inference, "batches_pay", lambda *_: True)
    listed = tables[0]["id"][:5].tolist()
    assert_rows(
        rows_of(shardsage.embed(job, only=pa.table({"id": listed}))["embed"]["path"]),
        {i: expected[i] for i in listed},
    )


def test_only_takes_types_names_strangers_and_never_becomes_latest(tmp_path):
    job = make_link_job(tmp_path, *ratings())
    full = shardsage.run(job)["embed"]
    (listed := tmp_path / "listed.csv").write_text("Type;ID\nuser;7\nfilm;0007\nfilm;0007\n")
    only = shardsage.embed(job, only=listed, run_id="few")["embed"]
    for node_type, name in (("user", 7), ("film", "0007")):
        assert_rows(rows_of(only["path"], node_type), {name: rows_of(full["path"], node_type)[name]})
    assert not only["latest"]
    with pytest.raises(JobError, match="listed nodes only"):
        shardsage.rollback(job, "few")
    listed.write_text("7\n007\n0008\n")
    with pytest.raises(JobError, match=r"1 ids .* not in the graph, such as '007'"):
        shardsage.embed(job, only=listed)
    listed.write_text(f"7\n{2**64 + 7}\n{10**30}\n")
    with pytest.raises(JobError, match=r"2 ids .* not in the graph"):
        shardsage.embed(job, only=listed)
