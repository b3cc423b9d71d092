"""`tune` ranks settings by validation, and changes nothing that anyone reads."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import shardsage
import yaml
from shardsage import JobError
from shardsage.cli import app
from shardsage.nn.card import CARD, ModelCard
from typer.testing import CliRunner

from tests.graphs import make_job, make_link_job, ratings

RATES = {"train.learning_rate": [1e-7, 0.03]}


def pointers(job):
    return {
        path: path.read_text()
        for name in ("CURRENT", "LATEST")
        for path in Path(job["workdir"]).glob(f"*/{name}")
    }


def scores(result):
    return [(own["settings"], own["score"]) for own in result["tune"]["candidates"]]


def test_the_printed_command_publishes_the_winner_without_training(tmp_path, job):
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    tries = ["--try", "train.learning_rate=[1e-7,0.03,1e30]", "--try", "model.fanouts=[[2],[2,2]]"]
    shown = CliRunner().invoke(app, ["tune", str(path), *tries, "--set", "model.dim=8"])
    assert shown.exit_code == 0, shown.output
    rows = shown.stdout.splitlines()
    assert ("rate=0.03" in rows[1], "failed" in rows[-1]) == (True, True)
    assert [path.parent.name for path in pointers(job)] == ["_graph"]
    assert not list(Path(job["workdir"]).glob("e*"))
    command = shlex.split(shown.stderr.rpartition(": shardsage ")[2])
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, "Training" in result.stderr) == (0, False)


def test_a_second_command_trains_only_what_is_new(job):
    shardsage.run(job)
    before = pointers(job)
    first = shardsage.tune(job, RATES)
    again = shardsage.tune(job, ["train.learning_rate=[0.03, 1.0e-7, null]"])
    assert not any(own["trained"] for own in again["tune"]["candidates"])
    assert all(own in scores(again) for own in scores(first))
    columns = shardsage.tune(job, {"nodes.node.features": [[], ["x"]]}, {"train.learning_rate": 0.03})["tune"]
    assert columns["best"] == {"nodes.node.features": ["x"]}
    assert [own["trained"] for own in columns["candidates"]] == [False, True]
    assert pointers(job) == before
    assert columns["candidates"][1]["model"] in shardsage.prune(job, models=True)["prune"]["models"]
    assert not [*Path(job["workdir"]).glob("_tuning/*/[_m]*/*")]


def test_the_winner_keeps_the_space_of_the_latest_run(job):
    run = shardsage.run(job)["embed"]["run"]
    best = shardsage.tune(job, {"train.learning_rate": [0.03]})["tune"]["best"]
    winner = shardsage.train(job, best)["train"]
    assert (winner["examples"], ModelCard.read(f"{winner['path']}/{CARD}").rotated_onto) == (0, run)
    assert not Path(winner["path"], "validated").exists()


def test_test_labels_change_nothing(tmp_path, tables):
    nodes, edges = tables
    wrong = nodes | {"label": np.where(nodes["split"] == "test", 0, nodes["label"])}
    jobs = [make_job(tmp_path / str(i), own, edges) for i, own in enumerate((nodes, wrong))]
    assert scores(shardsage.tune(jobs[0], RATES)) == scores(shardsage.tune(jobs[1], RATES))


def test_only_the_winner_of_a_link_job_is_refitted(tmp_path):
    films, log = ratings()
    job = make_link_job(tmp_path, films, {"src": log["src"], "dst": log["dst"]})
    best = shardsage.tune(job, {"model.dim": [4, 8]})["tune"]
    models = Path(job["workdir"], "models")
    assert {path.name for path in models.glob("*/*")} == {"validated"}
    winner = shardsage.train(job, best["best"])["train"]
    assert winner["validation"] == best["candidates"][0]["validation"]
    assert shardsage.prune(job, models=True)["prune"]["models"] == [best["candidates"][1]["model"]]
    assert {path.name for path in models.iterdir()} == {"CURRENT", winner["model"]}


@pytest.mark.parametrize(
    ("tries", "message"),
    [
        ([], "nothing to try"),
        (["model.dim=8"], "give a list"),
        (["model.dim=[8]", "model.dim=[16]"], "given twice"),
        (["model.dim=[8,-1]"], "model.dim"),
        (["model.dims=[8]"], "Did you mean 'dim'"),
        (["nodes.node.split=[split,null]"], "cannot compare"),
        (["train.workers=[1,2]"], "cannot compare"),
        ({"seed": range(20), "model.dim": range(1, 20)}, "380 combinations"),
        (["seed=[0,1]"], "validated on other rows"),
        (["train.objective=[supervised,link]"], "validated on other rows"),
        (["train.objective=[unsupervised]"], "no validation rows"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_any_training(job, tries, message):
    with pytest.raises(JobError, match=message):
        shardsage.tune(job, tries, {"nodes.node.split": None})
    assert not Path(job["workdir"], "models").exists()
