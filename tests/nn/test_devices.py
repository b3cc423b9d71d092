"""The GPU's code path. Without a GPU, the CPU checks its values and torch's meta device its placement."""

import numpy as np
import pytest
import shardsage
import torch
from shardsage.nn import tensors
from shardsage.nn.device import columns
from shardsage.nn.fused import ops, portable
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.hashing import salt
from shardsage.store.shard import Mapped
from shardsage.train.loop import Trainer
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.graphs import make_job, make_link_job, ratings, training_plan, vectors

DEVICE = tensors.choose_device(gpu=True)
PLENTY = 1 << 40  # free bytes
SETTINGS = [
    *(
        {"model.aggregator": name, "model.input_dropout": 0.2}
        for name in ("mean", "gcn", "pool", "meanpool", "lstm")
    ),
    {"train.objective": "joint", "model.layer_norm": True, "train.smoothness": 1},
    {"train.objective": "link"},
    {"train.objective": "link", "model.kind": "pinsage", "train.loss": "margin", "train.hard_negatives": 1},
]


@pytest.fixture
def weighted_job(tmp_path, tables):
    return make_job(tmp_path, tables[0], tables[1] | {"weight": 1 + np.arange(1500) % 3})


def as_on_a_gpu(monkeypatch, free_bytes):
    monkeypatch.setattr(tensors, "has_kernels", lambda _: False)
    monkeypatch.setattr(columns, "free_bytes", lambda _: free_bytes)


def gradients(plan, store, device):
    trainer = Trainer(plan, store.reader(), device)
    (step,) = trainer.steps(range(plan.steps - 1, plan.steps))
    loss = trainer.backward(step)
    return [loss, *(parameter.grad for parameter in trainer.network.parameters())]


@pytest.mark.parametrize("free_bytes", [0, PLENTY], ids=["sent", "resident"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_step_has_the_gradients_of_the_compiled_kernels(weighted_job, monkeypatch, settings, free_bytes):
    plan, store = training_plan(weighted_job, settings)
    expected = gradients(plan, store, torch.device("cpu"))
    as_on_a_gpu(monkeypatch, free_bytes)
    assert_close(gradients(plan, store, DEVICE), expected, atol=1e-4, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_no_tensor_of_a_step_is_left_on_the_cpu(weighted_job, monkeypatch, settings):
    """The meta device has no values, but like a GPU it refuses to mix with the CPU."""
    plan, store = training_plan(weighted_job, settings)
    monkeypatch.setattr(columns, "free_bytes", lambda _: PLENTY)
    monkeypatch.setattr(torch, "get_device_module", lambda _: torch.cpu)
    assert all(found.is_meta for found in gradients(plan, store, torch.device("meta")))


@pytest.mark.parametrize("settings", [{"model.aggregator": "lstm"}, {"model.kind": "pinsage"}], ids=str)
def test_a_whole_job_gives_the_same_rows(tmp_path, monkeypatch, settings):
    jobs = [make_link_job(tmp_path / name, *ratings(), train={"max_steps": 4}) for name in "ab"]
    shardsage.run(jobs[0], settings)
    as_on_a_gpu(monkeypatch, PLENTY)
    shardsage.run(jobs[1], settings)
    np.testing.assert_allclose(vectors(jobs[0], "film"), vectors(jobs[1], "film"), atol=2e-3)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_draws_the_same_masks(rate):
    keys, ones = np.arange(200, dtype=np.uint64), torch.ones(200, 70)
    assert_close(
        portable.dropout(ones.to(DEVICE), keys, salt(1), rate).cpu(),
        ops.input_dropout(ones, keys, salt(1), rate),
    )


@pytest.mark.parametrize("reducer", ["mean", "max"])
def test_hubs_are_reduced_in_pieces_to_the_same_rows(reducer):
    rng, offsets = np.random.default_rng(0), offsets_of(np.array([0, 256, 3, 0, 2000, 1, 600, 0]))
    rows = rng.random((5000, 4), np.float32)
    lists = CSR(offsets, rng.integers(5000, size=offsets[-1]), rng.random(offsets[-1], np.float32))
    expected = Mapped.of({0: rows}).reduce(lists, lists.mean_scales(), reducer, np.float32)
    found = portable.reduce(torch.tensor(rows, device=DEVICE), lists, reducer)
    np.testing.assert_allclose(found.cpu(), expected, rtol=1e-5)


def test_the_maximum_takes_no_bf16_kernel_that_cuda_lacks():
    class WithoutKernel(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            assert not ("embedding_bag_backward" in str(operation) and arguments[0].dtype == torch.bfloat16)
            return operation(*arguments, **options or {})

    rows = torch.tensor([[1.0, 4], [3, 2]], dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    with WithoutKernel():
        (maximum := portable.reduce(rows, CSR(np.array([0, 2]), np.array([0, 1])), "max")).sum().backward()
    assert (maximum.dtype, maximum.tolist(), rows.grad.tolist()) == (rows.dtype, [[3, 4]], [[0, 1], [1, 0]])
