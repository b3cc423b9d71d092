"""Several trainers on a real Ray."""

import os
import sys
import threading

import numpy as np
import pytest
import ray
import shardsage
import torch
from shardsage import JobError
from shardsage.train import gradients, worker_group
from shardsage.train.loop import Trainer
from torch.testing import assert_close

from tests.graphs import make_job, make_link_job, ratings, training_plan, vectors
from tests.payments import payments, payments_job, predictions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_ray")]


def first_gradients(plan, reader):
    trainer, found = Trainer(plan, reader), []
    for step in range(2):
        trainer.backward(trainer.objective.prepare(reader, trainer.process_group, step))
        found.append([parameter.grad.clone() for parameter in trainer.network.parameters()])
        if table := trainer.network.ids:
            own = torch.zeros_like(table.vectors).index_add_(0, *table.gradient())[:-1]
            found[-1].append(torch.cat(trainer.process_group.gather(own)))
    return found


class Rank:
    """An actor, so that each rank is sure of a fresh process of its own."""

    def gradients(self, rank, plan, reader, rendezvous, shared_memory):
        gradients._MAX_SHARING = 4 * shared_memory
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2
        )
        return first_gradients(plan, reader)


@pytest.mark.parametrize(
    ("settings", "shared_memory"),
    [
        ({"train.objective": "supervised", "model.dropout": 0}, True),
        ({"train.objective": "joint", "model.aggregator": "lstm"}, False),
        ({"train.objective": "link", "model.kind": "pinsage"}, True),
    ],
    ids=["supervised", "joint", "link"],
)
def test_two_workers_get_the_gradients_of_one(job, tables, tmp_path, settings, shared_memory):
    examples = int((tables[0]["split"] == "train").sum())
    # With labels the second batch has one seed, so one of the two workers gets none.
    plan, store = training_plan(job, settings | {"train.batch_size": examples - 1})
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

    ranks = [ray.remote(Rank).options(num_cpus=0).remote() for _ in range(2)]
    arguments = plan, store.reader(), tmp_path / "meet", shared_memory
    try:
        pair = ray.get([actor.gradients.remote(i, *arguments) for i, actor in enumerate(ranks)], timeout=300)
    finally:
        for actor in ranks:
            ray.kill(actor)
    alone = first_gradients(plan, store.reader())
    assert_close(pair, [alone, alone], atol=1e-5, rtol=1e-4)


def test_the_whole_job_in_both_access_modes(tmp_path, tables):
    found = {}
    for access, workers in (("auto", 1), ("remote", 2)):
        job = make_job(tmp_path / access, *tables, graph={"access": access}, train={"workers": workers})
        result = shardsage.run(job)
        assert result["train"]["workers"] == workers
        assert result["train"]["examples"] == 2 * (tables[0]["split"] == "train").sum()
        assert result["train"]["validation"]["accuracy"] == result["evaluate"]["val"]["accuracy"]
        found[access] = vectors(job)
    np.testing.assert_allclose(found["auto"], found["remote"], atol=1e-4)


@pytest.mark.parametrize("kind", ["dated", "undated", "bare"])
def test_the_defaults_without_features_in_both_access_modes(tmp_path, kind):
    films, log = ratings()
    log = {"src": log["src"], "dst": log["dst"]}
    log |= {"timestamp": np.random.default_rng(0).permutation(1200)} if kind == "dated" else {}
    settings, scores = (
        {"model.fanouts": None, "train.objective": "unsupervised" if kind == "bare" else None},
        [],
    )
    for access, workers, shards in (("auto", 1, 4), ("remote", 2, 3)):
        job = make_link_job(tmp_path / access, {"id": films["id"], "title": films["title"]}, log)
        shardsage.run(
            job, settings | {"graph.access": access, "train.workers": workers, "graph.shards": shards}
        )
        scores.append(vectors(job, "user") @ vectors(job, "film").T)
    np.testing.assert_allclose(*scores, atol=1e-3 * np.abs(scores[0]).max())


def test_dated_and_undated_questions_in_both_access_modes(tmp_path):
    found = []
    for access, workers, shards in (("auto", 1, 2), ("remote", 2, 3)):
        job = payments_job(tmp_path / access, *payments(200))
        job["labels"]["undated"] = job["labels"]["fraud"] | {"timestamp": None}
        job |= {"graph": {"access": access, "shards": shards}}
        shardsage.run(job, {"train.workers": workers, "train.epochs": 2})
        found.append([predictions(job, name)["probability"] for name in job["labels"]])
    np.testing.assert_allclose(*found, atol=1e-4)


def test_more_workers_than_cpus_are_refused_at_once(job):
    with pytest.raises(JobError, match=r"train\.workers is 4096 .* the cluster has \d+"):
        shardsage.run(job, {"train.workers": 4096})
    assert shardsage.status(job)["ingest"]["state"] == "missing"


def test_a_trainers_message_reaches_the_user_plain(job):
    with pytest.raises(JobError, match=r"^The loss is not finite"):
        shardsage.train(job, {"train": {"learning_rate": 1e30, "workers": 2}, "model.normalize": "none"})


def test_trainers_that_are_stuck_start_again(job, tmp_path, monkeypatch):
    work, stuck = worker_group._work, tmp_path / "stuck"

    def stuck_once(plan, reader, mailbox, scaling, rank):
        if rank == 1 and not stuck.exists():
            stuck.touch()
            threading.Event().wait()
        work(plan, reader, mailbox, scaling, rank)

    monkeypatch.setattr(worker_group, "_work", stuck_once)
    monkeypatch.setattr(worker_group, "STALL_SECONDS", 4)
    assert shardsage.train(job, {"train.workers": 2})["train"]["examples"] > 0
    assert stuck.exists()


def test_id_vectors_outlive_their_owner_and_pass_to_another_number_of_trainers(tmp_path, monkeypatch):
    settings = {"train.epochs": 4, "train.checkpoint_seconds": 0, "train.patience": None}
    alone, job = (make_link_job(tmp_path / name, *ratings()) for name in ("alone", "cut"))
    shardsage.train(alone, settings | {"train.workers": 1}), shardsage.embed(alone)
    work, choose, counts = worker_group._work, worker_group.choose_scaling, [1, 2, 1]

    def dying(plan, *arguments):
        """The last trainer dies soon after the checkpoints of steps 20 and 40."""
        update = Trainer._update

        def update_or_die(self, step):
            group, steps = self.process_group, (self.throughput.first_step, self.state.position.step)
            if steps in ((0, 25), (20, 44)) and group.rank == group.size - 1:
                os._exit(1)
            return update(self, step)

        Trainer._update = update_or_die
        try:
            work(plan, *arguments)
        finally:
            Trainer._update = update

    monkeypatch.setattr(worker_group, "_work", dying)
    monkeypatch.setattr(worker_group, "choose_scaling", lambda on, _, plan: choose(on, counts.pop(0), plan))
    job["graph"] = {"shards": 3, "access": "remote"}
    assert shardsage.train(job, settings)["train"]["resumed_at_step"] == 40
    shardsage.embed(job)
    for name in ("user", "film"):
        np.testing.assert_allclose(vectors(job, name), vectors(alone, name), atol=1e-4)
