import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shardsage
import torch
from safetensors.torch import load_file
from shardsage import JobError, RunError
from shardsage.features.transforms import model_inputs
from shardsage.infer import layers, passes, stage
from shardsage.nn.hops import inference_hops
from shardsage.sampling.views import GraphView
from shardsage.store.csr import CSR

from tests.graphs import make_job, model_card, model_folder, node_numbers, open_store, published, vectors, write
from tests.stock import whole_graph_forward

DEEP = {"fanouts": [2, 2, 2], "layer_norm": True, "residual": True}


@pytest.mark.parametrize(
    ("model", "neighbors", "weighted"),
    [
        *(({"aggregator": name}, "all", False) for name in ("mean", "gcn", "pool", "meanpool", "lstm")),
        ({"fanouts": [5], "normalize": "none"}, "all", True),
        (DEEP | {"normalize": "each"}, "sampled", True),
        (DEEP | {"aggregator": "pool", "dense_layers": 2}, "all", False),
    ],
    ids=str,
)
def test_layerwise_output_equals_a_whole_graph_forward_of_stock_sageconv(
    tmp_path, tables, monkeypatch, model, neighbors, weighted
):
    monkeypatch.setattr(layers, "_CHUNK_VALUES", 200)
    monkeypatch.setattr(layers, "_CHUNK_EDGES", 15)  # fewer than the largest lists have
    edges = tables[1] | ({"weight": np.arange(1500) % 4} if weighted else {})
    job = make_job(tmp_path, tables[0], edges, model=model, embed={"neighbors": neighbors})
    shardsage.run(job)

    store, card = open_store(job), model_card(job)
    numbers, reader, view = (
        np.array(list(node_numbers(store).values())),
        store.reader(),
        GraphView(True).neighbors(store),
    )
    position = {number: i for i, number in enumerate(numbers)}
    blocks = [
        reader.sample(hop.edges, numbers)
        for hop in reversed(inference_hops(store, card, GraphView(True), neighbors))
    ]
    blocks = [CSR(b.offsets, np.array([position[n] for n in b.nodes]), b.weights) for b in blocks]
    inputs = torch.tensor(reader.gather(model_inputs(store, card.transforms, view), numbers, np.float32))
    expected = whole_graph_forward(
        load_file(model_folder(job) / "weights.safetensors"), card.architecture, blocks, inputs
    )
    np.testing.assert_allclose(vectors(job), expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"model.aggregator": "lstm"}, {"embed.neighbors": "sampled"}], ids=str
)
def test_one_model_gives_the_same_embeddings_with_any_shards(job, tmp_path, settings):
    shardsage.run(job, settings)
    for shards in (1, 3, 8, 128):  # with 128, many are empty or hold only isolated nodes
        other = job | {"workdir": str(tmp_path / str(shards)), "graph": {"shards": shards}}
        shardsage.embed(other, settings, model=job["workdir"])
        np.testing.assert_allclose(vectors(other), vectors(job), atol=1e-5)


def test_bf16_embeddings_are_close(job):
    shardsage.run(job)
    exact = vectors(job)
    shardsage.embed(job, {"train.precision": "bf16"})
    assert 0.999 <= (vectors(job) * exact).sum(axis=1).min() < 1 - 1e-6


@pytest.mark.parametrize(
    "model",
    [DEEP, {"aggregator": "meanpool", "normalize": "each"}, {"typed": True, "id_embeddings": True}],
    ids=str,
)
def test_a_large_graphs_hidden_rows_have_eight_bits_unless_fp32_is_asked_for(
    tmp_path, tables, monkeypatch, model
):
    job = make_job(tmp_path, tables[0], tables[1] | {"weight": np.arange(1500) % 4}, model=model | {"dim": 128})
    monkeypatch.setattr(passes, "CACHED_VALUES", 0)
    monkeypatch.setattr(layers, "choose_precision", lambda *_: "fp32")
    shardsage.run(job)
    exact = vectors(job)
    shardsage.embed(job, {"train.precision": "auto"})
    assert 0 < np.linalg.norm(vectors(job) - exact, axis=1).max() < 0.01


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_published_layout(job, tables, dtype):
    entry = shardsage.run(job, {"embed.dtype": dtype})["embed"]
    table, folder = published(job), Path(entry["path"])
    assert table["id"].to_pylist() == sorted(tables[0]["id"])
    assert table.column_names == ["id", "embedding", "prediction", "score"]
    assert (table["embedding"].type.list_size, vectors(job).dtype) == (16, dtype)
    np.testing.assert_allclose(np.linalg.norm(vectors(job), axis=1), 1, atol=1e-3)
    manifest = json.loads((folder / "_manifest.json").read_text())
    assert entry["rows"] == entry["computed"] == sum(file["rows"] for file in manifest["files"].values()) == 300
    assert manifest["model"] == model_folder(job).name
    files = {
        str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file() and p.name != "_manifest.json"
    }
    checksums = {
        name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for name, path in files.items()
    }
    assert checksums == {name: file["checksum"] for name, file in manifest["files"].items()}


def test_unchanged_stages_are_skipped_and_status_says_which_are_stale(job, tables, tmp_path):
    def states(overrides=()):
        return [entry["state"] for entry in shardsage.status(job, overrides).values()]

    assert states() == ["missing"] * 4
    assert list(shardsage.run(job)) == ["ingest", "train", "embed", "evaluate"]
    assert states() == ["current"] * 4
    assert shardsage.run(job, {"train.workers": 1, "graph.access": "auto"}) == {}
    assert shardsage.embed(job)["embed"]["computed"] == 0
    write(tmp_path / "edges.parquet", tables[1])  # saved again, with the same rows
    assert states() == ["stale"] * 4
    assert list(shardsage.run(job)) == ["ingest"]
    assert states({"embed.dtype": "float16"}) == ["current", "current", "stale", "stale"]
    assert list(shardsage.run(job, {"embed.dtype": "float16"})) == ["embed", "evaluate"]
    assert list(shardsage.run(job, {"model.dim": 8})) == ["train", "embed", "evaluate"]
    assert shardsage.run(job) == {}
    assert vectors(job).shape == (300, 16)


def test_a_node_that_training_never_saw_gets_the_models_transforms(job, tables, tmp_path):
    shardsage.run(job)
    before, model = vectors(job), model_folder(job)
    nodes = pa.table(tables[0])
    twins = nodes[-5:].set_column(0, "id", pa.array(10**9 + np.arange(5)))  # of isolated nodes
    outliers = pa.table(
        {
            "id": 2 * 10**9 + np.arange(500),
            "x": [[99.0] * 6] * 500,
            "label": [0] * 500,
            "split": ["train"] * 500,
        }
    )
    write(tmp_path / "nodes.parquet", pa.concat_tables([nodes, twins, outliers.cast(nodes.schema)]))
    assert list(shardsage.embed(job, run_id="2027-01-02")) == ["ingest", "embed"]
    assert model_folder(job) == model
    np.testing.assert_allclose(vectors(job)[:300], before, atol=1e-6)
    originals = np.searchsorted(np.sort(tables[0]["id"]), tables[0]["id"][-5:])
    np.testing.assert_allclose(vectors(job)[300:305], before[originals], atol=1e-6)


def test_a_model_embeds_another_jobs_graph_and_refuses_other_features(job, tables, tmp_path):
    shardsage.run(job)
    other = make_job(tmp_path / "other", tables[0] | {"y": np.ones(300)}, tables[1])
    other["nodes"] = {"paper": other["nodes"]["node"]}
    shardsage.embed(other, model=model_folder(job))
    np.testing.assert_allclose(vectors(other, "paper"), vectors(job), atol=1e-5)
    assert shardsage.evaluate(other)["evaluate"]["test"] == shardsage.evaluate(job)["evaluate"]["test"]
    with pytest.raises(JobError, match="'x' is missing; the model was trained without 'y'"):
        shardsage.embed(other, {"nodes.paper.features": ["y"]}, model=job["workdir"])
    narrow = make_job(tmp_path / "narrow", tables[0] | {"x": np.ones(300)}, tables[1])
    with pytest.raises(JobError, match="'x' has 1 values where the model expects 6"):
        shardsage.embed(narrow, model=job["workdir"])


@pytest.mark.parametrize("aggregator", ["mean", "gcn", "pool", "meanpool", "lstm"])
def test_nodes_that_weisfeiler_lehman_cannot_tell_apart_get_equal_embeddings(tmp_path, aggregator):
    ring, triangles, path = [(i, (i + 1) % 6) for i in range(6)], [(6, 7), (7, 8), (8, 6)], [(9, 10), (10, 11)]
    src, dst = zip(*ring, *triangles, *path, strict=True)
    job = make_job(
        tmp_path, None, {"src": src, "dst": dst}, model={"aggregator": aggregator, "id_embeddings": False}
    )
    shardsage.run(job)
    found = vectors(job)
    np.testing.assert_allclose(found[:9], found[[0] * 9], atol=1e-6)
    np.testing.assert_allclose(found[9], found[11], atol=1e-6)
    assert not np.allclose(found[0], found[10], atol=1e-3)


def test_a_crash_publishes_nothing_and_the_rerun_redoes_no_finished_part(job, monkeypatch):
    shardsage.run(job)
    first, latest, write_part = published(job), Path(job["workdir"], "embeddings/LATEST"), stage.whole_part
    before = latest.read_text()
    with monkeypatch.context() as patch:
        patch.setattr(
            stage, "whole_part", lambda *arguments: write_part(*arguments) if arguments[-1] < 3 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            shardsage.embed(job, run_id="night")
    assert latest.read_text() == before
    assert not (latest.parent / "night/_manifest.json").exists()
    monkeypatch.setattr(layers, "hidden_part", None)
    assert 0 < shardsage.embed(job, run_id="night")["embed"]["computed"] < 120
    assert latest.read_text() == "night\n"
    assert published(job).equals(first)


def test_a_run_id_is_never_reused_for_other_inputs(job):
    shardsage.train(job), shardsage.embed(job, run_id="night")
    assert shardsage.embed(job, run_id="night")["embed"]["skipped"]
    with pytest.raises(JobError, match="already published"):
        shardsage.embed(job, {"embed.neighbors": "sampled"}, run_id="night")


@pytest.mark.parametrize("run_id", ["../models", "a/b", "LATEST", "", ".hidden"])
def test_a_run_id_stays_a_name(job, run_id):
    with pytest.raises(JobError, match="cannot be a run id"):
        shardsage.embed(job, run_id=run_id)


def test_stages_out_of_order_say_what_to_run(job):
    with pytest.raises(JobError, match="shardsage train"):
        shardsage.embed(job)
    with pytest.raises(JobError, match="no embeddings"):
        shardsage.evaluate(job)


def test_damaged_weights_and_newer_formats_are_refused(job):
    shardsage.train(job)
    weights, card = model_folder(job) / "weights.safetensors", model_folder(job) / "model.json"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(RunError, match="does not match its checksum"):
        shardsage.embed(job)
    card.write_text(json.dumps(json.loads(card.read_text()) | {"version": 99}))
    with pytest.raises(RunError, match="newer shardsage"):
        shardsage.embed(job)
