import numpy as np
import shardsage

from tests.graphs import (
    make_job,
    published,
    vectors,
)

LONGER = {"train.epochs": 30, "train.learning_rate": 0.01, "model.dropout": 0}


def test_embeddings_learned_without_labels_hold_the_classes(job):
    scores = shardsage.run(job, LONGER | {"train.objective": "unsupervised"})["evaluate"]
    assert scores["method"] == "probe"
    assert scores["test"]["accuracy"] > scores["features_only"]["test"]["accuracy"] + 0.1


def test_walks_find_communities_that_nothing_but_the_edges_show(tmp_path):
    """All nodes have one degree and random features, so an untrained model cannot tell the communities."""
    rng, nodes = np.random.default_rng(0), np.arange(400)
    src = np.repeat(nodes, 2)
    dst = (
        src // 100 * 100
        + np.stack([rng.permuted(nodes.reshape(4, 100), axis=1).ravel() % 100 for _ in "ab"], 1).ravel()
    )
    table = {"id": nodes, "x": rng.random(400)}
    job = make_job(tmp_path, table, {"src": src, "dst": dst}, model={"id_embeddings": True})

    def agreement(overrides):
        """How often a node's nearest beyond two hops, which the layers cannot reach, is of its community."""
        shardsage.run(job, overrides)
        near = np.eye(400)
        near[src, dst] = near[dst, src] = 1
        scores = np.where(np.linalg.matrix_power(near, 4) > 0, -np.inf, vectors(job) @ vectors(job).T)
        return np.mean(scores.argmax(axis=1) // 100 == nodes // 100)

    assert agreement({"train.learning_rate": 1e-9, "train.id_learning_rate": 1e-9}) < 0.4
    assert agreement(LONGER) > 0.8


def test_a_bare_edge_list_is_enough(tmp_path, tables):
    job = make_job(tmp_path, None, tables[1])
    assert shardsage.run(job, LONGER)["evaluate"]["edges"]["roc_auc"] > 0.55
    assert published(job).column_names == ["id", "embedding"]
