"""Bytes that a trainer exchanges with shard actors for each seed, beside the formula of docs/sizing.md.

Ray has one host here. It is said to have more, and runs their actors.
"""

import argparse
from dataclasses import replace

import numpy as np
import ray
from shardsage import meter
from shardsage.job import load_job
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.session import Session
from shardsage.store.most_read import copy_most_read
from shardsage.store.native import BFLOAT
from shardsage.store.snapshot import Split
from shardsage.tasks.registry import task_to_train
from shardsage.train.plan import make_plan

from benchmarks import measure
from benchmarks.generate import add_shape_arguments, generate, shape_of

SEEDS, SHARDS = 512, 16


def predicted(hosts: int, features: int, first: int, second: int, row_bytes: int, sum_bytes: int) -> float:
    """The last two are the bytes of a value."""
    rows, far = 1 + first, 1 - 1 / hosts
    answering = (hosts - 1) * (1 - far**second)  # other hosts that hold some of a row's neighbours
    asked = far * (4 * first + rows * (8 * second + 24 + 2 * features))
    return asked + rows * min(answering * (4 + sum_bytes * features), far * second * row_bytes * features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_arguments(parser)
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 4, 8, 16])
    arguments = parser.parse_args()
    generate(folder := measure.SCRATCH / "reference", shape := shape_of(arguments))
    settings = {"workdir": "traffic", "graph.shards": SHARDS, "graph.replicate": 0.1}
    with Session(job := load_job(measure.reference_job(folder), settings), writes=True) as session:
        session.ingest()
        session.executor.scale_out()
        cluster, store = session.executor.ray, session.store
        task = task_to_train(job, store)
        plan, examples = make_plan(task, "model").training, task.examples(Split.TRAIN)
        assert examples and plan.coarse
        (seeds,) = examples.seeds(store.reader(), examples.table.sample(SEEDS, np.uint64(0)))
        forms = {  # with the bytes of a value in a row and in a sum
            "fp32": (StoredFeatures(plan.inputs, np.float32), 2, 4),
            "bf16": (StoredFeatures(plan.inputs, BFLOAT), 2, 2),
            "8 bits": (StoredFeatures(plan.inputs, BFLOAT, plan.coarse), 1, 1),
        }
        here = replace(cluster.hosts[0], cpus=1)
        measure.print_header("hosts", "means", "kB a seed", "formula", "with `replicate: 0.1`")
        for hosts in arguments.hosts:
            cluster.stop_actors()
            cluster.hosts = [here, *(replace(here, id=ray.NodeID.from_random().hex()) for _ in range(1, hosts))]
            copy_most_read(store, [plan.inputs.table, plan.coarse.table])
            for name, (features, *sizes) in forms.items():
                sent = []
                for reader in (replace(store.reader(), copies=None), store.reader()):
                    meter.drain()
                    Sampler(plan.hops[0], features, True).batch(reader, seeds)
                    sent.append(meter.drain()["remote_bytes"] / SEEDS)
                sent.insert(1, predicted(hosts, shape.features, 10, 25, *sizes))
                measure.print_row(hosts, name, *(f"{own / 1e3:.1f}" for own in sent))


if __name__ == "__main__":
    main()
