"""How a relation's rows are stored."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage.store.edges import StoredEdges

from tests.graphs import make_job, node_numbers, open_store, write


def entries(store, relation="link"):
    """{id: [(time, neighbour, weight, outgoing)]}, in list order."""
    names, found = {number: name for name, number in node_numbers(store).items()}, {}
    for part in store.layout.parts:
        edges = StoredEdges.of(store.snapshot, relation).read(store.reader(), part)
        owners = store.layout.numbers(part)[edges.lists.targets]
        columns = (
            np.nan_to_num(edges.times, nan=-1),
            edges.lists.nodes,
            edges.weights,
            edges.columns["outgoing"],
        )
        for owner, time, node, weight, outgoing in zip(owners, *columns, strict=True):
            found.setdefault(names[owner], []).append((time, names[node], weight, outgoing))
    return found


def random_events(seed):
    rng = np.random.default_rng(seed)
    src, dst, times, weights = rng.integers([[0], [0], [-1], [1]], [[8], [8], [4], [3]], (4, 300))
    return {"src": src, "dst": dst, "timestamp": np.where(times < 0, None, times).tolist(), "weight": weights}


@pytest.mark.parametrize("seed", range(3))
def test_every_dated_row_is_an_event_at_both_ends_in_time_order(tmp_path, seed):
    events = random_events(seed)
    found = entries(open_store(make_job(tmp_path, None, events)))
    rows = [(s, d, -1 if t is None else t, w) for s, d, t, w in zip(*events.values(), strict=True) if s != d]
    for node, own in found.items():
        expected = [(t, s, w, 0) for s, d, t, w in rows if d == node] + [
            (t, d, w, 1) for s, d, t, w in rows if s == node
        ]
        assert Counter(own) == Counter(expected)
        assert [time for time, *_ in own] == sorted(time for time, *_ in own)


def test_the_order_of_events_follows_from_neither_the_files_nor_the_shards(tmp_path):
    events = random_events(0)
    backwards = {name: values[::-1] for name, values in events.items()}
    first = open_store(make_job(tmp_path / "a", None, events))
    assert (
        open_store(make_job(tmp_path / "b", None, backwards)).snapshot.manifest.id == first.snapshot.manifest.id
    )
    assert entries(open_store(make_job(tmp_path / "c", None, backwards, graph={"shards": 1}))) == entries(first)


def test_features_stay_with_their_events_through_added_files(tmp_path):
    rng = np.random.default_rng(0)
    src, dst, amounts = rng.integers([[0], [5], [0]], [[5], [10], [50]], (3, 200))
    rows = pa.table(
        {
            "src": src,
            "dst": dst,
            "amount": amounts,
            "pair": np.stack([src + dst, amounts], axis=1).tolist(),
            "channel": [f"c{amount % 3}" if amount % 5 else None for amount in amounts],
            "tags": [[f"t{amount}"] * (amount % 3) for amount in amounts],
        }
    )
    table = {"path": str(tmp_path / "edges"), "features": rows.column_names[2:]}
    job = {"workdir": str(tmp_path / "nightly"), "edges": {"paid": table}}
    for night, own in enumerate([rows[120:], rows[:120]]):
        write(tmp_path / f"edges/{night}.parquet", own)
        assert shardsage.ingest(job)["ingest"]["files_read"] == 1
    store = open_store(job | {"workdir": str(tmp_path / "fresh")})
    assert open_store(job).snapshot.manifest.id == store.snapshot.manifest.id
    found = Counter()
    for part in store.layout.parts:
        batch = StoredEdges.of(store.snapshot, "paid").batch(part)
        found.update(
            map(repr, zip(*(batch[f"feature:{n}"].values.to_pylist() for n in table["features"]), strict=True))
        )
    given = (
        ([float(r["amount"])], list(map(float, r["pair"])), r["channel"], r["tags"]) for r in rows.to_pylist()
    )
    assert found == Counter(list(map(repr, given)) * 2)


def test_a_relation_has_files_for_its_own_types_only(tmp_path):
    path = write(tmp_path / "edges.parquet", {"src": [1, 2], "dst": [2, 3]})
    ends = {"ab": ("a", "b", False), "ac": ("a", "c", False), "cd": ("c", "d", True)}
    edges = {
        n: {"path": path, "src_type": s, "dst_type": d, "directed": one} for n, (s, d, one) in ends.items()
    }
    store = open_store({"workdir": str(tmp_path / "out"), "edges": edges, "train": {"relation": "ab"}})
    files = Counter(file.parent.name for file in Path(store.snapshot.folder, "edges").rglob("*.arrow"))
    assert files == {"ab": 8, "ac": 8, "cd": 4}
