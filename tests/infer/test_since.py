"""Tonight's graph with yesterday's model: only the work that is needed, and the rows of a full run."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import shardsage
from shardsage import JobError
from shardsage.infer import passes, since
from shardsage.tables import reading as reading

from tests.graphs import TINY, published, vectors, write
from tests.runs import assert_rows, rows_of

LENIENT = {"max_shrink": 1, "max_drift": 2}


PINSAGE = {"kind": "pinsage", "walks": 6, "walk_length": 2, "neighborhood": 3}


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
