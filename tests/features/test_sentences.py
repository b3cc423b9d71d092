"""Text through a pretrained sentence encoder. The quick tests make a tiny one."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardsage
from onnx import TensorProto, helper, numpy_helper
from shardsage import JobError
from shardsage.features import pretrained
from shardsage.features.pretrained import Pretrained
from shardsage.storage.workdir import Workdir
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.graphs import make_job, model_folder, vectors, write

WORDS = ["?", "cat", "dog", *map(str, range(10))]
COUNT = 200
CLASSES = np.arange(COUNT) % 2
TEXTS = [f"{('cat', 'dog')[c]} {' '.join(str(i))}" for i, c in enumerate(CLASSES)]


def write_encoder(folder, seed=0):
    """A token's vector is a row of the table that this returns."""
    table = np.random.default_rng(seed).normal(size=(len(WORDS), 8)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])],
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["texts", "tokens", 8])],
        [numpy_helper.from_array(table, "table")],
    )
    folder.mkdir(exist_ok=True)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]),
        folder / "model.onnx",
    )
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(folder / "tokenizer.json")
    return table


def nodes(texts):
    return {"id": np.arange(COUNT), "x": texts, "label": CLASSES}


@pytest.fixture
def job(tmp_path):
    write_encoder(tmp_path / "encoder")
    job = make_job(
        tmp_path, nodes(TEXTS), {"src": [0], "dst": [2]}, train={"epochs": 10, "learning_rate": 0.02}
    )
    return job | {"text_encoder": str(tmp_path / "encoder")}


@pytest.fixture
def encoded(monkeypatch):
    """The texts that the encoder has read."""
    texts, embed = [], Pretrained.embed
    monkeypatch.setattr(
        Pretrained, "embed", lambda self, own: texts.extend(own.to_pylist()) or embed(self, own)
    )
    return texts


@pytest.mark.parametrize("first_token", [False, True])
def test_tokens_are_pooled_as_the_encoder_says(tmp_path, first_token):
    table = write_encoder(folder := tmp_path / "encoder")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": first_token}))
    found = Pretrained.fetch(str(folder), Workdir(str(tmp_path))).embed(
        pa.array(["cat dog", "dog", "1 " * 999])
    )
    expected = np.stack([table[1] + table[2] * (not first_token), table[2], table[4]])
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-3)


def test_a_night_encodes_only_new_text(tmp_path, job, encoded):
    assert shardsage.run(job)["evaluate"]["test"]["accuracy"] > 0.9
    assert sorted(encoded) == sorted(TEXTS)
    before = vectors(job)
    encoded.clear()
    shutil.rmtree(job["text_encoder"])  # the workdir has a copy
    write(tmp_path / "nodes.parquet", nodes([*TEXTS[:-3], "dog dog", " ", None]))
    assert shardsage.embed(job, since="LATEST")["embed"]["computed"] == 3
    assert encoded == ["dog dog"]
    after = vectors(job)
    np.testing.assert_allclose(after[:-3], before[:-3], atol=1e-6)
    np.testing.assert_allclose(after[-2], after[-1], atol=1e-6)
    np.testing.assert_allclose(shardsage.load(job).embed({"x": "dog dog"}), after[-3], atol=1e-5)

    for cache in Path(job["workdir"], "_text").rglob("*.parquet"):
        data = cache.read_bytes()
        cache.write_bytes(data[:100] + bytes(8) + data[108:])
    write(tmp_path / "nodes.parquet", nodes(TEXTS))
    shardsage.embed(job, run_id="damaged")
    np.testing.assert_allclose(vectors(job), before, atol=1e-6)


def test_edges_have_text_too(tmp_path, job, encoded):
    edges = {"src": np.arange(COUNT), "dst": np.arange(COUNT) + COUNT, "memo": TEXTS}
    table = {"id": np.arange(2 * COUNT), "label": np.tile(CLASSES, 2)}
    job |= make_job(tmp_path, table, edges, train=job["train"])
    job["edges"]["link"]["features"] = ["memo"]
    assert shardsage.run(job)["evaluate"]["test"]["accuracy"] > 0.9
    encoded.clear()
    write(tmp_path / "edges.parquet", edges | {"memo": ["cat cat", *TEXTS[1:]]})
    shardsage.embed(job)
    assert set(encoded) == {"cat cat"}


def test_questions_have_text_too(tmp_path, job, encoded):
    job |= make_job(tmp_path, {"id": np.arange(COUNT)}, {"src": [0], "dst": [2]}, train=job["train"])
    asked = {"id": np.arange(COUNT), "note": TEXTS, "label": CLASSES}
    path = write(tmp_path / "asked.parquet", asked)
    job["labels"] = {"pet": {"path": path, "label": "label", "features": ["note"]}}
    shardsage.run(job)
    assert sorted(encoded) == sorted(TEXTS)
    encoded.clear()
    write(path, asked | {"note": ["dog dog", *TEXTS[1:]]})
    found = pq.read_table(f"{shardsage.embed(job)['embed']['predictions']}/pet").sort_by("id")
    assert encoded == ["dog dog"]
    assert np.mean(found["prediction"].to_numpy() == CLASSES) > 0.9
    answer = shardsage.load(job).predict({"id": 0, "note": "dog dog"})
    assert answer["probability"] == pytest.approx(found["probability"][0].as_py(), abs=1e-5)


def test_only_the_job_names_the_encoder(tmp_path, job, monkeypatch):
    first = shardsage.train(job, {"train.epochs": 1})["train"]["model"]
    other = job | {"workdir": str(tmp_path / "other")}
    write_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(JobError, match="other files than the model was trained with"):
        shardsage.embed(other, model=model_folder(job))
    with monkeypatch.context() as patch, pytest.raises(JobError, match="Name it as the job's text_encoder"):
        patch.delattr(pretrained, "_library")
        shardsage.embed(other, {"text_encoder": None}, model=model_folder(job))
    settings = {"train.epochs": 1, "train.warm_start": True, "train.promotion_margin": None}
    second = shardsage.train(job, settings)["train"]
    assert (second["model"] != first, second["parent"]) == (True, None)
    shardsage.prune(job, models=True)
    assert len(list(Path(job["workdir"], "_text").iterdir())) == 1


def test_refusals(tmp_path, job, monkeypatch):
    with pytest.raises(JobError, match="no feature is text"):
        shardsage.train(job, {"nodes.node.kinds": {"x": "category"}})
    with pytest.raises(JobError, match=r"has no onnx/model\.onnx"):
        shardsage.train(job, {"text_encoder": str(tmp_path / "nowhere")})
    (tmp_path / "encoder/model.onnx").write_text("no network")
    with pytest.raises(JobError, match="text_encoder cannot be run"):
        shardsage.train(job)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(JobError, match=r"shardsage\[text\]"):
        shardsage.train(job)


@pytest.mark.slow
def test_minilm_knows_words_that_training_never_saw(tmp_path):
    """It is downloaded once, and then shard actors and two trainers do the work."""
    things = [
        ["dog", "cat", "horse", "rabbit", "goat", "wolf", "sheep", "tiger"],
        ["truck", "car", "bus", "tractor", "van", "scooter", "jeep", "taxi"],
    ]
    which = np.arange(COUNT) // 2 % 8
    texts = [
        f"A photo of a {things[c][w]}, number {i}" for i, (c, w) in enumerate(zip(CLASSES, which, strict=True))
    ]
    table = nodes(texts) | {"split": np.where(which < 5, "train", np.where(which < 6, "val", "test"))}
    job = make_job(tmp_path, table, {"src": [0], "dst": [2]}, train={"epochs": 30, "workers": 2})
    job |= {"text_encoder": "Xenova/all-MiniLM-L6-v2", "graph": {"shards": 3, "access": "remote"}}
    assert shardsage.run(job)["evaluate"]["test"]["accuracy"] > 0.9
    np.testing.assert_allclose(shardsage.load(job).embed({"x": texts[-1]}), vectors(job)[-1], atol=1e-5)
