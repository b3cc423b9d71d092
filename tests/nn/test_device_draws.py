"""What a GPU draws, against the compiled kernels. Without a GPU the same torch operations run on the CPU."""

import numpy as np
import pytest
import torch
from shardsage.nn import tensors
from shardsage.nn.device import hashing
from shardsage.nn.device.columns import Numbering
from shardsage.nn.device.graph import DeviceAdjacency
from shardsage.sampling.views import GraphView
from shardsage.store import draws
from shardsage.store.hashing import hashed, salt, uniform

from tests.graphs import make_job, open_store, random_tables

DEVICE = tensors.choose_device(gpu=True)


def there(bits):
    return torch.tensor(bits.view(np.int64), device=DEVICE)


def test_the_hash_is_the_stores():
    values = np.random.default_rng(0).integers(2**64, size=500, dtype=np.uint64)
    bits = hashing.mix_(hashing.mix_(there(values)) ^ hashing.signed(salt(3)))
    assert bits.tolist() == hashed(values, salt(3)).view(np.int64).tolist()
    assert hashing.unit(bits).tolist() == uniform(values, salt(3)).tolist()
    values = np.append(values, np.array([0, 2**32 - 1, 2**63, 2**64 - 1], np.uint64))
    for bound in (1, 7, 2**31 - 1):
        found = hashing.below(there(values), torch.tensor(bound, device=DEVICE))
        assert found.tolist() == [value * bound >> 64 for value in values.tolist()]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """With isolated nodes, and a hub above the kernel's marks."""
    nodes, edges = random_tables(nodes=4500, edges=9000)
    hub = {"src": nodes["id"][1:-10], "dst": np.full(4489, nodes["id"][0])}
    edges = {end: np.append(edges[end], hub[end]) for end in hub}
    edges["weight"] = np.random.default_rng(0).lognormal(size=len(edges["src"]))
    return open_store(make_job(tmp_path_factory.mktemp("graph"), nodes, edges, graph={"shards": 3}))


@pytest.mark.parametrize("shuffle", [False, True], ids=["listed", "shuffled"])
@pytest.mark.parametrize("replace", [False, True], ids=["distinct", "replace"])
@pytest.mark.parametrize("weighted", [False, True], ids=["uniform", "weighted"])
@pytest.mark.parametrize("fanout", [1, 5, 100])
def test_the_same_neighbours_are_drawn_in_the_same_order(store, fanout, weighted, replace, shuffle):
    reader, edges, rng_key = store.reader(), GraphView(weighted).neighbors(store), salt(fanout)
    numbers = np.concatenate([store.layout.numbers(part) for part in store.layout.parts])
    degrees = reader.degrees(edges, numbers)
    nodes = np.append(numbers[::15], numbers[[degrees.argmin(), degrees.argmax()]])
    keys, expected = reader.gather(reader.keys, nodes), reader.sample(edges, nodes, fanout, replace, rng_key)
    if shuffle:
        expected = expected.take(expected.offsets, draws.shuffled_edges(expected.offsets, keys, ~rng_key))

    numbering = Numbering(store.snapshot.part_rows, DEVICE)
    streams = hashing.mix_(there(keys ^ rng_key))
    order = hashing.mix_(there(keys ^ ~rng_key)) if shuffle else None
    drawn = DeviceAdjacency(edges, numbering).sample(
        numbering.rows(nodes).int(), streams, fanout, replace, order
    )
    is_filled = np.arange(fanout) < expected.counts[:, None]
    assert drawn.filled.tolist() == expected.counts.tolist()
    assert numbers[drawn.rows.cpu().numpy()][is_filled].tolist() == expected.nodes.tolist()
    weights = np.zeros(is_filled.shape, np.float32)
    weights[is_filled] = expected.weights if weighted else 1
    np.testing.assert_array_equal(drawn.weights.float().cpu(), weights)
