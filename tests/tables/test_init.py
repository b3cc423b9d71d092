"""`init` writes a job that runs as it is."""

import json

import numpy as np
import pandas
import pytest
import shardsage
import yaml
from shardsage.cli import app
from typer.testing import CliRunner

from tests.graphs import ratings, write


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, arguments)


def init_and_run(shell, *tables):
    result = shell("init", *tables)
    assert result.exit_code == 0, result.output
    assert "Next: shardsage run job.yaml" in result.stderr
    result = shell("run", "job.yaml", "--json", "--set", "train.epochs=2", "--set", "model.dim=16")
    assert result.exit_code == 0, result.output
    with open("job.yaml") as file:
        return yaml.safe_load(file), json.loads(result.stdout)


def test_a_labelled_graph(shell, tables):
    odd = {"other_id": np.arange(300), "a: #b\n": np.ones(300), "blob": [b"x"] * 300}
    write("papers.parquet", tables[0] | odd), write("cites.parquet", tables[1])
    job, result = init_and_run(shell, "papers.parquet", "cites.parquet")
    expected = {
        "path": "papers.parquet",
        "id": "id",
        "features": ["x", "a: #b\n"],
        "label": "label",
        "split": "split",
    }
    assert job["nodes"] == {"paper": expected}
    assert result["train"]["objective"] == "supervised"


@pytest.mark.parametrize("key", ["movieId", "title"])
def test_an_interaction_log(shell, key):
    _, log = ratings()
    numbers = log["dst"].astype(int)  # these overlap with the users' ids
    films = pandas.DataFrame({"movieId": range(60), "title": [f"The film, part {i}" for i in range(60)]})
    films = films.assign(genres=["Drama|War", "Comedy", "Horror", "Drama"] * 15, year=1950 + films.movieId)
    films.drop(columns=["movieId"] * (key == "title"))[:-1].to_csv("movies.csv", index=False)
    columns = {
        "userId": log["src"],
        key: films[key].to_numpy()[numbers],
        "rating": 4.5,
        "timestamp": np.arange(1200),
    }
    pandas.DataFrame(columns).to_csv("ratings.csv")
    job, result = init_and_run(shell, "movies.csv", "ratings.csv")
    ((item_type, nodes),), edges = job["nodes"].items(), job["edges"]["ratings"]
    assert (nodes["id"], nodes["kinds"]["genres"], nodes["features"][-1]) == (key, "tags", "year")
    assert (item_type, edges["src"], edges["dst"], edges["dst_type"]) == ("movie", "userId", key, "movie")
    assert (edges["weight"], edges["timestamp"], edges["unknown_nodes"]) == ("rating", "timestamp", "add")
    assert result["train"]["objective"] == "link"
    assert "The film, part 17" in shell("similar", "job.yaml", "the film, part 17").stdout.splitlines()[0]
    assert "Several movie nodes" in shell("similar", "job.yaml", "Part").stderr


def test_a_bare_edge_list(shell, tables):
    np.savetxt("web.txt", np.column_stack(list(tables[1].values())), "%d", "\t", header="Nodes: 300")
    job, result = init_and_run(shell, "web.txt")
    assert job["edges"] == {"web": {"path": "web.txt", "src": "src", "dst": "dst"}}
    assert result["train"]["objective"] == "unsupervised"


def test_init_overwrites_nothing_and_names_what_it_cannot_use(shell, tables, tmp_path):
    write("nodes.parquet", tables[0]), write("edges.parquet", tables[1])
    assert "two columns of ids" in shell("init", write("one.parquet", {"a": [1], "b": [0.5]})).stderr
    assert (
        "give the node table first" in shell("init", write("n.parquet", {"id": [-1]}), "edges.parquet").stderr
    )
    (tmp_path / "job.yaml").write_text("mine")
    assert shell("init", "nodes.parquet", "edges.parquet").exit_code == 2
    assert (tmp_path / "job.yaml").read_text() == "mine"


def init_and_ingest(folder, edges, nodes=None, name="edges.txt"):
    """The job's tables, all that init said, and the numbers of nodes and edges."""
    (folder / name).write_text("\n".join(edges))
    if nodes:
        (folder / "nodes.csv").write_text("\n".join(nodes))
    notes = shardsage.init(nodes and folder / "nodes.csv", folder / name, job := folder / "job.yaml")["init"][
        "notes"
    ]
    counts, keys = shardsage.ingest(job)["ingest"], yaml.safe_load(job.read_text())
    assert all(note in job.read_text() for own in notes.values() for note in own)
    tables = [table for section in ("edges", "nodes") for table in keys.get(section, {}).values()]
    return tables, str(notes), (counts["nodes"], counts["edges"])


GRID = [(user, item) for user in range(1, 8) for item in range(1, 4)]
CHAIN = ["src,dst", *(f"{i},{i + 1}" for i in range(29))]
EDGE_LISTS = {
    "movielens 100k": (
        [f"{u}\t{i}\t{1 + (u + i) % 5}\t{881250949 + u}" for u, i in GRID],
        (10, 21),
        "rating of 1",
    ),
    "movielens 1m": ([f"{u}::{i}::4::978300760" for u, i in GRID], (10, 21), "two node types"),
    "konect": (["% bip unweighted", "% 21 7 3", *(f"{u} {i} " for u, i in GRID)], (10, 21), ""),
    "signed trust": ([f"{i},{i + 1},{i % 7 - 3},{1289241911 + i}" for i in range(20)], (21, 20), "'column3'"),
    "snap": (["# Nodes: 21", *(f"{i}\t{i + 1}" for i in range(20))], (21, 20), "one node type"),
    "adjacency": (["0 0 1 7", "1 2", "2 0 1 2 5"], (8, 8), "two node types"),
    "triples": ([f"e{i}\t{'near' if i % 2 else 'in'}\te{i + 1}" for i in range(20)], (21, 20), "triples"),
    "check-ins": ([f"{u}\t2010-10-1{i}T23:55:27Z\t{900 + i}" for u, i in GRID], (10, 21), "two node types"),
    "groups above the names": (
        ["Ends,,More,", "src,dst,a,b", "1,2,x,y", "2,3,x,y"],
        (3, 2),
        "Left out 'a', 'b'",
    ),
    "names": (["ann,bob", "bob,cy", "cy,dee"], (4, 3), "taken for a row"),
    "a first row of strangers": (["eve,flo", "bob,cy", "cy,dee"], (5, 3), "taken for a row"),
    "an unusual header": (["gene1,gene2", "TP53,EGFR", "EGFR,MYC"], (3, 2), ""),
    "items called id": (["userId,Id,note", *(f"{u},{i},x" for u, i in GRID)], (10, 21), "Left out 'note'"),
    "matrix": (["%%MatrixMarket matrix coordinate real general", "3 9 2", "1 1 .5", "3 9 2"], (4, 2), ""),
    "json": (
        [f'{{"reviewerID": "u{u}", "asin": "{i:03}", "overall": {u % 5 + 1}}}' for u, i in GRID],
        (10, 21),
        "rating",
    ),
}


@pytest.mark.parametrize(("lines", "counts", "said"), EDGE_LISTS.values(), ids=EDGE_LISTS)
def test_the_fields_edge_lists_give_their_graph(tmp_path, lines, counts, said):
    _, notes, found = init_and_ingest(tmp_path, lines)
    assert found == counts
    assert said in notes


@pytest.mark.parametrize(
    ("header", "time", "weight"),
    [
        ("user_id:token,item_id:token,rating:float,timestamp:float", "timestamp:float", "rating:float"),
        ("user,item,amount,transaction_timestamp", "transaction_timestamp", None),
        ("user,item,watch_time,seen", "seen", None),
        ("user,item,stars,when", "when", "stars"),
    ],
)
def test_times_and_weights_are_found(tmp_path, header, time, weight):
    (edges,), _, _ = init_and_ingest(tmp_path, [header, *(f"{u},{i},{i},{1700000000000 + u}" for u, i in GRID)])
    assert (edges["timestamp"], edges.get("weight")) == (time, weight)


NODE_COLUMNS = {
    "an outcome": ("is_fraud", lambda i: i % 5 == 0, {"label": "is_fraud"}, "taken for the label"),
    "gephi's label": ("Label", lambda i: f"Place {i}", {"display": "Label"}, ""),
    "minus one": ("y", lambda i: i % 4 - 1, {"label": "y", "null_values": {"y": [-1]}}, "missing value"),
    "a word": ("year", lambda i: 1990 + i if i else "unkn", {"null_values": {"year": ["unkn"]}}, "'unkn'"),
    "a unit": ("price", lambda i: i or "$5", {}, "Left out 'price'"),
    "swappable days": ("born", lambda i: f"0{i % 9 + 1}/10/2020", {}, "time_format"),
    "ragged vectors": ("v", lambda i: "0.5;0.1" + ";1" * (i % 2), {}, "ragged"),
}


@pytest.mark.parametrize(("name", "cell", "keys", "said"), NODE_COLUMNS.values(), ids=NODE_COLUMNS)
def test_a_node_column_gets_its_part_or_is_named(tmp_path, name, cell, keys, said):
    nodes = [f"id,{name},size", *(f"{i},{cell(i)},{i / 2}" for i in range(30))]
    (_, table), notes, counts = init_and_ingest(tmp_path, CHAIN, nodes)
    features = [name, "size"] if name == "year" else ["size"]
    assert table == {"path": "nodes.csv", "id": "id", "features": features, **keys}
    assert (counts, said in notes) == ((30, 29), True)


def test_a_node_table_without_a_header_keeps_its_first_node(tmp_path):
    nodes = [f"{i}\t{i % 2}\t{i % 3}\t{'Theory' if i % 4 else 'Rules'}" for i in range(30)]
    (_, table), _, counts = init_and_ingest(tmp_path, CHAIN, nodes)
    assert (table["label"], table["features"], counts) == ("column4", ["column2", "column3"], (30, 29))


def test_no_job_is_written_for_ids_that_cannot_be_joined(tmp_path):
    nodes, edges = write(tmp_path / "n.parquet", {"id": [1, 2]}), {"src": ["1"], "dst": ["2"]}
    with pytest.raises(shardsage.JobError, match="Give the ids one type"):
        shardsage.init(nodes, write(tmp_path / "e.parquet", edges), tmp_path / "job.yaml")
    for lines, message in (
        (["src,dst", "1,2.0"], "Spell them alike"),
        (["src,dst"], "no rows"),
        (["", ""], "no table"),
    ):
        with pytest.raises(shardsage.JobError, match=message):
            init_and_ingest(tmp_path, lines)
    assert not (tmp_path / "job.yaml").exists()
