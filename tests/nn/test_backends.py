"""Whole jobs on stock DGL, and on layers of the user's own."""

import json
import sys

import numpy as np
import pytest
import shardsage
import yaml
from shardsage import JobError
from shardsage.nn.stock import SAGEConv

from tests.graphs import make_job, make_link_job, model_card, model_folder, published, ratings, vectors, write

LAYERS = "tests.nn.layers"


@pytest.fixture
def calls(monkeypatch):
    """Whether each call of stock SAGEConv came in training."""
    seen, forward = [], SAGEConv.forward

    def counted(self, graph, *rest):
        assert graph.is_block
        seen.append(self.training)
        return forward(self, graph, *rest)

    monkeypatch.setattr(SAGEConv, "forward", counted)
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        *({"model.aggregator": name} for name in ("mean", "gcn", "pool", "meanpool", "lstm")),
        {"train.objective": "link"},
        {"train.objective": "link", "model.kind": "pinsage"},
    ],
    ids=str,
)
def test_the_fused_default_trains_and_embeds_as_stock_dgl_does(tmp_path, tables, calls, settings):
    edges = tables[1] | {"weight": 1 + np.arange(1500) % 3}
    fused, stock = (make_job(tmp_path / name, tables[0], edges, train={"max_steps": 6}) for name in "ab")
    shardsage.run(fused, settings)
    assert not calls
    shardsage.train(stock, settings | {"model.backend": "dgl"})
    assert any(calls)
    calls.clear()
    shardsage.embed(stock, settings | {"model.backend": "dgl"})
    assert calls
    losses = [[epoch.loss for epoch in model_card(job).history] for job in (fused, stock)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    np.testing.assert_allclose(vectors(fused), vectors(stock), atol=2e-3)


def test_a_model_of_one_backend_embeds_on_the_other(job, calls):
    shardsage.run(job)
    fused = vectors(job)
    assert shardsage.embed(job, {"model.backend": "dgl"})["embed"]["computed"] == 300
    assert calls
    np.testing.assert_allclose(vectors(job), fused, atol=1e-5)


@pytest.mark.parametrize("neighbors", ["all", "sampled"])
@pytest.mark.parametrize(
    "model",
    [
        *({"layer": f"{LAYERS}:{name}"} for name in ("Attention", "Relational", "WithEdges")),
        {"aggregator": "attention"},
    ],
    ids=str,
)
def test_a_layer_gives_the_same_rows_by_every_way(tmp_path, tables, model, neighbors):
    """Passes over one shard and over four, --since, and a node that is new to `load`."""
    nodes, edges = tables
    edges = {name: values[:400] for name, values in edges.items()} | {"timestamp": np.arange(400)}
    job = make_job(tmp_path, nodes, edges, model=model, embed={"neighbors": neighbors})
    job["edges"]["link"]["directed"] = True
    shardsage.run(job)
    new = shardsage.load(job).embed(
        {"x": nodes["x"][-1].as_py()}, nodes["id"][:2], node_id=int(nodes["id"][-1])
    )

    more = {"src": nodes["id"][:2], "dst": nodes["id"][[-1, -1]], "timestamp": [399, 399]}
    write(tmp_path / "edges.parquet", {name: np.append(edges[name], more[name]) for name in edges})
    assert shardsage.embed(job, since="LATEST")["embed"]["computed"] == 1
    whole = job | {"workdir": str(tmp_path / "whole"), "graph": {"shards": 1}}
    shardsage.embed(whole, model=job["workdir"])
    np.testing.assert_allclose(vectors(job), vectors(whole), atol=1e-5)
    row = published(job)["id"].to_pylist().index(nodes["id"][-1])
    np.testing.assert_allclose(new, vectors(whole)[row], atol=1e-5)


def test_a_layer_that_is_stock_sageconv_trains_as_the_default_does(tmp_path):
    jobs = [make_link_job(tmp_path / name, *ratings(), model={"id_embeddings": False}) for name in "ab"]
    shardsage.run(jobs[0])
    shardsage.run(jobs[1], {"model.layer": f"{LAYERS}:Mean"})
    np.testing.assert_allclose(vectors(jobs[0], "film"), vectors(jobs[1], "film"), atol=2e-3)


def test_a_layer_beside_the_job_file_is_found_and_an_edit_to_it_is_noticed(job, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (source := tmp_path / "beside_the_job.py").write_text(f"from {LAYERS} import Mean\nclass Mine(Mean): ...\n")
    job["model"]["layer"] = "beside_the_job:Mine"
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert "train" in shardsage.run(file)
    assert not shardsage.run(file)
    source.write_text(f"{source.read_text()}# changed\n")
    assert shardsage.embed(file, since="LATEST")["embed"]["computed"] == 300
    assert "skipped" not in shardsage.train(file)["train"]


def test_a_models_files_alone_cause_no_import(job, tmp_path, monkeypatch):
    shardsage.run(job)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    card = json.loads((file := model_folder(job) / "model.json").read_text())
    code = {"name": "planted:Conv", "root": str(tmp_path), "source": "", "inputs": []}
    card["architecture"] |= {"layer": "planted:Conv", "backend": {"stock": False, "layer": code}}
    file.write_text(json.dumps(card))
    for verb in (shardsage.load, lambda job: shardsage.embed(job, run_id="again")):
        with pytest.raises(JobError, match=r"trained with model\.layer: planted:Conv"):
            verb(job)
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("my_layers.Conv", "module:Class"),
        ("no_such_module:Conv", "cannot import no_such_module:Conv"),
        (f"{LAYERS}:Missing", "cannot import"),
        ("json:JSONDecoder", "not a subclass of torch.nn.Module"),
        ("dgl.nn:GATv2Conv", "num_heads"),
        (f"{LAYERS}:TooWide", "out_feats = 16"),
        (f"{LAYERS}:NeedsNeighbours", "allow_zero_in_degree"),
    ],
)
def test_a_layer_that_cannot_work_is_refused_by_its_cause(job, layer, message):
    with pytest.raises(JobError, match=message):
        shardsage.run(job, {"model.layer": layer})
