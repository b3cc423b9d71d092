"""Shard actors on a real Ray."""

import dataclasses
import operator
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from shardsage import RunError, meter
from shardsage.features.transforms import coarse_inputs
from shardsage.nn.tensors import to_tensor
from shardsage.runtime import channels
from shardsage.runtime.cluster import RayCluster
from shardsage.runtime.metrics import Metrics
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.storage.workdir import Workdir
from shardsage.store import coalescing
from shardsage.store.actors import Call, Line, Owner, Pool, ShardActor
from shardsage.store.coalescing import Coalescer
from shardsage.store.csr import CSR
from shardsage.store.files import Table
from shardsage.store.native import BFLOAT
from shardsage.store.shard import Column, EventLists
from shardsage.train.loop import Trainer
from shardsage.train.prefetch import prefetched

from tests.graphs import make_job, make_link_job, node_numbers, random_tables, ratings, training_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_ray")]


def leaves(value):
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


@pytest.fixture(scope="module")
def actors(tmp_path_factory):
    """Three owners of eight shards, as if on other hosts."""
    host = ray.get_runtime_context().get_node_id()
    cluster = RayCluster(Metrics(Workdir(str(tmp_path_factory.mktemp("actors")))))
    held = [(np.arange(8) % 3 == i).tobytes() for i in range(3)]
    yield tuple(Owner(f"far-{i}", cluster.actor(ShardActor, host, own)) for i, own in enumerate(held))
    cluster.stop_actors()


@pytest.mark.parametrize("aggregator", ["mean", "lstm"])
def test_actors_and_mapped_shards_give_the_same_batches(tmp_path, actors, aggregator):
    nodes, edges = random_tables()
    job = make_job(tmp_path, nodes, edges | {"weight": 1 + np.arange(1500) % 3}, graph={"shards": 8})
    plan, store = training_plan(job, {"model.aggregator": aggregator, "train.objective": "joint"})
    trainer, mapped = Trainer(plan, store.reader()), store.reader()
    here = Owner(ray.get_runtime_context().get_node_id(), actors[0].actor)
    for owners in (actors, (here, *actors[1:])):
        routed = dataclasses.replace(mapped, owners=owners)
        for step in range(3):
            ours, theirs = (
                leaves(trainer.objective.prepare(r, trainer.process_group, step)) for r in (mapped, routed)
            )
            for a, b in zip(ours, theirs, strict=True):
                if getattr(a, "dtype", None) == np.float32:  # owners' partial sums round differently
                    np.testing.assert_allclose(a, b, atol=1e-6)
                else:
                    np.testing.assert_array_equal(a, b)
        lists = mapped.sample(plan.training.hops[0][0].edges, np.arange(20))
        np.testing.assert_array_equal(*(r.reduce(plan.training.inputs, lists, "max") for r in (mapped, routed)))


def test_actors_and_mapped_shards_give_the_same_events(tmp_path, actors):
    films, log = ratings()
    log = {"src": log["src"], "dst": log["dst"], "timestamp": np.random.default_rng(0).permutation(1200)}
    job = make_link_job(tmp_path, films, log, graph={"shards": 8})
    plan, store = training_plan(job, {"model.fanouts": None})
    hop, nodes = plan.training.hops[0][0], np.array(list(node_numbers(store, "user").values()))
    events, limits = (
        EventLists(hop.edges, hop.events.relation, hop.events.time, 1),
        10.0 * np.arange(len(nodes)),
    )
    ours, theirs = (
        leaves([hop.draw(reader, nodes), reader.sample_past(events, nodes, limits, 3, 7)])
        for reader in (store.reader(), dataclasses.replace(store.reader(), owners=actors))
    )
    assert hop.history and len(ours[-1])
    np.testing.assert_equal(ours, theirs)


@pytest.fixture
def routed(tmp_path, actors):
    """A store's plan, and readers that map it and that ask the actors."""
    plan, store = training_plan(make_job(tmp_path, *random_tables(features=128), graph={"shards": 8}))
    return plan.training, store, dataclasses.replace(store.reader(), owners=actors)


def test_means_travel_in_as_few_bits_as_their_rows_and_their_use_need(routed):
    plan, store, reader = routed
    coarse, nodes = coarse_inputs(store, plan.inputs), np.array(list(node_numbers(store).values()))

    def bytes_a_value(fanout, column, dtype, error):
        lists = CSR(fanout * np.arange(301), np.random.default_rng(0).choice(nodes, 300 * fanout))
        meter.drain()
        found = to_tensor(reader.reduce(column, lists, "mean", dtype)).float().numpy()
        sent, exact = meter.drain()["remote_bytes"], store.reader().reduce(column, lists, "mean")
        assert np.linalg.norm(found - exact) <= error * np.linalg.norm(exact)
        return pytest.approx(sent / exact.size, abs=1)  # the node numbers take the rest

    assert bytes_a_value(20, plan.inputs, np.float32, 1e-6) == 3 * 4  # a sum from each owner
    assert bytes_a_value(20, plan.inputs, BFLOAT, 0.004) == 3 * 2
    assert bytes_a_value(20, coarse, BFLOAT, 0.03) == 3 * 1
    assert bytes_a_value(20, coarse, np.float32, 0.03) == 3 * 1
    assert bytes_a_value(2, plan.inputs, np.float32, 0) == 2 * 2  # the rows themselves


def test_steps_that_are_drawn_at_once_share_their_calls(routed, monkeypatch):
    monkeypatch.setattr(coalescing, "_PATIENCE_SECONDS", 600)
    plan, _, reader = routed
    sampler = Sampler(plan.hops[0], StoredFeatures(plan.inputs, np.float32), True)

    def prepare(step):
        nodes = np.concatenate([reader.layout.numbers(part)[step:][:8] for part in reader.layout.parts])
        return leaves(sampler.batch(reader, nodes, step))

    found, calls = [], []
    prepare(0)  # a reader's first sum asks for the column's type
    for threads in (0, 3):
        meter.drain()
        found.append(list(prefetched(prepare, range(15), threads)))
        calls.append(meter.drain()["remote_calls"])
    np.testing.assert_equal(*found)
    # Five rounds, to three actors. Four steps start alone, and then groups of eight and three.
    assert calls == [15 * 5 * 3, (4 + 2) * 5 * 3]


def test_a_member_that_waits_for_another_holds_none_up_and_an_error_reaches_all(routed):
    _, store, reader = routed
    nodes, first_is_done = store.layout.numbers(0), threading.Event()

    def member(waits, name):
        assert not waits or first_is_done.wait(600)
        keys = reader.gather(Column(store.layout.nodes, name), nodes)
        first_is_done.set()
        return keys

    with ThreadPoolExecutor(2) as pool:
        found = pool.map(Coalescer(2).run, [member] * 2, [True, False], ["key"] * 2)
        np.testing.assert_equal(list(found), [store.reader().gather(reader.keys, nodes)] * 2)
        shared = Coalescer(2)
        for failed in [pool.submit(shared.run, member, False, "none") for _ in range(2)]:
            assert "shard actor failed" in str(failed.exception())


def test_an_actors_error_reaches_the_caller_and_the_next_call_works(routed):
    _, store, reader = routed
    nodes = store.layout.numbers(0)
    with pytest.raises(RunError, match="is missing or damaged"):
        reader.gather(Column(Table(f"{store.workdir.cache}/none", store.layout.parts), "key"), nodes)
    with pytest.raises(RuntimeError, match=r"(?s)shard actor failed.*no such column"):
        reader.gather(Column(store.layout.nodes, "no such column"), nodes)
    np.testing.assert_array_equal(*(own.gather(own.keys, nodes) for own in (reader, store.reader())))


def test_a_request_that_an_actor_dies_over_is_sent_to_its_successor(actors):
    line = Line(actors[0].actor, Pool())
    first = Call(line, "run", operator.call, os.getpid).result()
    os.kill(first, signal.SIGSTOP)
    call = Call(line, "run", abs, -7)
    os.kill(first, signal.SIGKILL)
    assert call.result() == 7
    assert line.locate()[0].address == "127.0.0.1"


def test_an_actor_that_is_alive_and_out_of_reach_is_named(actors, monkeypatch):
    def refuse(*_):
        raise ConnectionRefusedError("refused")

    monkeypatch.setattr(channels, "connect", refuse)
    with pytest.raises(RunError, match=r"127\.0\.0\.1 is alive, but does not answer on port \d+ \(refused"):
        Call(Line(actors[1].actor, Pool()), "run", abs, -7)
