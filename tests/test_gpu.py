"""Whole jobs on a real GPU, in this process, against the same jobs on the CPU. They need no Ray."""

import gc
import shutil

import numpy as np
import pytest
import shardsage
import torch
from shardsage.job.schema import SAGE_AGGREGATORS
from torch.testing import assert_close

from tests import graphs, payments
from tests.graphs import PINSAGE, make_job, make_link_job, model_card, random_tables, ratings, vectors
from tests.nn import test_relations
from tests.tasks.test_upcoming import job_of, trending_log
from tests.train.test_loop import interrupt, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_GPU = {"cluster.gpus": 1}
JOBS = {  # how to make each, and a node type to compare
    "labels": (lambda folder: make_job(folder, *random_tables()), "node"),
    "typed": (test_relations.payments, "payment"),
    "words": (lambda folder: test_relations.payments(folder, words=True), "payment"),
    "dated labels": (lambda folder: payments.payments_job(folder, *payments.payments()), "account"),
    "dated links": (lambda folder: job_of(folder, trending_log()), "film"),
    "links": (lambda folder: make_link_job(folder, *ratings()), "film"),
}
CASES = [
    *(("labels", {"model.aggregator": name, "model.dropout": 0.2}) for name in SAGE_AGGREGATORS),
    ("labels", {"train.objective": "joint", "train.smoothness": 1, "model.fanouts": [2, 3, 2]}),
    ("labels", {"train.objective": "unsupervised", "model.input_dropout": 0.2}),
    ("labels", PINSAGE),
    *(("typed", {"model.aggregator": name}) for name in ("mean", "pool", "lstm", "sum", "attention")),
    ("words", {}),
    ("dated labels", {}),
    ("dated labels", {"model.aggregator": "attention"}),
    ("dated links", {}),
    ("links", {}),
    ("links", {"train.epochs": 3, "model.id_embeddings": True, "model.fanouts": [3]}),
    ("links", PINSAGE),
]


@pytest.mark.parametrize(("kind", "settings"), CASES, ids=str)
def test_a_job_learns_and_embeds_as_on_the_cpu(tmp_path, kind, settings):
    make, node_type = JOBS[kind]
    here, there, rounded = (make(tmp_path / name) for name in "abc")
    settings = {"train.epochs": 2} | settings
    shardsage.run(here, settings)
    assert shardsage.run(there, settings | ON_GPU)["train"]["device"] == "cuda"
    assert (
        shardsage.run(rounded, settings | ON_GPU | {"train.precision": "auto"})["train"]["precision"] == "bf16"
    )
    losses = [[epoch.loss for epoch in model_card(job).history] for job in (here, there, rounded)]
    np.testing.assert_allclose(losses[1], losses[0], rtol=2e-3)
    np.testing.assert_allclose(losses[2], losses[0], rtol=0.05)

    shutil.rmtree(tmp_path / "b/out")
    shardsage.embed(there, settings | ON_GPU, model=graphs.model_folder(here))
    np.testing.assert_allclose(vectors(there, node_type), vectors(here, node_type), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("aggregator", SAGE_AGGREGATORS)
def test_training_that_the_gpu_draws_resumes_exactly(tmp_path, tables, monkeypatch, aggregator, precision):
    settings = ON_GPU | {"model.aggregator": aggregator, "train.precision": precision, "model.dropout": 0.2}
    settings |= {"train.batch_size": 8, "train.epochs": 5, "train.checkpoint_seconds": 0}
    whole, cut = (make_job(tmp_path / name, *tables) for name in "ab")
    interrupt(cut, settings, monkeypatch, at_step=85)
    assert shardsage.train(cut, settings)["train"]["resumed_at_step"] == 80
    assert_close(weights(cut, settings), weights(whole, settings), atol=0, rtol=0)


def test_a_step_that_is_too_large_for_the_gpu_is_one_message(job):
    huge = {"model.aggregator": "pool", "model.dim": 4096, "model.fanouts": [128, 128], "model.replace": True}
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.001)
    try:
        with pytest.raises(shardsage.RunError, match=r"^The GPU is out of memory \(Tried to allocate"):
            shardsage.train(job, ON_GPU | huge)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_job_leaves_nothing_on_the_gpu(tmp_path):
    held = []
    for name, nodes in (("a", 300), ("b", 30_000)):
        shardsage.run(
            make_job(tmp_path / name, *random_tables(nodes, features=64)), ON_GPU | {"train.max_steps": 9}
        )
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        held.append(torch.cuda.memory_allocated())
    assert held[1] <= held[0]
