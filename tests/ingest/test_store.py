from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardsage
from shardsage import JobError
from shardsage.sampling import links
from shardsage.sampling.views import GraphView
from shardsage.store import exchange, ids
from shardsage.tables import reading as reading

from tests.graphs import make_job, neighbor_ids, node_numbers, open_store, published, vectors, write

NODES = {"id": [1, 2, 3, 4], "x": [[0.0, 1.0], [1.0, 0.0], [2.0, 2.0], [3.0, 1.0]], "label": [0, 1, 0, 1]}
EDGES = {"src": [1, 2], "dst": [2, 3]}


def graph_of(job, overrides=(), node_type="node"):
    store = open_store(job, overrides)
    found = neighbor_ids(store, GraphView(True).neighbors(store), node_type)
    return {name: sorted(own) for name, own in found.items()}


def graph_id(job):
    return shardsage.ingest(job)["ingest"]["graph"]


@pytest.mark.parametrize("shards", [4, 11])
def test_a_relayed_exchange_gives_the_same_files(tmp_path, tables, shards, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 2000)
    nodes, edges = (pa.table(columns) for columns in tables)
    settings = {"graph.shards": shards, "edges.link.directed": True, "edges.link.unknown_nodes": "add"}
    found = []
    for most_direct in (exchange.MAX_DIRECT, 1):
        monkeypatch.setattr(exchange, "MAX_DIRECT", most_direct)
        job = make_job(tmp_path / str(most_direct), nodes[:250], tables[1] | {"weight": np.arange(1500.0)})
        pq.write_table(edges.append_column("weight", [np.arange(1500.0)]), job["edges"]["link"]["path"], 100)
        store = open_store(job, settings)
        transposed = links.by_source(store, store.snapshot.relation("link"))
        found.append((store.snapshot.manifest.id, [transposed.batch(part) for part in store.layout.parts]))
    assert found[0] == found[1]


@pytest.mark.parametrize("shards", [1, 3, 64])
def test_the_store_holds_the_graph(job, tables, shards, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 2000)
    expected = {name: set() for name in tables[0]["id"].tolist()}
    for src, dst in zip(tables[1]["src"].tolist(), tables[1]["dst"].tolist(), strict=True):
        expected[src].add(dst), expected[dst].add(src)
    assert graph_of(job, {"graph.shards": shards}) == {
        name: sorted(own - {name}) for name, own in expected.items()
    }


def test_an_undirected_graph_is_the_same_however_it_is_listed(tmp_path):
    once = {"src": [1, 2], "dst": [2, 3], "weight": [5.0, 1.0]}
    messy = {"src": [3, 2, 1, 1, 4], "dst": [2, 1, 2, 2, 4], "weight": [1.0, 5.0, 5.0, 2.0, 9.0]}
    assert graph_id(make_job(tmp_path / "a", NODES, once)) == graph_id(make_job(tmp_path / "b", NODES, messy))


def test_directed_edges_carry_messages_one_way(tmp_path):
    assert graph_of(make_job(tmp_path, NODES, EDGES), {"edges.link.directed": True}) == {
        1: [],
        2: [1],
        3: [2],
        4: [],
    }


def test_held_out_and_weightless_edges_carry_nothing(tmp_path):
    edges = {
        "src": [1, 2, 3, 3, 1],
        "dst": [2, 3, 2, 4, 4],
        "split": [None, "train", " Test", "valid", "TRAIN"],
    }
    job = make_job(tmp_path, NODES, edges | {"weight": [1, 1, 1, 1, 0]})
    assert graph_of(job) == {1: [2], 2: [1], 3: [], 4: []}


def test_relations_join(tmp_path):
    job = make_job(tmp_path, NODES, EDGES)
    job["edges"]["more"] = {"path": write(tmp_path / "more.parquet", {"src": [2, 4], "dst": [1, 1]})}
    assert graph_of(job) == {1: [2, 4], 2: [1, 3], 3: [2], 4: [1]}


def test_user_5_and_item_5_are_two_nodes(tmp_path):
    job = make_job(tmp_path, None, {"src": [5, 5], "dst": [5, 6]})
    job["edges"]["link"] |= {"src_type": "user", "dst_type": "item"}
    assert graph_of(job, node_type="user") == {5: [5, 6]}
    assert graph_of(job, node_type="item") == {5: [5], 6: [5]}


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["007", "7", "", "ünï"]),
        pa.array(["a", "b", "c", "d"], pa.large_string()),
        pa.array([2**63 - 1, 2**63 - 2, -(2**63), 0]),
        pa.array([2**64 - 1, 2**63, 1, 0], pa.uint64()),
        pa.array([1, 2, 3, -4], pa.int16()),
        pa.array([b"\0", b"\0\0", b"\xff", b""]),
    ],
    ids=lambda values: str(values.type),
)
def test_ids_come_back_as_they_were(tmp_path, values):
    job = make_job(
        tmp_path, NODES | {"id": values, "split": ["train"] * 4}, {"src": values[:2], "dst": values[1:3]}
    )
    shardsage.train(job), shardsage.embed(job)
    assert published(job)["id"].combine_chunks().equals(values.sort())


def test_string_ids_are_stored_with_64_bit_offsets(tmp_path):
    store = open_store(make_job(tmp_path, None, {"src": ["a"], "dst": ["b"]}))
    assert store.layout.nodes.read(0)["id"].type == pa.large_string()


def test_tables_as_warehouses_write_them(tmp_path, job, tables):
    nodes, edges = (pa.table(table) for table in tables)
    folder = tmp_path / "warehouse [1]"
    write(folder / "nodes/part-0.parquet", nodes[:100])
    other_types = {"split": nodes["split"].dictionary_encode(), "label": nodes["label"].cast(pa.int32())}
    other_types |= {"x": nodes["x"].cast(pa.list_(pa.float32())), "id": nodes["id"].cast(pa.int32())}
    write(folder / "nodes/day=2/part-1.parquet", pa.table(other_types)[100:])
    write(folder / "nodes/part-2.parquet", pa.table({"id": pa.nulls(0)}))
    write(folder / "nodes/_temporary/part-0.parquet", nodes[:100])
    for name in ("_SUCCESS", ".part-0.parquet.crc", "part-3.parquet"):
        (folder / "nodes" / name).write_bytes(b"crc" * name.endswith("crc"))
    write(tmp_path / "e/a.parquet", edges[:700].cast(pa.schema({"src": pa.int32(), "dst": pa.int32()})))
    write(tmp_path / "e/b.parquet", edges[700:])
    messy = job | {
        "workdir": str(folder / "out"),
        "edges": {"link": {"path": f"file://{tmp_path}/e/*.parquet"}},
    }
    messy["nodes"] = {"node": job["nodes"]["node"] | {"path": str(folder / "nodes")}}
    shardsage.run(job), shardsage.run(messy)
    assert published(messy).equals(published(job))


def test_scalar_columns_equal_a_vector(tmp_path, job, tables):
    matrix = np.array(tables[0]["x"].to_pylist(), np.float32)
    columns = {f"x{i}": matrix[:, i] for i in reversed(range(6))}
    scalars = make_job(tmp_path / "scalars", tables[0] | columns, tables[1])
    shardsage.run(job), shardsage.run(scalars, {"nodes.node.features": sorted(columns)})
    np.testing.assert_array_equal(vectors(scalars), vectors(job))


def test_unknown_nodes_can_be_dropped_or_added(tmp_path):
    job = make_job(tmp_path, NODES, {"src": [1, 9], "dst": [2, 1]})
    assert graph_of(job, {"edges.link.unknown_nodes": "drop"}) == {1: [2], 2: [1], 3: [], 4: []}
    job["edges"]["link"]["unknown_nodes"] = "add"
    assert graph_of(job) == {1: [2, 9], 2: [1], 3: [], 4: [], 9: [1]}
    shardsage.run(job)
    assert np.isfinite(vectors(job)).all()
    assert len(vectors(job)) == 5


def test_two_strings_with_one_hash_are_never_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(ids, "keys_of", lambda values, _: np.zeros(len(values), np.uint64))
    with pytest.raises(JobError, match=r"'a' and 'b' happen to have the same 64-bit hash.*id_salt"):
        shardsage.ingest(make_job(tmp_path, None, {"src": ["a"], "dst": ["b"]}))


def test_the_first_ingest_fixes_the_shard_count(job, tables, tmp_path):
    shardsage.ingest(job, {"graph.shards": 7})
    write(tmp_path / "edges.parquet", {name: column[:99] for name, column in tables[1].items()})
    assert shardsage.ingest(job)["ingest"]["shards"] == 7
    assert len(node_numbers(open_store(job))) == 300


BAD = {
    "missing column": (NODES, {"source": [1], "dst": [2]}, r"has no column 'src'"),
    "duplicate id": (NODES | {"id": [1, 2, 3, 3]}, EDGES, r"duplicate ids, such as 3"),
    "null node id": (NODES | {"id": [1, 2, 3, None]}, EDGES, r"column 'id' has a null id"),
    "null edge id": (NODES, {"src": [1, None], "dst": [2, 3]}, r"column 'src' has a null id.*dst = 3"),
    "unknown node": (
        NODES,
        {"src": [1, 8, 8], "dst": [9, 2, 9]},
        r"3 edges .* src = 8, dst = 9.*unknown_nodes",
    ),
    "ragged": (NODES | {"x": [[0.0, 1.0]] * 3 + [[1.0]]}, EDGES, r"ragged features: 1 values .* 2, .*id = 4"),
    "nan": (NODES | {"x": [[0.0, 1.0]] * 3 + [[1.0, np.nan]]}, EDGES, r"non-finite feature.*id = 4"),
    "infinity": (NODES | {"x": [0.0, np.inf, 1.0, 2.0]}, EDGES, r"non-finite feature.*id = 2"),
    "bytes feature": (NODES | {"x": [b"a"] * 4}, EDGES, r"column 'x' holds binary"),
    "float ids": (NODES, {"src": [1.0], "dst": [2.0]}, r"ids are integers or strings"),
    "mixed ids": (NODES, {"src": ["1"], "dst": ["2"]}, r"holds string, but .* holds int64"),
    "odd split": (NODES | {"split": ["train", "x", None, "val"]}, EDGES, r"the split 'x'.*id = 2"),
    "negative weight": (NODES, EDGES | {"weight": [1, -2]}, r"negative weight -2.*src = 2"),
    "odd time": (NODES | {"timestamp": ["01/02/2024"] * 4}, EDGES, r"ISO 8601"),
    "no nodes": (pa.table(NODES)[:0].to_pydict(), EDGES, r"no rows"),
}


@pytest.mark.parametrize(("nodes", "edges", "message"), BAD.values(), ids=BAD)
def test_bad_input_is_named_and_changes_nothing(tmp_path, nodes, edges, message):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    shardsage.run(make_job(tmp_path, NODES, EDGES))
    before = contents()
    with pytest.raises(JobError, match=message):
        shardsage.run(make_job(tmp_path, nodes, edges))
    assert contents() == before


def test_missing_and_damaged_files_are_named(job):
    path = Path(job["edges"]["link"]["path"])
    pq.write_table(pq.read_table(path), path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(JobError, match=r"edges\.parquet is not a whole Parquet file"):
        shardsage.ingest(job)
    path.unlink()
    with pytest.raises(JobError, match=r"edges\.link\.path: there is no data file"):
        shardsage.ingest(job)
    assert not [path for path in Path(job["workdir"]).rglob("*") if path.is_file()]
