import numpy as np
import pytest
from shardsage.sampling.neighborhoods import Walks, most_visited
from shardsage.sampling.views import GraphView

from tests.graphs import (
    make_link_job,
    node_numbers,
    open_store,
)


@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize("start", ["film", "user"])
def test_visit_counts_follow_the_exact_walk_probabilities(tmp_path, shards, start):
    weights = np.array([[1, 2, 0, 0], [1, 1, 1, 0], [0, 0, 3, 1.0]])  # users × films
    src, dst = np.nonzero(weights)
    log = {"src": src, "dst": dst, "weight": weights[src, dst]}
    store = open_store(make_link_job(tmp_path, {"id": range(4)}, log, graph={"shards": shards}))
    to_film, to_user = weights / weights.sum(1, keepdims=True), weights.T / weights.T.sum(1, keepdims=True)
    traversal = to_user @ to_film
    first = traversal if start == "film" else to_film
    expected = first + 0.7 * first @ traversal
    if start == "film":
        np.fill_diagonal(expected, 0)

    films, nodes = (np.array(list(node_numbers(store, name).values())) for name in ("film", start))
    arguments = store.reader(), GraphView(True).neighbors(store), nodes, Walks(40_000, 4, 0.3, 0)
    found, top = (most_visited(*arguments, store.layout.parts_of("film"), count) for count in (4, 1))
    seen = np.zeros_like(expected)
    seen[found.targets, (found.nodes[:, None] == films).argmax(axis=1)] = found.weights / 40_000
    np.testing.assert_allclose(seen, expected, atol=0.012)
    assert top.nodes.tolist() == films[seen.argmax(axis=1)].tolist()
