"""A cached table's name holds all that its bytes depend on."""

import re
from functools import partial

import numpy as np
import pytest
import shardsage
from shardsage.job import Job, load_job
from shardsage.job.section import Section
from shardsage.store.files import Table
from shardsage.store.keys import key_of

from tests.graphs import make_job, write

# For every key that shapes a model or a run, another value than the jobs below have.
CHANGES = {
    "seed": 1,
    "nodes.node.features": ["word", "x"],
    "nodes.node.kinds": {"word": "text"},
    "nodes.node.task": "regression",
    "nodes.node.split": None,
    "edges.link.directed": True,
    "edges.link.weight": None,
    "edges.link.timestamp": None,
    "edges.link.min_weight": 2,
    "edges.link.features": ["weight"],
    "edges.other.messages": False,
    "graph.shards": 1,
    "graph.id_salt": 1,
    "model.kind": "pinsage",
    "model.aggregator": "lstm",
    "model.layer": "tests.nn.layers:Mean",
    "model.backend": "dgl",
    "model.typed": False,
    "model.quantiles": 4,
    "model.fanouts": [2, 2],
    "model.dim": 4,
    "model.dense_layers": 1,
    "model.normalize": "none",
    "model.dropout": 0.3,
    "model.input_dropout": 0.3,
    "model.layer_norm": True,
    "model.residual": True,
    "model.replace": True,
    "model.weighted": False,
    "model.id_embeddings": True,
    "model.max_ids": 5,
    "model.id_dropout": 0.5,
    "model.walks": 9,
    "model.walk_length": 2,
    "model.restart": 0.1,
    "model.neighborhood": 2,
    "model.importance": False,
    "train.objective": "unsupervised",
    "train.relation": "other",
    "train.loss": "margin",
    "train.margin": 0.5,
    "train.recency": 2,
    "train.hard_negatives": 1,
    "train.id_learning_rate": 0.5,
    "train.id_weight_decay": 0.5,
    "train.epochs": 1,
    "train.max_steps": 2,
    "train.batch_size": 16,
    "train.patience": 1,
    "train.learning_rate": 0.1,
    "train.schedule": "constant",
    "train.warmup": 0.9,
    "train.weight_decay": 0.9,
    "train.l2": 0.1,
    "train.neighbor_l2": 0.1,
    "train.average_weights": True,
    "train.inductive": True,
    "train.walk_length": 2,
    "train.negatives": 3,
    "train.negative_weight": 5,
    "train.temperature": 2,
    "train.walk_weight": 1,
    "train.smoothness": 0.5,
    "train.precision": "bf16",
    "embed.neighbors": "sampled",
    "embed.dtype": "float16",
}
LINK_KEYS = r"seed|edges|model\.(w|rest|neigh|imp|max)|train\.(rel|rec|hard)"
# Where and when the work is done, and what becomes of it.
ELSEWHERE = {
    "graph.access",
    "graph.replicate",
    "train.workers",
    "train.checkpoint_seconds",
    "train.warm_start",
    "train.keep_space",
    "train.promotion_margin",
}


def test_every_key_of_the_job_is_tried():
    sections = {
        name: field.default for name, field in Job.model_fields.items() if isinstance(field.default, Section)
    }
    keys = {f"{name}.{key}" for name in set(sections) - {"cluster", "publish"} for key, _ in sections[name]}
    assert keys - set(CHANGES) == ELSEWHERE


@pytest.mark.parametrize(
    ("base", "keys"),
    [({}, "."), ({"train.objective": "link", "model.kind": "pinsage"}, LINK_KEYS)],
    ids=["labels", "links"],
)
@pytest.mark.slow
def test_a_changed_key_changes_a_tables_name_or_leaves_its_bytes(tmp_path, monkeypatch, base, keys):
    rng, checksums, write_part = np.random.default_rng(0), {}, Table.write
    nodes = {"id": range(60), "x": rng.normal(size=60), "word": rng.choice(["a b", "c"], 60)}
    nodes |= {"label": np.arange(60) % 3, "split": np.repeat(["train", "val", "test"], [40, 10, 10])}
    src, dst, weight, time = rng.integers(1, 60, (4, 300))
    job = make_job(tmp_path, nodes, {"src": src, "dst": dst, "weight": weight % 3 + 1, "timestamp": time})
    job["nodes"]["node"]["features"].append("word")
    job["edges"]["other"] = {"path": write(tmp_path / "other.parquet", {"src": src[::-1], "dst": dst})}
    base = {"graph.shards": 2, "train.max_steps": 1, "train.relation": "link", "model.walks": 20} | base

    def recorded(table, part, columns):
        written = write_part(table, part, columns)
        name = table.url(part).split("/", len(tmp_path.parts) + 1)[-1]
        assert name.startswith("_graph") or checksums.setdefault(name, written) == written, f"{key}: {name}"
        return written

    monkeypatch.setattr(Table, "write", recorded)
    tried, changes = 0, [change for change in CHANGES.items() if re.match(keys, change[0])]
    for key, value in [("seed", 0), *changes]:
        try:
            changed = load_job(job, base | {key: value, "workdir": str(tmp_path / str(tried))})
        except shardsage.JobError:  # the two do not go together
            continue
        shardsage.train(changed)
        shardsage.embed(changed)
        tried += 1
    assert tried > len(changes) - 5
    assert len(checksums) > tried


def test_a_key_follows_the_order_of_its_inputs_but_not_the_workdirs_place():
    assert key_of({"a": 1, "b": 2}, ()) != key_of({"b": 2, "a": 1}, ())
    assert key_of(Table("/a/t", range(2)), ("/a",)) == key_of(Table("/b/t", range(2)), ("/b",))
    assert key_of(partial(write, 1), ()) != key_of(partial(write, 1.0), ())


def test_what_a_key_cannot_describe_is_refused():
    hidden = object()
    for inputs in (hidden, lambda: hidden):
        with pytest.raises(TypeError):
            key_of(inputs, ())
