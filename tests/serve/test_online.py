"""Embedding a node that is in no store yet."""

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.tables import reading as reading

from tests.graphs import make_job, write
from tests.runs import rows_of


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"embed.neighbors": "sampled"},
        {"model.aggregator": "lstm"},
        {"model.kind": "pinsage"},
        {"nodes.node.features": []},
    ],
    ids=str,
)
def test_a_loaded_model_embeds_a_node_that_is_in_no_store(tmp_path, tables, settings):
    nodes, edges = tables[0], tables[1] | {"weight": 1.0 + np.arange(1500) % 3}
    job, settings = make_job(tmp_path, nodes, edges), settings | {"edges.link.directed": True}
    shardsage.train(job, settings)
    embedder, neighbors, weights = shardsage.load(job, settings), nodes["id"][:9].tolist(), np.arange(9.0)
    features = {} if "nodes.node.features" in settings else {"x": [0.5, -1, 2, 0, 0, 1]}

    nodes = pa.table(nodes)
    new = pa.table({"id": [7], "x": [[0.5, -1, 2, 0, 0, 1]], "label": [0], "split": ["test"]}).cast(
        nodes.schema
    )
    write(tmp_path / "nodes.parquet", pa.concat_tables([nodes, new]))
    more = pa.table({"src": neighbors, "dst": [7] * 9, "weight": weights})
    write(tmp_path / "edges.parquet", pa.concat_tables([pa.table(edges), more]))
    expected = rows_of(shardsage.embed(job, settings)["embed"]["path"])[7]
    np.testing.assert_allclose(
        embedder.embed(features, neighbors, weights=weights, node_id=7), expected, atol=1e-5
    )
    assert np.linalg.norm(embedder.embed(features)) == pytest.approx(1)
    with pytest.raises(JobError, match="No node has the id 7"):
        embedder.embed(features, [7])


def test_load_follows_the_model_and_the_settings_of_latest(job, tables):
    def vector(**options):
        return shardsage.load(job, **options).embed({"x": [0.0] * 6}, tables[0]["id"][:9].tolist())

    first = shardsage.run(job, {"embed.neighbors": "sampled"}, run_id="a")["embed"]["model"]
    expected = vector(model=job["workdir"], overrides={"embed.neighbors": "sampled"})
    assert not np.allclose(vector(model=job["workdir"]), expected)
    second = shardsage.train(job, {"seed": 1, "train.promotion_margin": None})["train"]["model"]
    assert shardsage.load(job).model == first != second
    shardsage.embed(job, run_id="b")
    assert shardsage.load(job).model == second
    shardsage.rollback(job)
    np.testing.assert_array_equal(vector(), expected)
