"""Splitting requests and joining answers, beside slow, obvious twins."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shardsage.store import ids, routing
from shardsage.store.shard import NO_BASES, Mapped

from tests.store.test_kernels import as_lists, nested

BY_PART, LOCAL, ROWS = np.array([0, 2, 1, 0]), 2, 100
node = st.builds(lambda part, row: part << ids.ROW_BITS | row, st.integers(0, 3), st.integers(0, ROWS - 1))
ragged = st.lists(st.lists(node, max_size=7), min_size=1, max_size=8)


def found_at(places, grouped, bounds):
    return grouped[bounds[ids.parts_of(places)] + ids.rows_of(places)]


@given(st.lists(node), st.integers(0, 9))
def test_copied_nodes_go_the_local_route_under_their_rows_in_the_copy(nodes, tenths):
    copied = np.random.default_rng(0).random((len(BY_PART), ROWS)) < tenths / 9
    index = Mapped.of(dict(enumerate(map(routing.build_index, copied))))
    grouped, bounds, places = routing.split(
        np.array(nodes, np.int64), ids.ROW_BITS, BY_PART, LOCAL, index.bases
    )
    for number, place, sent in zip(nodes, places, found_at(places, grouped, bounds), strict=True):
        part, row = divmod(number, 1 << ids.ROW_BITS)
        moves = copied[part, row] and BY_PART[part] != LOCAL
        assert ids.parts_of(place) == (LOCAL if moves else BY_PART[part])
        assert sent == (ids.numbers(part, copied[part, :row].sum()) if moves else number)


@given(ragged, st.booleans())
def test_each_route_gets_its_piece_of_each_list(own, weighted):
    lists = as_lists(own, np.arange(1, 1 + sum(map(len, own)), dtype=np.float32) if weighted else None)
    grouped, bounds, places = routing.split(lists.nodes, ids.ROW_BITS, BY_PART, LOCAL, NO_BASES)
    np.testing.assert_array_equal(routing.grouped_like(lists.nodes, bounds, places), grouped)
    offsets, lengths, (starts, pieces, totals) = routing.split_lists(
        lists.offsets, places, lists.kernel_weights, 3
    )
    assert lengths.sum() == len(pieces)
    for target in range(len(own)):
        edges = np.arange(*lists.offsets[target : target + 2])
        routes = BY_PART[ids.parts_of(lists.nodes[edges])]
        for piece, route in zip(range(*starts[target : target + 2]), np.unique(routes), strict=True):
            assert ids.parts_of(pieces[piece]) == route
            run = slice(*bounds[route] + offsets[route, ids.rows_of(pieces[piece]) :][:2])
            np.testing.assert_array_equal(grouped[run], lists.nodes[held := edges[routes == route]])
            assert totals[piece] == ((held + 1).sum() if weighted else len(held))


@given(ragged)
def test_lists_from_several_routes_are_joined_in_order(own):
    answers = {route: as_lists(own[route::2]) for route in (0, 1)}
    answers = {route: as_lists(nested(a), a.nodes.astype(np.float32)) for route, a in answers.items()}
    joined = routing.joined_lists(answers, ids.numbers(np.arange(len(own)) % 2, np.arange(len(own)) // 2))
    assert nested(joined) == own
    np.testing.assert_array_equal(joined.weights, joined.nodes.astype(np.float32))


@pytest.mark.parametrize(
    ("part", "row", "size"), [(0, 2**32 - 1, 4), (2047, 2**21 - 1, 4), (2048, 2**21 - 1, 8), (-1, 5, 8)]
)
def test_node_numbers_travel_in_32_bits_where_they_fit(part, row, size):
    nodes = np.append(np.arange(999), part << ids.ROW_BITS | row).reshape(10, 100).T
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=5)
    pickler.dispatch_table = routing.REDUCERS
    pickler.dump(nodes)
    assert len(stream.getvalue()) // nodes.size == size
    np.testing.assert_array_equal(pickle.loads(stream.getvalue()), nodes)
