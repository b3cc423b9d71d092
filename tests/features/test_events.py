"""What a layer that reads events can tell apart. In each job, one property of the edges gives the label."""

import numpy as np
import pytest
import shardsage
from shardsage import JobError

from tests.graphs import write

COUNT = 600
LABELS = np.arange(COUNT) % 2
USERS, SHOPS = np.arange(COUNT), np.random.default_rng(0).integers(5, size=COUNT)
PAID = {"src": USERS, "dst": SHOPS}
RELATIONS = {
    "amount": {"paid": (PAID | {"amount": 10.0**LABELS}, {"features": ["amount"]})},
    "channel": {"paid": (PAID | {"channel": np.array(["web", "shop"])[LABELS]}, {"features": ["channel"]})},
    "age": {"paid": (PAID | {"time": 1000 * LABELS + USERS / 10}, {"timestamp": "time"})},
    "relation": {
        name: ({"src": USERS[i::2], "dst": SHOPS[i::2]}, {}) for i, name in enumerate(["paid", "saw"])
    },
}


def job_of(folder, relations):
    users = write(folder / "users.parquet", {"id": USERS, "x": USERS % 7, "y": LABELS})
    edges = {
        name: {"path": write(folder / f"{name}.parquet", rows), "src_type": "user", "dst_type": "shop", **keys}
        for name, (rows, keys) in relations.items()
    }
    return {
        "workdir": str(folder / "out"),
        "nodes": {"user": {"path": users, "features": ["x"], "label": "y"}},
        "edges": edges,
        "model": {"dim": 16, "fanouts": [3], "aggregator": "attention"},
        "train": {"epochs": 15, "learning_rate": 0.02},
    }


@pytest.mark.parametrize("relations", RELATIONS.values(), ids=RELATIONS)
def test_attention_learns_from(tmp_path, relations):
    assert shardsage.run(job_of(tmp_path, relations))["evaluate"]["test"]["accuracy"] > 0.95


def test_edge_features_are_never_silently_unused(tmp_path):
    job = job_of(tmp_path, RELATIONS["amount"])
    with pytest.raises(JobError, match="mean cannot read edge features"):
        shardsage.run(job, {"model.aggregator": "mean"})
    with pytest.raises(JobError, match="takes no edge_feat"):
        shardsage.run(job, {"model.aggregator": None, "model.layer": "tests.nn.layers:Mean"})
    assert shardsage.run(job, {"model.aggregator": None})["evaluate"]["test"]["accuracy"] > 0.95
    with pytest.raises(JobError, match=r"edges\.paid\.features do not match the model: 'amount' is missing"):
        shardsage.embed(job, {"edges.paid.features": []})


def test_a_new_nodes_neighbours_are_given_by_relation(tmp_path):
    shardsage.run(job := job_of(tmp_path, RELATIONS["relation"]))
    embedder, published = shardsage.load(job), shardsage.vectors(job, "user").sort_by("id")["embedding"]
    for user, relation in enumerate(["paid", "saw"]):
        vector = embedder.embed({"x": user}, {relation: [SHOPS[user]]}, node_type="user")
        np.testing.assert_allclose(vector, published[user].as_py(), atol=0.02)
    with pytest.raises(JobError, match="by those: paid, saw"):
        embedder.embed({"x": 0}, [0], node_type="user")
