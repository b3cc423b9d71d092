"""Small graphs as the user's tables, and ways to read results back."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from shardsage.job import load_job
from shardsage.nn.card import CARD, ModelCard
from shardsage.session import Session
from shardsage.store import ids
from shardsage.store.files import as_numpy
from shardsage.tasks.registry import task_to_train
from shardsage.train.plan import make_plan

PINSAGE = {"model.kind": "pinsage", "model.walks": 50, "model.neighborhood": 8}
TINY = {"model": {"dim": 16, "fanouts": [3, 4]}, "train": {"epochs": 2, "batch_size": 64, "precision": "fp32"}}


def random_tables(nodes=300, edges=1500, features=6, classes=3, seed=0):
    """Classes that neighbours mostly share. The last ten nodes are isolated."""
    rng = np.random.default_rng(seed)
    user_ids = rng.permutation(nodes) * 1009 - 5000
    labels = np.arange(nodes) % classes
    src, dst = rng.integers(nodes - 10 - classes, size=(2, edges))
    dst = np.where(rng.random(edges) < 0.8, dst - labels[dst] + labels[src], dst)
    x = 0.5 * rng.normal(size=(classes, features))[labels] + rng.normal(size=(nodes, features))
    node_table = {
        "id": user_ids,
        "x": pa.FixedSizeListArray.from_arrays(x.astype(np.float32).ravel(), features),
        "label": labels,
        "split": rng.choice(["train", "val", "test"], nodes, p=[0.6, 0.2, 0.2]),
    }
    return node_table, {"src": user_ids[src], "dst": user_ids[dst]}


def write(path, columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return str(path)


def make_job(folder, nodes, edges, **sections):
    """A job dict over the tables. Columns named x, label, split, weight and timestamp get those roles."""

    def roles(table, *names):
        return {name: name for name in names if name in table}

    job = {"workdir": str(folder / "out")}
    edge_roles = roles(edges, "weight", "split", "timestamp")
    job["edges"] = {"link": {"path": write(folder / "edges.parquet", edges), **edge_roles}}
    if nodes:
        node_roles = roles(nodes, "label", "split", "timestamp") | {"features": list(roles(nodes, "x"))}
        job["nodes"] = {"node": {"path": write(folder / "nodes.parquet", nodes), **node_roles}}
    return job | {name: TINY.get(name, {}) | sections.get(name, {}) for name in {*TINY, *sections}}


def published(job, node_type="node"):
    runs = Path(job["workdir"], "embeddings")
    return pq.read_table(runs / (runs / "LATEST").read_text().strip() / node_type).sort_by("id")


def vectors(job, node_type="node"):
    return as_numpy(published(job, node_type)["embedding"].combine_chunks())


def model_folder(job):
    models = Path(job["workdir"], "models")
    return models / (models / "CURRENT").read_text().strip()


def model_card(job):
    return ModelCard.read(str(model_folder(job) / CARD))


def open_store(job, overrides=()):
    session = Session(load_job(job, overrides))
    session.ingest()
    return session.store


def open_task(job, overrides=()):
    return task_to_train(load_job(job, overrides), open_store(job, overrides))


def training_plan(job, overrides=()):
    task = open_task(job, overrides)
    return make_plan(task, "model"), task.store


def node_numbers(store, node_type="node"):
    """Each of the user's ids and its node number, in id order."""
    found = {}
    for part in store.layout.parts_of(node_type):
        user_ids = store.layout.nodes.read(part)["id"].to_pylist()
        found |= dict(zip(user_ids, ids.numbers(part, np.arange(len(user_ids))).tolist(), strict=True))
    return dict(sorted(found.items()))


def neighbor_ids(store, edges, node_type="node"):
    """{id: [neighbour ids]}, in list order."""
    names = {number: name for t in store.layout.types for name, number in node_numbers(store, t).items()}
    numbers = node_numbers(store, node_type)
    lists = store.reader().sample(edges, np.array(list(numbers.values())))
    pieces = np.split(lists.nodes, lists.offsets[1:-1])
    return {name: [names[n] for n in piece] for name, piece in zip(numbers, pieces, strict=True)}


def ratings(users=120, items=60, each=10, seed=0):
    """Users of four tastes, who mostly rate films of their own. Each has one val and one test rating."""
    rng = np.random.default_rng(seed)
    odds = np.where(np.arange(items) % 4 == np.arange(4)[:, None], 40.0, 1.0) / np.sqrt(
        1 + np.arange(items) // 4
    )
    chosen = [rng.choice(items, each, replace=False, p=odds[u % 4] / odds[u % 4].sum()) for u in range(users)]
    names = np.char.mod("%04d", np.arange(items))
    films = {"id": names, "x": list(np.eye(4)[np.arange(items) % 4]), "title": np.char.add("Film ", names)}
    log = {"src": np.repeat(np.arange(users), each), "dst": names[rng.permuted(chosen, axis=1).ravel()]}
    return films, log | {"split": np.tile(["train"] * (each - 2) + ["val", "test"], users)}


def make_link_job(folder, films, log, **sections):
    job = make_job(folder, films, log, **sections)
    job["nodes"] = {"film": job["nodes"]["node"] | {"display": "title"}}
    job["edges"]["link"] |= {"src_type": "user", "dst_type": "film"}
    return job
