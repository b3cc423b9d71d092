"""Small jobs with recorded loss curves and embeddings. `python -m tests.golden.jobs` records them anew."""

import json
import tempfile
from pathlib import Path

import numpy as np
import shardsage

from tests import graphs

RECORD = Path(__file__).with_name("recorded.json")
_UNIFORM = {"smoothness": 0, "epochs": 3, "learning_rate": 0.01}


def _labelled(folder, *, weighted=False, second_relation=False, words=False, **sections):
    nodes, edges = graphs.random_tables()
    rng = np.random.default_rng(1)
    if weighted:
        edges["weight"] = rng.integers(1, 9, len(edges["src"])).astype(float)
    if words:
        nodes["colour"] = rng.choice(["red", "green", "blue", None], 300)
        nodes["shop"] = np.char.mod("s%d", rng.integers(2000, size=300))
        nodes["tags"] = [list(rng.choice(["a", "b", "c", "d"], n)) for n in rng.integers(3, size=300)]
    job = graphs.make_job(folder, nodes, edges, **sections | {"train": _UNIFORM | sections.get("train", {})})
    if words:
        job["nodes"]["node"]["features"] = ["colour", "x", "shop", "tags"]
    if second_relation:
        more = graphs.random_tables(edges=400)[1]
        job["edges"]["more"] = {"path": graphs.write(folder / "more.parquet", more), "directed": True}
    return job


def _rated(folder, *, timed=False, **sections):
    films, log = graphs.ratings()
    if timed:
        log = {"src": log["src"], "dst": log["dst"], "timestamp": np.random.default_rng(2).permutation(1200)}
    return graphs.make_link_job(folder, films, log, **sections)


JOBS = {
    "mean": lambda at: _labelled(at),
    "gcn-weighted": lambda at: _labelled(at, weighted=True, model={"aggregator": "gcn"}),
    "pool-words": lambda at: _labelled(at, words=True, model={"aggregator": "pool"}),
    "mean-words": lambda at: _labelled(at, words=True),
    "lstm": lambda at: _labelled(at, model={"aggregator": "lstm"}),
    "deep-inductive": lambda at: _labelled(at, model={"fanouts": [2, 2, 2]}, train={"inductive": True}),
    "two-relations": lambda at: _labelled(
        at, second_relation=True, model={"typed": False}, embed={"neighbors": "sampled"}
    ),
    "smoothness": lambda at: _labelled(at, train={"smoothness": 1}),
    "joint": lambda at: _labelled(at, train={"objective": "joint"}),
    "walks": lambda at: _labelled(at, train={"objective": "unsupervised"}),
    "link": lambda at: _rated(at, model={"fanouts": [5], "normalize": "end"}),
    "link-timed": lambda at: _rated(at, timed=True, model={"fanouts": [5]}, train={"epochs": 1}),
    "link-no-ids": lambda at: _rated(at, model={"id_embeddings": False}, train={"epochs": 1}),
    "pinsage": lambda at: _rated(at, model={"kind": "pinsage"}, train={"loss": "margin", "hard_negatives": 1}),
}


def outcome(job):
    """The loss of each epoch, and the first rows of each type."""
    shardsage.train(job)
    shardsage.embed(job)
    types = ["film", "user"] if "film" in job["nodes"] else ["node"]
    rows = np.concatenate([graphs.vectors(job, name)[:4] for name in types])
    return {"loss": [epoch.loss for epoch in graphs.model_card(job).history], "rows": rows.tolist()}


if __name__ == "__main__":
    lines = []
    for name, make in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            found = {key: np.round(v, 6).tolist() for key, v in outcome(make(Path(folder))).items()}
        lines.append(f"{json.dumps(name)}: {json.dumps(found)}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
