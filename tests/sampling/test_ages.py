"""A node's date reaches a dated question as an age."""

import numpy as np
import pyarrow as pa
import pytest
import shardsage

from tests.graphs import vectors, write

DAY = 86_400


@pytest.mark.parametrize("model", [{}, {"aggregator": "mean"}, {"typed": False}])
def test_young_accounts_are_told_from_old_ones_after_the_training_period(tmp_path, model):
    rng, count = np.random.default_rng(0), 1500
    opened, ages = rng.integers(1000, size=count), rng.integers(1, 60, count)
    days = {"opened": opened, "asked": opened + ages}
    times = {name: pa.array(DAY * own, pa.timestamp("s")) for name, own in days.items()}
    accounts = {"id": np.arange(count), "kind": rng.choice(["a", "b"], count), "opened": times["opened"]}
    paid = {"src": np.arange(10, 500), "dst": rng.integers(9, size=490), "t": times["opened"][-490:]}
    asked = {"id": np.arange(count), "t": times["asked"], "label": ages < 20}
    job = {
        "workdir": str(tmp_path / "out"),
        "nodes": {"account": {"path": write(tmp_path / "n.parquet", accounts), "features": ["kind", "opened"]}},
        "edges": {"paid": {"path": write(tmp_path / "e.parquet", paid), "timestamp": "t"}},
        "labels": {"young": {"path": write(tmp_path / "q.parquet", asked), "label": "label", "timestamp": "t"}},
        "model": {"dim": 8, "fanouts": [2], "dropout": 0, **model},
        "train": {"epochs": 12, "learning_rate": 0.05, "precision": "fp32"},
    }
    assert shardsage.run(job)["evaluate"]["test"]["roc_auc"] > 0.97
    # The last account has no edge, so its published vector is that of a new node with its features.
    features = {name: pa.array(accounts[name])[-1].as_py() for name in ("kind", "opened")}
    assert np.allclose(shardsage.load(job).embed(features), vectors(job, "account")[-1], atol=1e-4)
