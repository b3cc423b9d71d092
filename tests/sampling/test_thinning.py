import numpy as np
import pytest
from shardsage.sampling.thinning import thinned
from shardsage.sampling.views import GraphView

from tests.graphs import make_job, neighbor_ids, node_numbers, open_store


@pytest.mark.parametrize("weighted", [False, True])
def test_a_new_edge_seldom_changes_a_hubs_sampled_neighbours(tmp_path, weighted):
    kept = []
    for count in (1000, 1001):
        edges = {"src": [-1] * count, "dst": range(count), "weight": 1 + np.arange(count) % 3}
        store = open_store(make_job(tmp_path / str(count), None, edges))
        kept.append(neighbor_ids(store, thinned(store, GraphView(weighted).neighbors(store), [5], 0)[0])[-1])
    assert len(set(kept[0])) == 5
    assert kept[0] == kept[1]


@pytest.mark.parametrize("fanout", [4, 12])
def test_sampled_neighbours_keep_their_shares_of_the_weight(tmp_path, fanout):
    """Each of 2,000 targets has one source of weight 60, ten of 3 and thirty of 1."""
    weights = np.repeat([60.0, 3, 1], [1, 10, 30])
    edges = {"src": np.tile(np.arange(41), 2000), "dst": np.arange(100, 2100).repeat(41)}
    job = make_job(tmp_path, None, edges | {"weight": np.tile(weights, 2000)})
    store = open_store(job, {"edges.link.directed": True})
    numbers = np.array(list(node_numbers(store).values()))
    sampled = dict(zip([4, 12], thinned(store, GraphView(True).neighbors(store), [4, 12], 0), strict=True))
    lists = store.reader().sample(sampled[fanout], numbers[41:])
    totals = np.array([lists.weights[lists.nodes == number].sum() for number in numbers[:41]])
    assert set(lists.counts) == {fanout}
    np.testing.assert_allclose(np.add.reduceat(totals, [0, 1, 11]) / totals.sum(), [0.5, 0.25, 0.25], atol=0.02)
