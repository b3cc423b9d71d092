"""Accounts and their dated payments, with questions about both."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tests.graphs import write

ACCOUNTS = 60
WITH_AGE = {"features": ["x", "opened"], "kinds": {"opened": "time"}}  # for the accounts' entry


def payments(count=900, seed=0):
    """A payment is fraud if it is large and goes to a mule. Mules stand out by their earlier payments."""
    rng = np.random.default_rng(seed)
    names = np.char.mod("%03d", np.arange(ACCOUNTS))
    payer = rng.integers(ACCOUNTS, size=count)
    payee = (payer + rng.integers(1, ACCOUNTS, size=count)) % ACCOUNTS
    amount, to_mule = rng.normal(size=count), payee % 2 == 0
    paid = {"payer": names[payer], "payee": names[payee], "time": 100 + np.arange(count) // 2, "amount": amount}
    paid |= {
        "channel": np.where(to_mule, "wire", "card"),
        "fraud": to_mule & (amount > 0),
        "ref": np.arange(count),
    }
    accounts = {"id": names, "x": rng.normal(size=ACCOUNTS), "opened": np.arange(ACCOUNTS)}
    return accounts | {"tier": np.where(accounts["x"] > 0, "gold", "plain")}, paid


def payments_job(folder, accounts, paid, asked=None, **labels):
    """`fraud` asks about the rows `asked`, or about every payment."""
    ends = {"src": "payer", "dst": "payee", "timestamp": "time"}
    edges = write(folder / "paid.parquet", paid)
    fraud = {"path": write(folder / "asked.parquet", asked) if asked else edges, "label": "fraud"}
    nodes = {"path": write(folder / "accounts.parquet", accounts), "features": ["x"], "timestamp": "opened"}
    return {
        "workdir": str(folder / "out"),
        "nodes": {"account": nodes},
        "edges": {"paid": {"path": edges, "features": ["amount", "channel"], **ends}},
        "labels": {"fraud": fraud | ends | {"features": ["amount"], "keep": ["ref"]}, **labels},
        "model": {"dim": 16, "fanouts": [4, 2], "dropout": 0},
        "train": {"epochs": 6, "batch_size": 128, "learning_rate": 0.02, "precision": "fp32"},
        "graph": {"shards": 2},
    }


def predictions(job, name="fraud", run=None, by="ref"):
    workdir = Path(job["workdir"])
    run = run or (workdir / "embeddings/LATEST").read_text().strip()
    return pq.read_table(workdir / "predictions" / run / name).sort_by(by)
