"""What a view lets through, on graphs small enough to check by eye, and on random ones by brute force."""

import numpy as np
import pytest
from shardsage.sampling.links import find_links, link_lists
from shardsage.sampling.views import GraphView, Withheld
from shardsage.store.snapshot import Split

from tests.graphs import make_job, neighbor_ids, node_numbers, open_store, write


def store_of(folder, **relations):
    """Each relation is (source type, destination type, columns), and perhaps its other keys."""
    edges = {}
    for name, (src, dst, columns, *more) in relations.items():
        roles = {role: role for role in ("timestamp", "split") if role in columns}
        path = write(folder / f"{name}.parquet", columns)
        edges[name] = {"path": path, "src_type": src, "dst_type": dst, **roles, **dict(*more)}
    return open_store({"workdir": str(folder / "out"), "edges": edges, "train": {"relation": "buys"}})


def pairs(store, edges, node_type="user"):
    return {(node, other) for node, others in neighbor_ids(store, edges, node_type).items() for other in others}


def seen(store, lowest=Split.VAL):
    """(user, item) wherever a message goes from one to the other."""
    edges = GraphView(True, withheld=Withheld(find_links(store, "buys", 0), lowest)).neighbors(store)
    return pairs(store, edges) | {pair[::-1] for pair in pairs(store, edges, "item")}


def random_log(seed, count=600):
    users, items = np.unique(
        np.random.default_rng(seed).integers([[0], [100]], [[40], [140]], (2, count)), axis=1
    )
    return {"src": users, "dst": items}


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("timed", ["neither", "target", "both"])
def test_a_held_out_pair_reaches_the_model_through_no_other_relation(tmp_path, directed, marked, timed):
    log, rng = random_log(0), np.random.default_rng(1)
    times = {"timestamp": rng.integers(20, size=len(log["src"]))}
    marks = (
        {"split": rng.choice(["train", "val", "test"], len(log["src"]), p=[0.8, 0.1, 0.1])} if marked else {}
    )
    reverse = {"src": log["dst"], "dst": log["src"], **(times if timed == "both" else {})}
    store = store_of(
        tmp_path,
        buys=("user", "item", log | marks | (times if timed != "neither" else {}), {"directed": directed}),
        bought_by=("item", "user", reverse, {"directed": directed}),
    )
    links = find_links(store, "buys", 0)
    for lowest, allowed in {Split.VAL: [Split.TRAIN], Split.TEST: [Split.TRAIN, Split.VAL]}.items():
        assert seen(store, lowest) == pairs(store, link_lists(store, links, allowed, positive=False))
    assert len(seen(store)) < 0.85 * len(log["src"])
    assert len(pairs(store, GraphView(True).neighbors(store))) == len(log["src"])


def test_other_relations_stand_as_they_did_at_the_cut_off(tmp_path):
    buys = {"src": [1, 2, 1], "dst": [10, 10, 11], "timestamp": [1, 2, 8], "split": ["train", "train", "val"]}
    store = store_of(
        tmp_path,
        buys=("user", "item", buys),
        views=("user", "item", {"src": [1, 2, 2], "dst": [11, 11, 12], "timestamp": [7, 8, None]}),
        follows=("user", "user", {"src": [1, 1], "dst": [2, 3], "timestamp": [7, 9]}),
    )
    assert seen(store) == {(1, 10), (2, 10), (1, 11), (2, 12), (1, 2), (2, 1)}


def test_a_held_out_edge_is_withheld_the_other_way_round_too(tmp_path):
    buys = {"src": [1, 2, 1], "dst": [2, 1, 3], "split": ["train", "val", "train"]}
    store = store_of(tmp_path, buys=("user", "user", buys, {"directed": True}))
    view = GraphView(True, withheld=Withheld(find_links(store, "buys", 0), Split.VAL))
    assert pairs(store, view.neighbors(store)) == {(3, 1)}


@pytest.mark.parametrize("scale", [1e-300, 1e-40, 1, 1e300])
def test_only_the_ratios_of_weights_matter(tmp_path, scale):
    edges = {"src": [1, 2, 3], "dst": [0, 0, 4], "weight": np.array([1, 3, 1e-7]) * scale}
    store = open_store(make_job(tmp_path, None, edges))
    numbers = node_numbers(store)
    lists = store.reader().sample(GraphView(True).neighbors(store), np.array([numbers[0], numbers[4]]))
    shares = dict(zip(lists.nodes, lists.weights * lists.mean_scales()[lists.targets], strict=True))
    assert shares == pytest.approx({numbers[1]: 0.25, numbers[2]: 0.75, numbers[3]: 1})
