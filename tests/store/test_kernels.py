"""Each compiled kernel beside a slow, obvious twin."""

from collections import Counter
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from shardsage.errors import JobError
from shardsage.nn.tensors import to_tensor
from shardsage.store import draws, hashing, ids, rows
from shardsage.store.csr import (
    CSR,
    extend_frontier,
    group_order,
    offsets_of,
    row_chunks,
    running_sums,
)
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.native import BFLOAT, HALF, QUARTER
from shardsage.store.pairs import Packing, in_order
from shardsage.store.shard import NO_WINNERS

ragged = st.lists(st.lists(st.integers(0, 19), max_size=11), max_size=8)


def as_lists(nested, weights=None):
    flat = np.array([node for own in nested for node in own], np.int64)
    return CSR(offsets_of(np.array(list(map(len, nested)))), flat, weights)


def nested(lists):
    return [lists.nodes[a:b].tolist() for a, b in zip(lists.offsets, lists.offsets[1:], strict=False)]


def base(array):
    return np.array([array.ctypes.data])


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_shuffle_is_a_permutation(count, rng_key):
    assert sorted(hashing.shuffled(np.arange(count), count, np.uint64(rng_key))) == list(range(count))


def test_shuffle_puts_any_item_first_equally_often():
    firsts = [hashing.shuffled(np.arange(1), 37, hashing.salt(i))[0] for i in range(7400)]
    assert chisquare(np.bincount(firsts)).pvalue > 0.001


@given(st.lists(st.text(max_size=20), unique=True, min_size=2))
def test_string_keys_depend_on_the_text_alone(texts):
    keys = ids.keys_of(pa.array(texts), hashing.salt("t"))
    assert len(set(keys)) == len(texts)
    assert (ids.keys_of(pa.array(texts, pa.large_string())[1:], hashing.salt("t")) == keys[1:]).all()


def test_keys_never_change():
    """Stored graphs and models depend on these values."""
    assert ids.keys_of(pa.array([7], pa.int8()), hashing.salt("node", 0)).tolist() == [14448771275109675720]
    assert ids.keys_of(pa.array(["a longer string id"]), hashing.salt("node", 0)).tolist() == [
        16025581284502161222
    ]


@given(st.lists(st.integers(0, 2**64 - 1), unique=True), st.integers(0, 40), st.integers(1, 5))
def test_index_finds_exactly_its_keys(values, stored_count, shards):
    keys = np.array(values, np.uint64)
    known, parts = keys[:stored_count], ids.shards_of(keys, shards)
    rows = [i if i < stored_count else ids.MISSING for i in range(len(keys))]
    assert ids.KeyIndex(known).find(keys).tolist() == rows

    stored = [np.sort(known[parts[:stored_count] == part]) for part in range(shards)]
    indexes = [ids.build_index(own, shards) for own in stored]
    bases = (np.concatenate(list(map(base, arrays))) for arrays in (stored, indexes))
    found = ids.look_up(
        *bases, np.array(list(map(len, indexes))), shards, np.tile(parts, 50), np.tile(keys, 50)
    )
    numbers = {key: part << 40 | row for part, own in enumerate(stored) for row, key in enumerate(own.tolist())}
    assert found.tolist() == [numbers.get(key, ids.MISSING) for key in values] * 50


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(0, 9), st.integers(0, 5))),
    st.booleans(),
)
def test_pairs_become_sorted_lists_without_repeats(edges, weighted):
    target, part, row, weight = np.array(edges, np.int64).reshape(-1, 4).T.copy()
    neighbor, packing = part << ids.ROW_BITS | row, Packing.fitting(10, 3)
    attributes = {"weight": weight} if weighted else {}
    offsets, nodes, attributes = packing.to_lists(
        in_order({"pair": packing.pack(target, neighbor), **attributes}), 10
    )
    assert nested(CSR(offsets, nodes)) == [sorted(set(neighbor[target == i].tolist())) for i in range(10)]
    if weighted:
        kept = zip(CSR(offsets, nodes).targets, nodes, strict=True)
        assert attributes["weight"].tolist() == [weight[(target == t) & (neighbor == n)].max() for t, n in kept]


def test_a_shard_too_large_to_pack_is_refused():
    with pytest.raises(JobError, match=r"graph\.shards"):
        Packing.fitting(2**31, 4)


def test_numbers_and_offsets_pass_32_bits():
    """The files' addresses are shifted so that a few values stand where the 2^33rd would."""
    far, part = 2**33, 1500
    offsets, neighbors = np.array([far, far + 3]), np.array([5 << 40 | far, 6, 7])
    offset_bases, node_bases = np.zeros((2, part + 1), np.int64)
    offset_bases[part], node_bases[part] = offsets.ctypes.data - 8 * far, neighbors.ctypes.data - 8 * far
    node, none = ids.numbers(part, np.array([far])), np.empty(0, np.int64)
    starts, degrees = draws.spans(offset_bases, node, draws.ALL)
    keys = np.zeros(1, np.uint64)
    drawn, _ = draws.sample(
        node_bases, none, node, keys, starts, degrees, np.array([0, 3]), False, np.uint64(0)
    )
    assert drawn.tolist() == neighbors.tolist()
    assert draws.step(offset_bases, node_bases, none, node, keys).tolist() == [neighbors[0]]


@given(st.lists(st.integers(0, 50), unique=True), st.lists(st.integers(0, 50)))
def test_frontier_keeps_its_order_and_adds_each_node_once(frontier, nodes):
    grown, positions = extend_frontier(np.array(frontier, np.int64), np.array(nodes, np.int64))
    assert grown.tolist() == list(dict.fromkeys(frontier + nodes))
    assert grown[positions].tolist() == nodes


@given(st.lists(st.integers(0, 4)))
def test_group_order_is_a_stable_sort(groups):
    order, bounds = group_order(np.array(groups, np.int64), 5)
    assert order.tolist() == sorted(range(len(groups)), key=groups.__getitem__)
    assert np.diff(bounds).tolist() == [groups.count(group) for group in range(5)]


@given(ragged)
def test_lists_are_filtered_and_cut(own):
    lists = as_lists(own)
    assert nested(lists.where(lists.nodes < 9)) == [[n for n in each if n < 9] for each in own]
    chunks = list(row_chunks(lists.offsets, 3, 8))
    assert [each for chunk in chunks for each in own[chunk]] == own
    assert all(len(own[c]) == 1 or (len(own[c]) <= 3 and sum(map(len, own[c])) <= 8) for c in chunks)


@given(st.lists(st.integers(0, 900), max_size=6), st.sampled_from([1, 3, 25, 300]))
def test_smallest_hashes(degrees, count):
    offsets, rng_key = offsets_of(np.array(degrees, int)), hashing.salt(count)
    streams, keys = (
        hashing.hashed(np.arange(len(degrees)), rng_key),
        hashing.hashed(np.arange(offsets[-1]) // 2, rng_key),
    )
    kept = offsets_of(np.minimum(np.diff(offsets), count))
    ranks = hashing.hashed(
        np.repeat(streams, degrees) ^ keys, rng_key
    )  # each twice, as if two types shared a key
    chosen = draws.smallest(offsets, streams, keys, rng_key, kept)
    assert len(set(chosen)) == len(chosen)
    assert nested(CSR(kept, ranks[chosen])) == [sorted(own)[:count] for own in nested(CSR(offsets, ranks))]


@given(ragged, st.integers(1, 40), st.sampled_from([np.float32, HALF, BFLOAT]), st.booleans())
def test_reductions(own, width, dtype, weighted):
    rng = np.random.default_rng(width)
    exact = rng.normal(size=(20, width)).astype(np.float32)
    stored = np.empty(exact.shape, dtype)
    rows.convert(base(exact), exact.ravel(), np.arange(20), stored)
    rounded = {np.float32: torch.float32, HALF: torch.float16, BFLOAT: torch.bfloat16}[dtype]
    values = torch.from_numpy(exact).to(rounded).float().numpy()
    assert (to_tensor(stored.view(np.float16) if dtype is HALF else stored).float().numpy() == values).all()

    lists = as_lists(own, rng.uniform(0.1, 3, sum(map(len, own))).astype(np.float32) if weighted else None)
    mean, most = np.empty((2, len(own), width), np.float32)
    arguments = base(stored), stored.ravel(), lists.offsets, lists.nodes
    rows.weighted_sum(*arguments, lists.kernel_weights, lists.mean_scales(), mean)
    rows.maximum(*arguments, most, NO_WINNERS)
    for i, each in enumerate(own):
        weights = lists.weights[lists.targets == i] if weighted else None
        np.testing.assert_allclose(mean[i], np.average(values[each], 0, weights) if each else 0, atol=1e-5)
        np.testing.assert_array_equal(most[i], values[each].max(axis=0, initial=0))


def test_every_half_rounds_to_the_nearest_quarter():
    halves = np.arange(1 << 16, dtype=HALF)
    halves = halves[np.isfinite(halves.view(np.float16))]
    quarters, back = np.empty((1, len(halves)), QUARTER), np.empty((1, len(halves)), np.float32)
    rows.convert(base(halves), halves, np.arange(1), quarters)
    rows.convert(base(quarters), quarters.ravel(), np.arange(1), back)
    values = halves.view(np.float16).astype(np.float32).clip(-31, 31)
    assert (abs(back[0] - values) <= np.maximum(abs(values) / 32, 1 / 128) + 2**-13).all()
    assert {0, 1, -1, 0.5, 3, 31} <= set(values[back[0] == values].tolist())


def drawn_by_many(degree, fanout, *, replace=False, weights=None, targets=20_000):
    """What targets with different keys draw from one list: [targets, fanout]."""
    neighbors, zeros = np.arange(degree), np.zeros(targets, np.int64)
    sums = None if weights is None else running_sums(np.array([0, degree]), np.array(weights, np.float32))
    sum_bases, keys = zeros[:0] if sums is None else base(sums), np.arange(targets, dtype=np.uint64)
    arguments = (
        zeros,
        keys,
        zeros,
        zeros + degree,
        np.arange(targets + 1) * fanout,
        replace,
        hashing.salt("test"),
    )
    return draws.sample(base(neighbors), sum_bases, *arguments)[0].reshape(targets, fanout)


def test_every_subset_of_neighbours_is_equally_likely():
    seen = Counter(tuple(sorted(row)) for row in drawn_by_many(7, 3).tolist())
    assert set(seen) == set(combinations(range(7), 3))
    assert chisquare(list(seen.values())).pvalue > 0.001


@pytest.mark.parametrize(("degree", "fanout", "replace"), [(50, 25, False), (9000, 300, False), (3, 10, True)])
def test_sampling_is_uniform(degree, fanout, replace):
    drawn = drawn_by_many(degree, fanout, replace=replace, targets=2000)
    assert chisquare(np.bincount(drawn.ravel(), minlength=degree)).pvalue > 0.001
    assert replace or all(len(set(row)) == fanout for row in drawn.tolist())


@pytest.mark.parametrize("replace", [False, True])
def test_sampling_follows_weights(replace):
    weights = np.array([1, 2, 3, 4, 0.5, 4.5])
    drawn = drawn_by_many(6, 2, replace=replace, weights=weights)
    assert chisquare(np.bincount(drawn.ravel()), drawn.size * weights / weights.sum()).pvalue > 0.001
    assert (drawn[:, 0] == drawn[:, 1]).any() == replace


def test_every_order_of_a_list_is_equally_likely():
    orders = (
        draws.shuffled_edges(np.arange(6001) * 3, np.arange(6000, dtype=np.uint64), hashing.salt("test")) % 3
    )
    seen = Counter(map(tuple, orders.reshape(-1, 3).tolist()))
    assert len(seen) == 6
    assert chisquare(list(seen.values())).pvalue > 0.001


def test_a_part_maps_back_aligned_and_without_a_copy(tmp_path):
    table, matrix = Table(str(tmp_path), range(1)), np.arange(640, dtype=np.float32).reshape(10, 64)
    table.write(0, {"row": vectors(matrix)})
    before = pa.total_allocated_bytes()
    mapped = as_numpy(table.read(0)["row"])
    assert (mapped == matrix).all()
    assert mapped.ctypes.data % 64 == 0
    assert pa.total_allocated_bytes() == before
