"""Where there is nothing to learn, every objective and metric stays at chance, though the model memorises."""

import numpy as np
import pytest
import shardsage

from tests.graphs import make_job, write

ITEMS = 400
MEMORISING = {"train.epochs": 6, "train.learning_rate": 0.02, "train.batch_size": 256, "model.dropout": 0}


def noise_labels(form, rng, nodes):
    return {
        "classes": rng.integers(4, size=nodes),
        "rare": (rng.random(nodes) < 0.08).astype(int),
        "several": list((rng.random((nodes, 3)) < 0.3).astype(int)),
        "quantity": rng.normal(size=nodes),
    }[form]


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("classes", {}),
        ("classes", {"train.objective": "joint", "train.inductive": True}),
        ("classes", {"train.objective": "unsupervised"}),
        ("classes", {"model.id_embeddings": True, "train.smoothness": 1}),
        ("rare", {}),
        ("several", {}),
        ("quantity", {}),
    ],
)
def test_random_labels(tmp_path, form, settings):
    rng, count = np.random.default_rng(0), 2400
    nodes = {
        "id": range(count),
        "x": list(rng.normal(size=(count, 64))),
        "label": noise_labels(form, rng, count),
    }
    nodes["split"] = np.repeat(["train", "val", "test"], [400, 1000, 1000])
    job = make_job(tmp_path, nodes, dict(zip(("src", "dst"), rng.integers(count, size=(2, 4000)), strict=True)))
    result = shardsage.run(job, MEMORISING | settings)
    chance = {
        "classes": {"accuracy": 0.25, "micro_f1": 0.25, "macro_f1": 0.25, "average_precision": 0.25},
        "rare": {"accuracy": 0.92, "micro_f1": 0.92, "macro_f1": 0.5, "average_precision": 0.08},
        "several": {"micro_f1": 0.46, "macro_f1": 0.46, "average_precision": 0.3},  # F1 at best
        "quantity": {"rmse": 1, "mae": 0.8},
    }[form] | {"roc_auc": 0.53}
    scored = [
        by[split]
        for by in (result["evaluate"], result["evaluate"]["features_only"])
        for split in ("val", "test")
    ]
    for scores in [result["train"]["validation"], *scored]:
        for name in scores.keys() - {"nodes", "of", "exact", "loss"}:
            assert (
                scores[name] > chance[name] - 0.06
                if form == "quantity"
                else 0 <= scores[name] < chance[name] + 0.06
            )


def noise_clicks(folder, layout):
    rng, count = np.random.default_rng(0), 5000
    log = {"src": rng.integers(500, size=count), "dst": rng.integers(ITEMS, size=count)}
    if "timed" in layout:
        log["timestamp"] = rng.integers(50, size=count)
    if "marked" in layout:
        log["split"] = np.array(["train"] * 6 + ["val", "test"])[(log["src"] * 31 + log["dst"] * 17) % 997 % 8]
    if "cold" in layout:  # half of the items appear only after training, and have nothing to tell them apart
        log["split"] = np.where(log["dst"] < ITEMS // 2, "train", "test")
    films = {"id": range(ITEMS), "x": list(rng.normal(size=(ITEMS, 4)) * ("alike" not in layout))}
    job = make_job(folder, films, log, model={"fanouts": [5]}, train={"relation": "link"})
    job["nodes"] = {"film": job["nodes"]["node"]}
    job["edges"]["link"] |= {"src_type": "user", "dst_type": "film"}
    copy = {name: column for name, column in log.items() if name != "split"}
    other = {
        "path": write(folder / "other.parquet", copy),
        **({"timestamp": "timestamp"} if "timed" in layout else {}),
    }
    if "reverse" in layout:
        job["edges"]["back"] = other | {"src": "dst", "dst": "src", "src_type": "film", "dst_type": "user"}
    if "behaviours" in layout:
        job["edges"]["viewed"] = other | {"src_type": "user", "dst_type": "film"}
    return job


def assert_at_chance(scores, items):
    """A query has one to a few held-out items, so the best of them ranks a little higher than one would."""
    for name, value in scores.items():
        metric, _, k = name.partition("@")
        if metric in ("recall", "ndcg"):
            assert 0 <= value < 1.7 * int(k) / items, name
        elif metric in ("hit_rate", "mrr"):
            assert 0 <= value < 7 * int(k or 7) / items, name


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("plain", {"train.loss": "margin", "train.hard_negatives": 1}),
        ("reverse", {}),
        ("reverse marked", {}),
        ("behaviours", {"model.kind": "pinsage", "model.walks": 20, "train.epochs": 2}),
        ("behaviours timed", {}),
        ("alike", {"model.id_embeddings": False}),
    ],
)
def test_random_edges(tmp_path, layout, settings):
    result = shardsage.run(noise_clicks(tmp_path, layout), MEMORISING | settings)
    assert_at_chance(result["train"]["validation"], ITEMS)
    for by in (result["evaluate"], result["evaluate"]["popularity"], result["evaluate"]["content_only"]):
        assert_at_chance(by["test"], ITEMS)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_cold_items_with_one_vector_score_neither_above_chance_nor_below(tmp_path, dtype):
    job = noise_clicks(tmp_path, "cold alike")
    scores = shardsage.run(job, {"embed.dtype": dtype, "model.dim": 100, "train.epochs": 1})["evaluate"]
    for by in (scores, scores["popularity"], scores["content_only"]):
        assert by["test_cold"]["recall@20"] == pytest.approx(20 / (ITEMS / 2), abs=0.03)
        assert by["test_cold"]["ndcg@20"] < 0.1


def test_validation_on_a_sample_of_the_catalogue_is_scaled_to_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("shardsage.tasks.links.validation.MAX_ITEMS", 100)
    scores = shardsage.train(noise_clicks(tmp_path, "plain"), {"train.epochs": 1})["train"]["validation"]
    assert not scores["exact"]
    assert scores["recall@20"] < 2.4 * 20 / ITEMS  # among 100 items it would be 4 times that


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("features", [False, True])
def test_random_neighbours(tmp_path, features, reverse):
    rng, count = np.random.default_rng(0), 2000
    src, dst = rng.integers(count, size=(2, 4 * count))
    nodes = {"id": range(count), "x": list(rng.normal(size=(count, 64)))} if features else None
    job = make_job(tmp_path, nodes, {"src": src, "dst": dst}, model={"id_embeddings": not features})
    if reverse:
        job["edges"]["back"] = {"path": write(tmp_path / "back.parquet", {"src": dst, "dst": src})}
    scores = shardsage.run(job, MEMORISING)["evaluate"]["edges"]
    assert scores["nodes"] > 500
    assert scores["roc_auc"] == pytest.approx(0.5, abs=0.05)
