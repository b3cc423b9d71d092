"""What hosts copy. Ray has one host here, and is said to have two more, whose tasks and actors it takes on."""

import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import ray
import shardsage
from shardsage import meter, storage
from shardsage.infer import passes
from shardsage.job import load_job
from shardsage.publish.request import Request
from shardsage.runtime import cluster
from shardsage.runtime.executor import Executor
from shardsage.runtime.hosts import Host
from shardsage.session import Session
from shardsage.store import replicas
from shardsage.store.csr import CSR
from shardsage.store.most_read import copy_most_read
from shardsage.store.replicas import Replicas
from shardsage.tasks.registry import task_to_train
from shardsage.train.plan import make_plan

from tests.graphs import make_job, node_numbers, open_store, random_tables, vectors

NODES, HUBS = 1000, 40


def skewed_job(folder):
    """Directed edges, nine in ten of them from a hub. Words make the input rows packed ones."""
    nodes, edges = random_tables(NODES, 8 * NODES, features=32)
    rng = np.random.default_rng(0)
    hubs = rng.choice(nodes["id"][:HUBS], 8 * NODES)
    edges["src"] = np.where(rng.random(8 * NODES) < 0.9, hubs, edges["src"])
    nodes["kind"] = rng.choice(["a", "b", "c"], NODES)
    job = make_job(folder, nodes, edges, graph={"shards": 3}, train={"workers": 1, "max_steps": 4})
    job["edges"]["link"]["directed"] = True
    job["nodes"]["node"]["features"] = ["x", "kind"]
    return job, nodes["id"][:HUBS]


def test_on_an_object_store_hosts_fetch_checked_copies_if_their_disks_hold_them(job, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job["workdir"] = f"memory://{uuid.uuid4().hex}"
    stored = open_store(job)
    monkeypatch.setattr(Executor, "hosts", [Host("a", "", 1), Host("b", "", 2)])
    monkeypatch.setattr(replicas, "open_reader", lambda *_, mirrored=False: mirrored)
    url = stored.layout.nodes.url(0)
    whole, copy = storage.read_bytes(url), Path(storage.local_copy(url))

    def mirrored():
        return Replicas(stored.snapshot, stored.executor).reader()

    copy.write_bytes(b"left by an earlier graph")
    assert mirrored() and copy.read_bytes() == whole
    with monkeypatch.context() as pod:
        pod.setenv("SHARDSAGE_DISK_BYTES", str(len(whole)))
        assert not mirrored()
    copy.unlink()
    storage.write_bytes(url, whole[:-1] + b"!")
    assert not mirrored()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    job, _ = skewed_job(tmp_path_factory.mktemp("alone"))
    shardsage.train(job), shardsage.embed(job)
    return job


@pytest.fixture(scope="module")
def three_hosts(alone, private_ray):
    (real,) = cluster.live_hosts()
    hosts = [replace(real, cpus=1), *(replace(real, id=ray.NodeID.from_random().hex(), cpus=1) for _ in "ab")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "live_hosts", lambda: list(hosts))
        yield hosts


def counted_run(job):
    """The meters' counts in training and in embedding."""
    with Session(load_job(job), writes=True) as session:
        session.ingest()
        totals, found = session.executor.metrics.totals, []
        for stage in (session.train, lambda: session.embed(Request())):
            before = totals.copy()
            stage()
            found.append(totals - before)
    return found


@pytest.mark.slow
def test_a_graph_that_fits_each_host_trains_and_embeds_without_a_call(tmp_path, alone, three_hosts):
    job, _ = skewed_job(tmp_path)
    assert [counts["remote_calls"] for counts in counted_run(job)] == [0, 0]
    np.testing.assert_allclose(vectors(job), vectors(alone), atol=1e-5)


@pytest.mark.slow
def test_a_smaller_share_changes_no_vector(tmp_path, alone, three_hosts):
    job, _ = skewed_job(tmp_path)
    job["graph"]["replicate"] = 0.05
    assert all(counts["remote_calls"] for counts in counted_run(job))
    np.testing.assert_allclose(vectors(job), vectors(alone), atol=1e-5)


@pytest.mark.slow
def test_hidden_rows_in_eight_bits_are_summed_across_hosts(tmp_path, three_hosts, monkeypatch):
    job, _ = skewed_job(tmp_path)
    job["graph"]["replicate"], job["model"]["dim"] = 0.05, 128
    counted_run(job)
    exact, job["train"]["precision"] = vectors(job), "auto"
    monkeypatch.setattr(passes, "CACHED_VALUES", 0)
    shardsage.embed(job)
    assert 0 < np.linalg.norm(vectors(job) - exact, axis=1).max() < 0.03


@pytest.mark.slow
def test_the_most_read_rows_come_first_and_only_as_many_as_fit_and_pay(tmp_path, three_hosts, monkeypatch):
    job, hubs = skewed_job(tmp_path)
    with Session(load_job(job, {"graph.replicate": 0.05})) as session:
        store = session.store
        task = task_to_train(session.job, store)
        inputs, numbers = make_plan(task, "model").training.inputs, node_numbers(store)
        hub_nodes, everyone = np.array([numbers[hub] for hub in hubs]), np.array(list(numbers.values()))
        expected = store.reader().gather(inputs, everyone)

        def copied(*reduced):
            copy_most_read(store, [inputs.table], *reduced)
            rows = store.replicas.copies and store.replicas.copies.of(inputs.table)
            return sum(len(rows.read(part)) for part in rows.parts) if rows else 0

        assert copied() == 0.05 * NODES
        np.testing.assert_array_equal(store.reader().gather(inputs, everyone), expected)
        meter.drain()
        store.reader().gather(inputs, hub_nodes)
        assert not meter.drain()["remote_calls"]

        assert copied(lambda reader, nodes: reader.sample(task.edges, nodes)) == 0.05 * NODES
        assert not copied(lambda _, nodes: CSR(np.arange(len(nodes) + 1), nodes[::-1].copy()))  # one read a row

        stored = sum(file.stat().st_size for file in Path(job["workdir"]).rglob("*.arrow"))
        monkeypatch.setattr(
            store.executor.ray, "hosts", [replace(host, memory=stored / 2) for host in three_hosts]
        )
        assert not copied()
