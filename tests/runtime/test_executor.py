"""Which work runs in this process, and what it leaves there."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import shardsage
import torch
import yaml
from shardsage import RunError, command
from shardsage.job import load_job
from shardsage.runtime import discovery, executor
from shardsage.runtime.executor import Executor
from shardsage.store import placement
from shardsage.train.prefetch import prefetched

from tests.graphs import make_job, vectors

SMALL = """
import json, os, sys, shardsage
import sklearn, torch._dynamo  # which set variables of their own
before = dict(os.environ)
stages = shardsage.run("job.yaml")
changed = [name for name, value in os.environ.items() if before.get(name) != value]
print(json.dumps([list(stages), "ray" in sys.modules, changed]))
"""


class ScaledOutError(Exception):
    pass


@pytest.fixture
def no_ray(monkeypatch):
    def scale_out(_):
        raise ScaledOutError

    monkeypatch.setattr(Executor, "scale_out", scale_out)


@pytest.mark.slow
def test_a_small_job_imports_no_ray_even_beside_the_address_of_a_job_server(tmp_path, job):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HOME") if name in os.environ}
    env |= {"RAY_ADDRESS": "http://127.0.0.1:8265", "RAY_TMPDIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", SMALL], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [["ingest", "train", "embed", "evaluate"], False, []]
    assert "ray job submit" in result.stderr
    assert list((tmp_path / "out/tensorboard").glob("*/events.*"))


def test_the_users_process_is_left_as_it_was_and_changes_no_row(tmp_path, tables):
    def state():
        torchs = torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype()
        others = np.random.get_state()[1].tolist(), gc.get_threshold(), signal.getsignal(signal.SIGTERM)  # noqa: NPY002
        return torchs, torch.is_grad_enabled(), others, dict(os.environ), os.sched_getscheduler(0)

    plain, odd = (make_job(tmp_path / name, *tables) for name in "ab")
    shardsage.run(plain)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            torch.manual_seed(5)
            before, threads = state(), set(threading.enumerate())
            shardsage.run(odd)
            assert state() == before and set(threading.enumerate()) <= threads
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(vectors(odd), vectors(plain))


@pytest.mark.parametrize(
    "asked", ["train.workers=2", "graph.access=remote", "cluster.cpus=1", "cluster.gpus=2"]
)
def test_a_job_that_asks_for_what_ray_has_goes_to_ray(job, no_ray, asked):
    with pytest.raises(ScaledOutError):
        shardsage.ingest(job, [asked])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_one_gpu_that_is_missing_is_an_error(job, no_ray):
    with pytest.raises(RunError, match=r"^cluster\.gpus asks for a GPU, but torch cannot use one here"):
        shardsage.ingest(job, ["cluster.gpus=1"])


def test_a_job_with_one_gpu_stays_here_at_any_size_and_runs_its_tasks_in_threads(tmp_path, tables, monkeypatch):
    plain, threaded = (make_job(tmp_path / name, *tables) for name in "ab")
    shardsage.run(plain)
    monkeypatch.setitem(sys.modules, "shardsage.runtime.provisioning", None)
    monkeypatch.setattr(executor, "sees_cuda", lambda: True)  # without one, its work falls to the CPU
    monkeypatch.setattr(executor, "cpus_here", lambda: 3)
    monkeypatch.setattr(command, "_SMALL_TABLES_BYTES", 1000)
    monkeypatch.setattr(placement, "_SMALL_NODES", 100)
    shardsage.run(threaded, ["cluster.gpus=1"])
    np.testing.assert_allclose(vectors(threaded), vectors(plain), atol=1e-4)
    with Executor.for_job(load_job(threaded, ["cluster.gpus=1"])) as here:
        together = threading.Barrier(3, timeout=60)
        assert sorted(here.map("meeting", lambda _: together.wait(), range(3))) == [0, 1, 2]


def test_each_stage_goes_to_ray_by_its_own_size(job, no_ray, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ScaledOutError):
        patch.setattr(command, "_SMALL_TABLES_BYTES", 1000)
        shardsage.ingest(job)
    with pytest.raises(ScaledOutError):
        shardsage.train(job, {"train.epochs": 10_000})
    assert shardsage.status(job)["ingest"]["state"] == "current"
    shardsage.train(job)
    monkeypatch.setattr(placement, "_SMALL_NODES", 100)
    with pytest.raises(ScaledOutError):
        shardsage.embed(job)


def test_the_address_that_ray_start_left_counts_while_it_answers(tmp_path, monkeypatch):
    from ray._common.utils import get_ray_address_file

    monkeypatch.delenv("RAY_ADDRESS"), monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server, open(get_ray_address_file(None), "w") as file:
        print(address := f"127.0.0.1:{server.getsockname()[1]}", file=file, flush=True)
        assert discovery.running_address() == address
    assert discovery.running_address() is None


def test_an_address_where_no_ray_answers_is_one_message(job, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(RunError, match=r"^Cannot join Ray at 127\.0\.0\.1:\d+: nothing answers .* `local`"):
            shardsage.ingest(job)


def test_the_sampler_keeps_its_share_of_a_busy_machine():
    def priority(_):
        return os.sched_getscheduler(0) == os.SCHED_IDLE, os.getpriority(os.PRIO_PROCESS, 0)

    assert list(prefetched(priority, range(1), threads=1)) == [priority(0)]
