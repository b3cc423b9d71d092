"""Tonight's graph with yesterday's model: only the work that is needed, and the rows of a full run."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardsage
from shardsage import JobError
from shardsage.infer import passes, since
from shardsage.ingest import edges as edge_tasks
from shardsage.store import exchange
from shardsage.store.files import as_numpy
from shardsage.tables import reading as reading

from tests.graphs import TINY, make_job, make_link_job, published, ratings, vectors, write

pytestmark = pytest.mark.usefixtures("inline")

LENIENT = {"max_shrink": 1, "max_drift": 2}
PINSAGE = {"kind": "pinsage", "walks": 6, "walk_length": 2, "neighborhood": 3}


def rows_of(folder, node_type="node"):
    table = pq.read_table(Path(folder, node_type))
    return dict(zip(table["id"].to_pylist(), as_numpy(table["embedding"].combine_chunks()), strict=True))


def assert_rows(found, expected):
    assert sorted(found) == sorted(expected)
    np.testing.assert_allclose([found[i] for i in expected], list(expected.values()), atol=1e-5)


class Graph:
    """Tables in folders of part files, which change at random."""

    def __init__(self, folder, rng, *, text_ids, features):
        self.folder, self.rng, self.features = folder, rng, features
        self.name = (lambda i: f"{i:05d}") if text_ids else int
        self.nodes, self.edges, self.next_id, self.files = {}, {}, 0, 0
        self.add(400, 500)

    def add(self, nodes, edges):
        fresh = {self.name(self.next_id + i): self.rng.normal(size=3) for i in range(nodes)}
        self.next_id += nodes
        self.nodes |= fresh
        names = list(self.nodes)
        ends = self.rng.integers(len(names), size=(edges, 2))
        links = {(names[a], names[b]): float(self.rng.integers(4)) for a, b in ends}
        self.edges |= {pair: max(weight, self.edges.get(pair, 0)) for pair, weight in links.items()}
        self._write(fresh, links)

    def change(self):
        for _ in range(self.rng.integers(1, 4)):
            node, edge = (list(held)[self.rng.integers(len(held))] for held in (self.nodes, self.edges))
            match self.rng.integers(4):
                case 0:
                    self.nodes[node] = self.rng.normal(size=3)
                case 1:
                    self.edges[edge] += 1
                case 2:
                    del self.edges[edge]
                case 3:
                    del self.nodes[node]
                    self.edges = {pair: weight for pair, weight in self.edges.items() if node not in pair}
        for path in self.folder.glob("[ne]*/*.parquet"):
            path.unlink()
        self._write(self.nodes, self.edges)

    def _write(self, nodes, edges):
        self.files += 1
        if nodes:
            columns = {
                "id": list(nodes),
                "x": list(nodes.values()),
                "label": [int(x[0] > 0) for x in nodes.values()],
            }
            write(self.folder / f"nodes/{self.files}.parquet", columns)
        src, dst = zip(*edges, strict=True)
        write(
            self.folder / f"edges/{self.files}.parquet",
            {"src": src, "dst": dst, "weight": list(edges.values())},
        )

    def job(self, workdir, model, neighbors, **edges):
        return TINY | {
            "workdir": str(self.folder / workdir),
            "nodes": {
                "node": {"path": str(self.folder / "nodes"), "features": self.features, "label": "label"}
            },
            "edges": {"link": {"path": str(self.folder / "edges"), **edges}},
            "model": TINY["model"] | model,
            "embed": {"neighbors": neighbors},
            "publish": LENIENT,
        }


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("model", "neighbors"),
    [
        ({}, "all"),
        ({"fanouts": [2, 1, 2]}, "sampled"),
        ({"aggregator": "pool"}, "all"),
        ({"aggregator": "lstm", "fanouts": [2, 3]}, "sampled"),
        ({"aggregator": "gcn", "id_embeddings": True}, "sampled"),
        (PINSAGE, "all"),
        (PINSAGE | {"id_embeddings": True}, "all"),
    ],
    ids=str,
)
def test_since_and_only_equal_the_full_run_night_after_night(tmp_path, monkeypatch, model, neighbors, seed):
    rng = np.random.default_rng([seed, len(str(model))])
    graph = Graph(tmp_path, rng, text_ids=rng.random() < 0.5, features=["x"] * int(rng.random() < 0.7))
    edges = {"directed": bool(rng.random() < 0.3), "weight": "weight" if rng.random() < 0.6 else None}
    job = graph.job("out", model, neighbors, **edges)
    before = rows_of(shardsage.run(job, run_id="0")["embed"]["path"])
    for night in range(1, 5):
        graph.change() if night == 2 + seed else graph.add(*rng.integers([0, 1], 4))
        monkeypatch.setattr(passes.Inference, "batches_pay", lambda *_, night=night: night % 2)
        full = shardsage.embed(graph.job(f"full{night}", model, neighbors, **edges), model=job["workdir"])
        listed = rng.choice(list(graph.nodes), 9).tolist()
        only = shardsage.embed(job, only=write(tmp_path / "listed.parquet", {"id": listed}))
        tonight = shardsage.embed(job, run_id=str(night), since=str(night - 1))["embed"]

        expected = rows_of(full["embed"]["path"])
        assert only["ingest"]["graph"] == full["ingest"]["graph"]  # a digest of every byte of the store
        assert_rows(rows_of(only["embed"]["path"]), {i: expected[i] for i in listed})
        assert_rows(found := rows_of(tonight["path"]), expected)
        assert tonight["computed"] < 200
        assert published(job)["prediction"].equals(
            published({"workdir": tmp_path / f"full{night}"})["prediction"]
        )
        changes = pq.read_table(Path(tonight["changes"], "node")).to_pydict()
        changes = dict(zip(changes["id"], changes["change"], strict=True))
        assert {i for i in changes if changes[i] == "added"} == found.keys() - before.keys()
        assert {i for i in changes if changes[i] == "deleted"} == before.keys() - found.keys()
        assert all((found[i] == before[i]).all() for i in found.keys() - changes.keys())
        before = found


def spoil(path):
    """Other bytes under the same size and time, which only a read would notice."""
    stat = path.stat()
    path.write_bytes(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("most_direct", [1, exchange.MAX_DIRECT])
def test_a_killed_ingest_reads_no_finished_piece_again(job, monkeypatch, most_direct):
    monkeypatch.setattr(exchange, "MAX_DIRECT", most_direct)
    expected = shardsage.ingest(job | {"workdir": job["workdir"] + "2"})["ingest"]["graph"]
    build = edge_tasks.build_part
    with monkeypatch.context() as patch:
        patch.setattr(edge_tasks, "build_part", lambda *on: build(*on) if on[-1] < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            shardsage.ingest(job)
    batches = reading.Piece.batches
    monkeypatch.setattr(
        reading.Piece, "batches", lambda *on, brief=False: batches(*on, brief=brief) if brief else 1 / 0
    )
    monkeypatch.setattr(edge_tasks, "build_part", lambda *on: build(*on) if on[-1] >= 2 else 1 / 0)
    assert shardsage.ingest(job)["ingest"]["graph"] == expected


def test_since_does_the_full_run_when_it_must(job, tables, tmp_path, monkeypatch):
    shardsage.run(job, run_id="a")
    assert shardsage.embed(job, run_id="same", since="LATEST")["embed"]["computed"] == 0
    first = vectors(job)
    spoil_part = next(Path(job["workdir"], "embeddings/same/node").iterdir())
    data = bytearray(spoil_part.read_bytes())
    data[len(data) // 2] ^= 64
    for run, damaged in (("flipped", data), ("truncated", data[:100])):
        spoil_part.write_bytes(damaged)
        mended = shardsage.embed(job, run_id=run, since="same")["embed"]
        assert 0 < mended["computed"] < 120
        assert "changes" not in mended  # it could not name that part's deleted ids
        assert not Path(job["workdir"], "changes", run).exists()
        np.testing.assert_allclose(vectors(job), first, atol=1e-6)

    monkeypatch.setattr(since._Tasks, "patch", None)
    write(tmp_path / "edges.parquet", {name: column[100:] for name, column in tables[1].items()})
    assert shardsage.embed(job, run_id="most", since="a")["embed"]["computed"] == 300
    shardsage.train(job, {"seed": 1})
    retrained = shardsage.embed(job, run_id="model", since="most")["embed"]
    assert (retrained["computed"], retrained["changed"], retrained["space_changed"]) == (300, 300, True)
    assert "changes" not in shardsage.embed(job, {"graph.shards": 3}, run_id="cut", since="model")["embed"]
    with pytest.raises(JobError, match=r"no complete run 'modle'.*'model'"):
        shardsage.embed(job, run_id="typo", since="modle")


def test_only_falls_back_to_passes_around_a_hub(job, tables, tmp_path, monkeypatch):
    expected = rows_of(shardsage.run(job)["embed"]["path"])
    monkeypatch.setattr("shardsage.nn.card._BATCH_EDGES", 10)
    monkeypatch.setattr(passes.Inference, "batches_pay", lambda *_: True)
    listed = tables[0]["id"][:5].tolist()
    assert_rows(
        rows_of(shardsage.embed(job, only=pa.table({"id": listed}))["embed"]["path"]),
        {i: expected[i] for i in listed},
    )


def test_only_takes_types_names_strangers_and_never_becomes_latest(tmp_path):
    job = make_link_job(tmp_path, *ratings())
    full = shardsage.run(job)["embed"]
    (listed := tmp_path / "listed.csv").write_text("Type;ID\nuser;7\nfilm;0007\nfilm;0007\n")
    only = shardsage.embed(job, only=listed, run_id="few")["embed"]
    for node_type, name in (("user", 7), ("film", "0007")):
        assert_rows(rows_of(only["path"], node_type), {name: rows_of(full["path"], node_type)[name]})
    assert not only["latest"]
    with pytest.raises(JobError, match="listed nodes only"):
        shardsage.rollback(job, "few")
    listed.write_text("7\n007\n0008\n")
    with pytest.raises(JobError, match=r"1 ids .* not in the graph, such as '007'"):
        shardsage.embed(job, only=listed)
    listed.write_text(f"7\n{2**64 + 7}\n{10**30}\n")
    with pytest.raises(JobError, match=r"2 ids .* not in the graph"):
        shardsage.embed(job, only=listed)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"embed.neighbors": "sampled"},
        {"model.aggregator": "lstm"},
        {"model.kind": "pinsage"},
        {"nodes.node.features": []},
    ],
    ids=str,
)
def test_a_loaded_model_embeds_a_node_that_is_in_no_store(tmp_path, tables, settings):
    nodes, edges = tables[0], tables[1] | {"weight": 1.0 + np.arange(1500) % 3}
    job, settings = make_job(tmp_path, nodes, edges), settings | {"edges.link.directed": True}
    shardsage.train(job, settings)
    embedder, neighbors, weights = shardsage.load(job, settings), nodes["id"][:9].tolist(), np.arange(9.0)
    features = {} if "nodes.node.features" in settings else {"x": [0.5, -1, 2, 0, 0, 1]}

    nodes = pa.table(nodes)
    new = pa.table({"id": [7], "x": [[0.5, -1, 2, 0, 0, 1]], "label": [0], "split": ["test"]}).cast(
        nodes.schema
    )
    write(tmp_path / "nodes.parquet", pa.concat_tables([nodes, new]))
    more = pa.table({"src": neighbors, "dst": [7] * 9, "weight": weights})
    write(tmp_path / "edges.parquet", pa.concat_tables([pa.table(edges), more]))
    expected = rows_of(shardsage.embed(job, settings)["embed"]["path"])[7]
    np.testing.assert_allclose(
        embedder.embed(features, neighbors, weights=weights, node_id=7), expected, atol=1e-5
    )
    assert np.linalg.norm(embedder.embed(features)) == pytest.approx(1)
    with pytest.raises(JobError, match="No node has the id 7"):
        embedder.embed(features, [7])
