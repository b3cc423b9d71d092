"""A planted relation and planted features come first, and noise near zero."""

import numpy as np
import pytest
import shardsage

from tests.graphs import write
from tests.payments import ACCOUNTS, payments, payments_job

USERS, SHOPS = 1500, 400


def job_of(folder, planted, **model):
    """A user's label shows in the column `planted` of their purchases, or of those shops."""
    rng = np.random.default_rng(0)
    good = rng.random(SHOPS) < 0.5
    shops = {"id": np.arange(SHOPS), "size": rng.normal(size=SHOPS), "town": rng.choice(["a", "b", "c"], SHOPS)}
    shops |= {"rating": good + 0.0 if planted == "rating" else rng.normal(size=SHOPS)}
    shops |= {"kind": np.where(good if planted == "kind" else rng.random(SHOPS) < 0.5, "fine", "poor")}
    label, src = rng.random(USERS) < 0.5, np.repeat(np.arange(USERS), 3)
    bought = np.where(label[src], *(rng.choice(np.flatnonzero(own), len(src)) for own in (good, ~good)))
    edges = {"bought": {"src": src, "dst": bought}, "passed": {"src": src, "dst": rng.permutation(bought)}}
    if planted == "amount":
        edges["bought"] |= {"hour": rng.normal(size=len(src)), "amount": label[src] + 0.0}
    users = {"id": np.arange(USERS), "age": rng.normal(size=USERS), "label": label}
    users["split"] = np.where(users["id"] % 3, "train", "val")
    return {
        "workdir": str(folder / "out"),
        "nodes": {
            "user": {
                "path": write(folder / "users.parquet", users),
                "features": ["age"],
                "label": "label",
                "split": "split",
            },
            "shop": {"path": write(folder / "shops.parquet", shops), "features": list(shops)[1:]},
        },
        "edges": {
            name: {"path": write(folder / f"{name}.parquet", own), "src_type": "user", "dst_type": "shop"}
            | {"features": list(own)[2:]}
            for name, own in edges.items()
        },
        "model": {"dim": 16, "fanouts": [3], "dropout": 0} | model,
        "train": {"epochs": 3, "batch_size": 64, "learning_rate": 0.02, "precision": "fp32"},
    }


@pytest.mark.parametrize(
    ("planted", "model"),
    [("rating", {}), ("kind", {"fanouts": [3, 2]}), ("kind", {"aggregator": "attention"}), ("amount", {})],
    ids=str,
)
def test_what_was_planted_comes_first(tmp_path, planted, model):
    found = shardsage.run(job_of(tmp_path, planted, **model))["evaluate"]["contributions"]
    (first, fall), *others = found["features"].items()
    assert first == ("edges.bought." if planted == "amount" else "nodes.shop.") + planted and fall > 0.3
    assert len(others) == 4 + 2 * (planted == "amount") and all(abs(own) < 0.03 for _, own in others)
    assert found["relations"]["bought"] > 0.3 and abs(found["relations"]["passed"]) < 0.03


def test_each_label_has_its_own_and_an_untyped_model_one_for_all_relations(tmp_path):
    job, rng = job_of(tmp_path, "rating", typed=False), np.random.default_rng(1)
    asked = {"id": np.arange(USERS), "noise": rng.normal(size=USERS), "price": rng.normal(size=USERS)}
    path = write(tmp_path / "spent.parquet", asked | {"spent": 10 * asked["price"]})
    job["labels"] = {
        "spent": {"path": path, "type": "user", "id": "id", "label": "spent", "features": ["noise", "price"]}
    }
    scores = shardsage.run(job)["evaluate"]["labels"]
    assert next(iter(scores["user"]["contributions"]["features"])) == "nodes.shop.rating"
    assert list(scores["user"]["contributions"]["relations"]) == ["bought and passed"]
    assert scores["user"]["trees_with_neighbors"]["val"]["roc_auc"] > 0.99  # which tell them apart all the same
    (first, rise), *others = scores["spent"]["contributions"]["features"].items()
    assert first == "labels.spent.price" and rise > 8 and all(abs(own) < 1 for _, own in others)


def test_a_date_counts_by_its_age_for_the_model_and_for_the_trees(tmp_path):
    rng, (accounts, paid) = np.random.default_rng(0), payments()
    accounts["born"] = rng.integers(-300, 100, ACCOUNTS).astype("datetime64[s]")
    paid["fraud"] = paid["time"] - accounts["born"].astype(int)[paid["payer"].astype(int)] > 550
    job = payments_job(tmp_path, accounts, paid | {"split": rng.choice(["train", "val"], 900)})
    job["nodes"]["account"]["features"], job["labels"]["fraud"]["split"] = ["tier", "born", "x"], "split"
    scores = shardsage.run(job, {"model.fanouts": [2], "train.epochs": 12})["evaluate"]
    assert next(iter(scores["contributions"]["features"])) == "nodes.account.born"
    assert scores["trees"]["val"]["roc_auc"] > 0.995
