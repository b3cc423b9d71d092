"""`init` writes a job that runs as it is."""

import json

import numpy as np
import pandas
import pytest
import yaml
from shardsage.cli import app
from typer.testing import CliRunner

from tests.graphs import ratings, write


@pytest.fixture
def shell(tmp_path, monkeypatch, inline):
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
