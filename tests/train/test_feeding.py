"""Steps that a GPU draws and replays, with the same torch operations on the CPU or on torch's meta device."""

import numpy as np
import pytest
import shardsage
import torch
from shardsage.train import feeding
from shardsage.train.loop import Trainer
from shardsage.train.replay import shape_and_values, with_values
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.graphs import PINSAGE, make_job, training_plan, vectors
from tests.nn.test_devices import PLENTY, as_on_a_gpu
from tests.train.test_loop import interrupt, weights

PLAIN = [
    {"model.dropout": 0.3, "model.input_dropout": 0.2},
    {"model.aggregator": "gcn", "model.fanouts": [2, 3, 2], "model.replace": True},
    {"model.aggregator": "pool", "train.objective": "joint"},
    {"model.aggregator": "lstm", "model.fanouts": [4]},
    PINSAGE,
]


@pytest.mark.parametrize(
    ("settings", "free_bytes", "is_drawn_there"),
    [
        *((settings, PLENTY, True) for settings in PLAIN),
        ({}, 1 << 20, False),
        ({"model.fanouts": [500]}, PLENTY, False),
        ({"model.id_embeddings": True}, PLENTY, False),
        ({"train.objective": "link"}, PLENTY, False),
    ],
    ids=str,
)
def test_only_plain_jobs_that_fit_are_drawn_there(job, monkeypatch, settings, free_bytes, is_drawn_there):
    plan, store = training_plan(job, settings)
    as_on_a_gpu(monkeypatch, free_bytes)
    assert bool(Trainer(plan, store.reader()).device_steps) == is_drawn_there


@pytest.mark.parametrize("settings", PLAIN[:2], ids=str)
def test_a_job_that_is_drawn_there_in_runs_gives_the_same_rows(tmp_path, tables, monkeypatch, settings):
    here, there = (make_job(tmp_path / name, *tables, graph={"shards": 3}) for name in "ab")
    shardsage.run(here, settings)
    as_on_a_gpu(monkeypatch, PLENTY)
    monkeypatch.setattr(feeding, "_MAX_RUN", 4)
    shardsage.run(there, settings)
    np.testing.assert_allclose(vectors(there), vectors(here), atol=1e-4)


def test_training_resumes_exactly_in_the_middle_of_a_run(tmp_path, tables, monkeypatch):
    as_on_a_gpu(monkeypatch, PLENTY)
    monkeypatch.setattr(feeding, "_MAX_RUN", 7)
    settings = {"train.batch_size": 13, "train.checkpoint_seconds": 0, "model.dropout": 0.2}
    whole, cut = (make_job(tmp_path / name, *tables) for name in "ab")
    interrupt(cut, settings, monkeypatch, at_step=22)
    assert shardsage.train(cut, settings)["train"]["resumed_at_step"] == 20
    assert_close(weights(cut, settings), weights(whole, settings), atol=0, rtol=0)


class Recording(TorchDispatchMode):
    """What a CUDA graph would keep: each operation, and its arguments but for the values in tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices = [], set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        leaves = tree_leaves((arguments, options)) if operation.namespace == "aten" else []
        self.devices |= {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)}
        self.calls.append([operation, *(getattr(leaf, "shape", leaf) for leaf in leaves)])
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("settings", PLAIN, ids=str)
def test_steps_of_one_shape_differ_only_in_their_tensors_on_the_device(job, monkeypatch, settings):
    plan, store = training_plan(job, settings)
    as_on_a_gpu(monkeypatch, PLENTY)
    monkeypatch.setattr(torch, "get_device_module", lambda _: torch.cpu)
    trainer, found = Trainer(plan, store.reader(), torch.device("meta")), []
    for step in trainer.steps(range(3)):
        shape, values = shape_and_values(step)
        inputs = [torch.as_tensor(value, device="meta") for value in values]
        with Recording() as recording:
            trainer.backward(with_values(step, inputs))
        assert recording.devices == {"meta"}
        found.append((shape, recording.calls))
    assert found[0] == found[1] and found[2][0] != found[0][0]  # the epoch's last step is short
