import numpy as np
import pytest
from scipy.stats import chisquare
from shardsage.sampling.views import GraphView
from shardsage.sampling.walks import Connected, walk
from shardsage.store.hashing import hashed, salt

from tests.graphs import make_job, node_numbers, open_store

# A triangle 0-1-2 with a tail 2-3-4.
EDGES = {"src": [0, 1, 2, 2, 3], "dst": [1, 2, 0, 3, 4]}


def small_graph(tmp_path, shards, edges=EDGES):
    store = open_store(make_job(tmp_path, {"id": range(6)}, edges, graph={"shards": shards}))
    return store, GraphView(True).neighbors(store), np.array(list(node_numbers(store).values()))


def shares(numbers, drawn):
    return (drawn[:, None] == numbers).mean(axis=0)


@pytest.mark.parametrize("shards", [1, 4])
def test_negatives_follow_degree_to_the_three_quarters(tmp_path, shards):
    store, edges, numbers = small_graph(tmp_path, shards)
    seen = shares(numbers, Connected.find(store, edges).draw(store.reader(), 50_000, salt(0)))
    expected = np.array([2, 2, 3, 2, 1]) ** 0.75
    assert seen[5] == 0
    assert chisquare(50_000 * seen[:5], 50_000 * expected / expected.sum()).pvalue > 0.001


@pytest.mark.parametrize("shards", [1, 4])
def test_walks_cross_shards_with_the_right_probabilities(tmp_path, shards):
    store, edges, numbers = small_graph(tmp_path, shards, EDGES | {"weight": [1, 1, 1, 1, 3]})
    ends = walk(store.reader(), edges, np.full(40_000, numbers[3]), hashed(np.arange(40_000), salt(0)), 2)
    one_step = np.array([0, 0, 1 / 4, 0, 3 / 4, 0])
    two_steps = np.array([1 / 12, 1 / 12, 1 / 12, 0, 3 / 4, 0])  # a walk that would return stops short
    np.testing.assert_allclose(shares(numbers, ends), (one_step + two_steps) / 2, atol=0.01)
