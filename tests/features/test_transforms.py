"""The stored inputs."""

import numpy as np
import pytest
import shardsage
from shardsage.features.transforms import model_inputs
from shardsage.sampling.views import GraphView
from shardsage.store.csr import CSR, offsets_of

from tests.graphs import make_job, model_card, open_store, vectors, write


@pytest.mark.parametrize("shards", [1, 3])
def test_packed_rows_read_as_the_wide_rows_that_they_stand_for(tmp_path, shards):
    rng = np.random.default_rng(0)
    words = rng.choice(["a", "b|c", "a|c", None], (3, 50)).tolist()
    shops = {"id": range(50), "kind": words[0], "x": rng.normal(size=(50, 5)).tolist(), "tags": words[1]}
    nodes = {
        "shop": {"path": write(tmp_path / "shops.parquet", shops), "features": ["kind", "x", "tags"]},
        "town": {
            "path": write(tmp_path / "towns.parquet", {"id": range(50), "w": words[2]}),
            "features": ["w"],
        },
    }
    path = write(tmp_path / "edges.parquet", {"src": range(50), "dst": rng.integers(50, size=50)})
    edges = {end: {"path": path, "src_type": "user", "dst_type": end} for end in nodes}
    train = {"max_steps": 1, "objective": "unsupervised"}
    job = {"workdir": str(tmp_path / "out"), "nodes": nodes, "edges": edges, "train": train}
    shardsage.train(job, {"graph.shards": shards, "model.dim": 4})
    store, transforms = open_store(job), model_card(job).transforms
    layout, reader, neighbors = store.layout, store.reader(), GraphView(True).neighbors(store)
    column, numbers = model_inputs(store, transforms, neighbors), list(map(layout.numbers, layout.parts))
    wide = []
    for part, own in zip(layout.parts, numbers, strict=True):
        packed = transforms.encode(
            layout.type_of(part), layout.nodes.read(part), reader.degrees(neighbors, own)
        )
        wide.append(packed.unpacked(transforms.spans_of(layout.type_of(part)), transforms.width))
    wide, numbers = np.concatenate(wide), np.concatenate(numbers)
    np.testing.assert_array_equal(reader.gather(column, numbers, np.float32), wide)
    chosen, weights = rng.integers(150, size=(20, 6)), rng.random((20, 6), np.float32)
    lists = CSR(offsets_of(np.full(20, 6)), numbers[chosen].ravel(), weights.ravel())
    means = np.einsum("ij,ijk->ik", weights / weights.sum(axis=1, keepdims=True), wide[chosen])
    np.testing.assert_allclose(reader.reduce(column, lists, "mean"), means, atol=1e-5)
    assert column.table.read(layout.parts_of("town")[0])["row"].type.list_size == 1  # the flag of its type


def test_the_order_of_the_features_in_the_job_changes_no_models_vectors(tmp_path, tables):
    nodes = tables[0] | {"a": np.arange(300.0), "b": np.arange(300.0) % 7}
    job, orders = make_job(tmp_path, nodes, tables[1]), (["a", "b"], ["b", "a"])
    for order in orders:
        settings = {"nodes.node.features": order, "train.promotion_margin": None}
        shardsage.run(job, settings)
        fresh = job | {"workdir": str(tmp_path / order[0])}
        shardsage.embed(fresh, {"nodes.node.features": orders[0]}, model=job["workdir"])
        np.testing.assert_allclose(vectors(job), vectors(fresh), atol=1e-6)
