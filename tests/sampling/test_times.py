"""A seed with a time sees the graph as it stood then, at every hop."""

import numpy as np
import pytest
from shardsage.features.events import fit_edge_transforms, visible_events
from shardsage.features.transforms import fit_transforms, model_inputs
from shardsage.job import load_job
from shardsage.nn.hops import past_of
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.sampling.block import Hop
from shardsage.sampling.splits import node_holdouts, node_splits
from shardsage.sampling.times import Times, pair_keys
from shardsage.sampling.views import GraphView

from tests.graphs import node_numbers, open_store, write

NODES = 30


def random_graph(seed):
    """Dated payments and undated friendships among nodes of which half have a date."""
    rng = np.random.default_rng(seed)
    born = np.where(rng.random(NODES) < 0.5, rng.integers(10, size=NODES), np.nan)
    nodes = {"id": np.arange(NODES), "x": rng.normal(size=NODES), "t": born}
    ends, friends = rng.integers(NODES, size=(2, 900)), np.unique(rng.integers(NODES, size=(2, 60)), axis=1)
    ends, friends = ends[:, ends[0] != ends[1]], friends[:, friends[0] < friends[1]]
    paid = {"src": ends[0], "dst": ends[1], "t": rng.integers(12, size=ends.shape[1]).astype(float)}
    return nodes, paid | {"amount": rng.normal(size=ends.shape[1])}, {"src": friends[0], "dst": friends[1]}


class Graph:
    def __init__(self, folder, nodes, paid, knows, shards=1, transforms=None):
        job = {
            "workdir": str(folder / "out"),
            "graph": {"shards": shards},
            "nodes": {
                "node": {"path": write(folder / "n.parquet", nodes), "features": ["x"], "timestamp": "t"}
            },
            "edges": {
                "paid": {"path": write(folder / "p.parquet", paid), "timestamp": "t", "features": ["amount"]},
                "knows": {"path": write(folder / "k.parquet", knows)},
            },
        }
        self.store = store = open_store(job)
        view, job = GraphView(True), load_job(job)
        splits = node_splits(store, node_holdouts(store, 0, {}, inductive=False))
        self.transforms = transforms or fit_transforms(store, splits, job).model_copy(
            update={"edges": fit_edge_transforms(store, view, job, ages=True, until=np.inf)}
        )
        lists, events = visible_events(store, view, self.transforms.edges)
        self.hop = Hop(lists, events=events, past=past_of(store, self.transforms))
        self.features = StoredFeatures(model_inputs(store, self.transforms, view.neighbors(store)), np.float32)
        self.numbers = np.array(list(node_numbers(store).values()))

    def batch(self, seeds, times, fanouts=(3, 2), step=0):
        hops = tuple(Hop(**vars(self.hop) | {"fanout": fanout}) for fanout in fanouts)
        return Sampler(hops, self.features, True).batch(
            self.store.reader(), self.numbers[seeds], step, None, times
        )


def tree(batch, row, depth=None):
    """All that the model reads for a row, whatever else the batch holds."""
    depth = len(batch.blocks) if depth is None else depth
    if not depth:
        return batch.inputs[row].tolist()
    block = batch.blocks[depth - 1]
    edges = range(*block.offsets[row : row + 2])
    facts = np.column_stack([block.relations, np.nan_to_num(block.ages, nan=-1), block.strata, block.edge_rows])
    return tree(batch, row, depth - 1), [
        (facts[e].tolist(), tree(batch, block.nodes[e], depth - 1)) for e in edges
    ]


@pytest.mark.parametrize("own_instant", [False, True])
def test_the_strata_count_each_relations_past_exactly(tmp_path, own_instant):
    nodes, paid, knows = random_graph(0)
    graph, seeds, before = Graph(tmp_path, nodes, paid, knows), *np.divmod(np.arange(NODES * 13), 13)
    batch = graph.batch(seeds, Times(before.astype(float), own_instant), fanouts=[4])
    (block,), born = batch.blocks, np.nan_to_num(nodes["t"], nan=-1)
    assert block.strata.max() > 2
    for seed, time, row in zip(seeds, before + own_instant, batch.seeds, strict=True):
        there = born < time
        paying = (paid["t"] < time) & there[paid["src"]] & there[paid["dst"]]
        friends = there[knows["src"]] & there[knows["dst"]] & ((knows["src"] == seed) | (knows["dst"] == seed))
        expected = [friends.sum(), 0, *((paying & (paid[end] == seed)).sum() for end in ("dst", "src"))]
        own = slice(*block.offsets[row : row + 2])
        assert np.bincount(block.relations[own], block.strata[own], 4).tolist() == expected
        assert np.bincount(block.relations[own], minlength=4).tolist() == np.minimum(expected, 4).tolist()
        assert batch.inputs[row].any() == there[seed]


def test_the_draws_estimate_a_sum_over_the_past_without_bias(tmp_path):
    graph, times = Graph(tmp_path, *random_graph(1)), Times(np.full(NODES, 11.0))

    def sums(fanout, step):
        (block,) = graph.batch(np.arange(NODES), times, [fanout], step).blocks
        return np.bincount(block.targets, block.strata * block.edge_rows[:, 0], NODES)

    errors = np.array([sums(4, step) for step in range(400)]) - sums(1000, 0)
    assert errors.std(axis=0).mean() > 2
    assert (np.abs(errors.mean(axis=0)) < 4 * errors.std(axis=0) / 20 + 1e-4).all()


@pytest.mark.parametrize("seed", range(3))
def test_nothing_from_a_seeds_time_on_reaches_it_whatever_the_cut(tmp_path, seed):
    (nodes, paid, knows), rng, time = random_graph(seed), np.random.default_rng(seed), 6.0
    first = Graph(tmp_path / "a", nodes, paid, knows)
    late, past = nodes["t"] >= time, paid["t"] < time
    nodes = nodes | {"x": np.where(late, 9, nodes["x"]), "t": nodes["t"] + late * rng.integers(3, size=NODES)}
    other = random_graph(seed + 10)[1]
    paid = {name: np.append(own[past], other[name][other["t"] >= time]) for name, own in paid.items()}
    knows = {name: own[~late[knows["src"]]] for name, own in knows.items()}
    second = Graph(tmp_path / "b", nodes, paid, knows, shards=3, transforms=first.transforms)
    # Later questions about the same nodes share the batch.
    seeds, times = np.tile(np.arange(NODES), 2), Times(np.repeat([time, 11.0], NODES))
    trees = [[tree(b, row) for row in b.seeds] for b in (first.batch(seeds, times), second.batch(seeds, times))]
    assert trees[0][:NODES] == trees[1][:NODES]
    assert trees[0][NODES:] != trees[1][NODES:]


def test_a_node_of_the_same_instant_is_reached_but_not_read(tmp_path):
    nodes = {"id": [0, 1, 2, 3], "x": [1.0, 2, 3, 5], "t": [5.0, 5, 1, 1]}
    paid = {"src": [0, 0, 1, 0], "dst": [1, 2, 2, 3], "t": [5.0, 5, 5, 6], "amount": [1.0, 2, 3, 4]}
    graph = Graph(tmp_path, nodes, paid, {"src": [2], "dst": [3]})
    batch = graph.batch([0, 1], Times(np.full(2, 5.0), own_instant=True))
    (own, _), neighbors = tree(batch, batch.seeds[0])
    rows = graph.features.rows(graph.store.reader(), graph.numbers).tolist()
    assert own == rows[0]
    assert sorted((row, len(edges)) for _, (row, edges) in neighbors) == sorted([([0.0], 0), (rows[2], 1)])


@pytest.mark.parametrize("fanouts", [(50, 3), (50, 3, 3)])
def test_a_seed_without_a_pair_never_reads_its_edges_whatever_shares_the_batch(tmp_path, fanouts):
    nodes, paid, knows = random_graph(0)
    ends = np.array([paid["src"][0], paid["dst"][0]])
    between = np.isin(paid["src"], ends) & np.isin(paid["dst"], ends)
    graph = Graph(tmp_path / "a", nodes, paid, knows)
    other = Graph(
        tmp_path / "b", nodes, paid | {"amount": paid["amount"] + between}, knows, 1, graph.transforms
    )
    pair = pair_keys(*graph.numbers[ends, None])
    times = Times(np.full(4, np.nan), False, np.concatenate([pair, pair, np.zeros(2, np.uint64)]))
    ours, theirs = (
        [tree(batch, row) for row in batch.seeds]
        for batch in (own.batch(np.tile(ends, 2), times, fanouts) for own in (graph, other))
    )
    assert ours[:2] == theirs[:2] and ours[2] != theirs[2]
