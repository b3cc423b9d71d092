"""Shard actors on a real Ray."""

import dataclasses

import numpy as np
import pytest
import ray
from shardsage.runtime.cluster import RayCluster
from shardsage.runtime.metrics import Metrics
from shardsage.storage.workdir import Workdir
from shardsage.store.actors import Owner, ShardActor
from shardsage.train.loop import Trainer

from tests.graphs import make_job, random_tables, training_plan

pytestmark = pytest.mark.usefixtures("private_ray")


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
    yield tuple(Owner("elsewhere", cluster.actor(ShardActor, host, own, threads=2)) for own in held)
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
