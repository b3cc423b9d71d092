"""What stops a run before LATEST moves, and what is said when a check cannot be made."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.tables import reading as reading

from tests.graphs import make_job, make_link_job, ratings, write
from tests.runs import drop_edges, flip_a_bit, latest, manifest


@pytest.mark.parametrize("verb", [shardsage.embed, shardsage.run])
def test_a_half_delivered_table_is_not_published_and_the_whole_one_then_is(job, tables, verb):
    shardsage.run(job, run_id="a")
    drop_edges(job, tables, 750)
    with pytest.raises(
        JobError, match=r"edges\.link has 7\d\d rows, where the run a had 1,4\d\d.*half delivered"
    ):
        verb(job, run_id="b")
    assert (latest(job), len(list(Path(job["workdir"]).glob("models/*/")))) == ("a", 1)
    drop_edges(job, tables, 5)
    verb(job, run_id="b")
    assert latest(job) == "b"


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda x: -x, {}, "drifted"),
        (lambda x: 0 * x, {"edges.link.weight": "none"}, "collapsed"),
        (lambda x: 1e30 * x, {"publish.max_drift": 0.001}, "drifted"),
    ],
)
def test_bad_vectors_are_not_published(tmp_path, tables, change, settings, message):
    job = make_job(tmp_path, tables[0], tables[1] | {"none": np.zeros(1500)})
    shardsage.run(job, settings, run_id="a")
    write(tmp_path / "nodes.parquet", tables[0] | {"x": list(change(np.array(tables[0]["x"].to_pylist())))})
    with pytest.raises(JobError, match=message):
        shardsage.embed(job, settings, run_id="b")
    assert latest(job) == "a"
    assert not Path(job["workdir"], "embeddings/b/_manifest.json").exists()
    assert shardsage.embed(job, settings | {"publish": {"max_drift": 2, "min_spread": 0}}, run_id="b")["embed"][
        "latest"
    ]


def test_growth_can_be_bounded(job, tables):
    drop_edges(job, tables, 1000), shardsage.run(job), drop_edges(job, tables, 0)
    with pytest.raises(JobError, match="max_growth"):
        shardsage.embed(job, {"publish.max_growth": 1})


def test_a_node_table_that_shrank_is_noticed_though_edges_bring_its_nodes_back(job, tables, tmp_path):
    job["edges"]["link"]["unknown_nodes"] = "add"
    shardsage.run(job, run_id="a")
    write(tmp_path / "nodes.parquet", pa.table(tables[0])[100:])
    with pytest.raises(JobError, match=r"nodes\.node\.path has 200 rows, where the run a had 300"):
        shardsage.embed(job, run_id="b")
    assert shardsage.embed(job, {"publish.max_shrink": 1}, run_id="b")["embed"]["latest"]


def test_one_type_cannot_collapse_behind_another(tmp_path):
    job = make_link_job(tmp_path, *ratings(), model={"id_embeddings": False})
    with pytest.raises(JobError, match="The user vectors have collapsed"):
        shardsage.run(job, {"edges.link.directed": True})
    assert shardsage.run(job)["embed"]["unchecked"] == []


def test_drift_is_measured_when_the_ids_come_as_text(job, tables, tmp_path):
    shardsage.run(job, run_id="a")
    (nodes, edges), x = tables, -np.array(tables[0]["x"].to_pylist())
    write(tmp_path / "edges.parquet", {name: ends.astype(str) for name, ends in edges.items()})
    write(tmp_path / "nodes.parquet", nodes | {"id": nodes["id"].astype(str), "x": list(x)})
    with pytest.raises(JobError, match="drifted"):
        shardsage.embed(job, run_id="b")


def test_a_check_that_cannot_be_made_says_so(tmp_path, capsys):
    job = make_link_job(tmp_path, *ratings(items=40))
    shardsage.run(job, run_id="a")
    flip_a_bit(Path(job["workdir"], "embeddings/a/user/part-00000.parquet"))
    unchecked = shardsage.embed(job, run_id="b")["embed"]["unchecked"]
    assert (
        unchecked
        == manifest(job, "b")["unchecked"]
        == [
            "The film vectors were not checked for collapse: there are fewer than 50.",
            "The film vectors were not checked for drift: fewer than 50 of the sampled nodes are in the run a.",
            "The user vectors were not checked for drift: the run a is damaged.",
        ]
    )
    assert unchecked[-1] in capsys.readouterr().err
