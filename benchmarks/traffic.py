"""Bytes that a trainer exchanges with shard actors for each seed, beside the formula of docs/sizing.md.

Each actor stands for a host; the trainer maps the shards of the first.
"""

from dataclasses import replace

import numpy as np
import ray
from shardsage import meter
from shardsage.job import load_job
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.session import Session
from shardsage.store.actors import CORES_PER_ACTOR, Owner, ShardActor
from shardsage.store.snapshot import Split
from shardsage.tasks.registry import task_to_train
from shardsage.train.plan import make_plan

from benchmarks import measure
from benchmarks.generate import Shape, generate

SEEDS, SHARDS = 512, 16


def predicted(hosts: int, features: int, first: int, second: int) -> float:
    rows, far = 1 + first, 1 - 1 / hosts
    answering = (hosts - 1) * (1 - far**second)  # other hosts that hold some of a row's neighbours
    return 8 * far * (first + 2 * rows * second + 5 * rows) + 4 * features * rows * (far + answering)


def main() -> None:
    generate(folder := measure.SCRATCH / "reference", Shape())
    job = load_job(measure.reference_job(folder), {"workdir": "traffic", "graph.shards": SHARDS})
    with Session(job, writes=True) as session:
        session.ingest()
        cluster = session.executor.scale_out()
        task = task_to_train(job, session.store)
        plan, here = make_plan(task, "model"), ray.get_runtime_context().get_node_id()
        sampler = Sampler(plan.training.hops[0], StoredFeatures(plan.training.inputs, np.float32), True)
        local = session.store.reader()
        examples = task.examples(Split.TRAIN)
        assert examples
        (seeds,) = examples.seeds(local, examples.table.sample(SEEDS, np.uint64(0)))
        measure.print_header("hosts", "measured, kB a seed", "formula")
        for hosts in (2, 4, 8, 16):
            held = [(np.arange(SHARDS) % hosts == i).tobytes() for i in range(1, hosts)]
            actors = [cluster.actor(ShardActor, here, own, threads=CORES_PER_ACTOR) for own in held]
            owners = (Owner(here, None), *(Owner("elsewhere", actor) for actor in actors))
            meter.drain()
            sampler.batch(replace(local, owners=owners), seeds)
            sent = meter.drain()["remote_bytes"] / SEEDS
            measure.print_row(
                hosts, f"{sent / 1e3:.1f}", f"{predicted(hosts, Shape.features, 10, 25) / 1e3:.1f}"
            )


if __name__ == "__main__":
    main()
