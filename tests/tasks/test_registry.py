"""A new objective is one class."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import shardsage
from shardsage import JobError
from shardsage.job.objectives import OBJECTIVES
from shardsage.sampling.splits import every_node
from shardsage.store.hashing import salt
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Split
from shardsage.tasks.base import Task
from shardsage.tasks.examples import Draw, Examples

from tests.graphs import make_job, neighbor_ids, open_task, vectors


class DegreeTask(Task):
    """The first element of a node's embedding is the log of its degree."""

    def examples(self, split):
        return Examples(every_node(self.store, "node")) if split == Split.TRAIN else None

    def terms(self, config):
        return [self.Term(self.examples(Split.TRAIN), self.edges)]

    def model_defaults(self, features):
        return {"normalize": "none"}

    @dataclass
    class Term:
        examples: Examples
        edges: Adjacency

        def draw(self, reader, at):
            (nodes,) = self.examples.seeds(reader, self.examples.table.pick(at.mine, salt("order", at.epoch)))
            return Draw(nodes, np.log1p(reader.degrees(self.edges, nodes)))

        def loss(self, network, embeddings, extra):
            return (embeddings[:, 0] - embeddings.new_tensor(extra)).square().sum()


def test_a_registered_task_trains_publishes_is_evaluated_and_is_gated(tmp_path, tables, monkeypatch):
    job = make_job(
        tmp_path, None, tables[1], train={"objective": "degree", "epochs": 20, "learning_rate": 0.02}
    )
    with pytest.raises(JobError, match="no objective 'degree'"):
        shardsage.run(job)
    monkeypatch.setitem(OBJECTIVES, "degree", f"{__name__}:DegreeTask")
    result, task = shardsage.run(job), open_task(job)
    assert (result["train"]["objective"], result["evaluate"]["task"]) == ("degree", "neighbors")
    degrees = list(map(len, neighbor_ids(task.store, task.edges).values()))
    assert np.abs(vectors(job)[:, 0] - np.log1p(degrees)).mean() < 0.1
    assert not shardsage.train(job, {"train.max_steps": 1})["train"]["current"]


def test_the_driver_loads_every_task_without_torch():
    modules = [name.partition(":")[0] for name in OBJECTIVES.values()]
    script = f"import sys, shardsage.session, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
