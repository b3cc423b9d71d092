"""Training again on changed tables."""

import numpy as np
import pyarrow as pa
import shardsage
from shardsage.tables import reading as reading

from tests.graphs import make_link_job, model_card, model_folder, ratings, vectors, write
from tests.runs import drop_edges, manifest


def test_a_model_that_validates_worse_does_not_become_current(job, tables, tmp_path):
    job["train"] |= {"epochs": 15}
    shardsage.run(job, run_id="a")
    first, nodes = model_folder(job), tables[0]
    wrong = np.where(nodes["split"] == "train", (nodes["label"] + 1) % 3, nodes["label"])
    write(tmp_path / "nodes.parquet", nodes | {"label": wrong})
    for _ in range(2):  # the rerun trains nothing, and does not let it in either
        entry = shardsage.train(job)["train"]
        assert entry["verdict"]["score"] < 0.6 < entry["verdict"]["score_to_match"]
        assert (entry["current"], model_folder(job)) == (False, first)
    assert shardsage.status(job)["train"]["state"] == "current"

    write(tmp_path / "nodes.parquet", nodes), drop_edges(job, tables, 3)
    result = shardsage.run(job, run_id="b")
    assert result["train"]["current"] and result["train"]["verdict"]["against"] == first.name
    assert (manifest(job, "b")["space_changed"], manifest(job, "b")["previous"]) == (True, "a")


def test_without_held_out_rows_the_loss_decides(job, tables):
    shardsage.train(job, {"train.objective": "unsupervised"}), drop_edges(job, tables, 3)
    entry = shardsage.train(job, {"train.objective": "unsupervised"})["train"]
    assert entry["current"] and entry["verdict"]["metric"] == "loss"


def test_a_warm_start_keeps_the_space_and_the_ids_vectors(tmp_path):
    films, log = ratings()
    job = make_link_job(tmp_path, films, log, train={"warm_start": True})
    shardsage.run(job)
    parent, before, rows = model_folder(job), vectors(job, "film"), model_card(job).architecture.id_rows
    newcomer = pa.table({"src": [-1] * 3, "dst": films["id"][:3], "split": ["train"] * 3})
    write(tmp_path / "edges.parquet", pa.concat_tables([pa.table(log), newcomer]))
    gentle = {"train.learning_rate": 1e-6, "train.id_learning_rate": 1e-6}
    assert shardsage.run(job, gentle)["train"]["parent"] == parent.name
    np.testing.assert_allclose(vectors(job, "film")[3:], before[3:], atol=1e-2)
    assert model_card(job).architecture.id_rows == rows + 1
    assert shardsage.run(job, gentle) == {}
    assert shardsage.train(job, {"model.dim": 8})["train"]["parent"] is None
