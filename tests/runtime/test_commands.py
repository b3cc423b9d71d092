"""Whole commands against a Ray of their own, with processes killed along the way."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import shardsage
import yaml
from shardsage.runtime import provisioning

from tests.graphs import make_job, vectors
from tests.testbed import wait_for

pytestmark = pytest.mark.slow

LONG = {"epochs": 12, "batch_size": 4, "workers": 2, "patience": None, "checkpoint_seconds": 0}


def start(job, folder, *arguments):
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    command = [sys.executable, "-m", "shardsage", *arguments, str(folder / "job.yaml"), "--json"]
    return psutil.Popen(command, stdout=subprocess.PIPE, text=True, stderr=subprocess.PIPE)


def alive(processes):
    with suppress(psutil.NoSuchProcess):
        return any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)
    return True  # one ended just now; ask again


def test_a_killed_drivers_ray_ends_and_the_rerun_goes_on_mid_epoch(tmp_path, tables):
    undisturbed, job = (make_job(tmp_path / name, *tables, train=LONG) for name in "ab")
    driver = start(job, tmp_path / "b", "run")
    try:
        wait_for(lambda: list(Path(job["workdir"]).glob("_checkpoints/*/*100.json")))
        family = driver.children(recursive=True)
    finally:
        driver.kill(), driver.wait()
    result = json.loads(start(job, tmp_path / "b", "run").communicate()[0])
    assert "ingest" not in result
    assert result["train"]["resumed_at_step"] >= 100
    shardsage.run(undisturbed, {"train.workers": 1})
    np.testing.assert_allclose(vectors(job), vectors(undisturbed), atol=1e-4)
    wait_for(lambda: not alive(family))  # Ray's agents linger for a minute


FILLING = """
mount -t tmpfs -o size=8m none out
(until [ -e out/models/CURRENT ]; do sleep 0.01; done; cat /dev/zero > out/other) 2>/dev/null &
"$0" -m shardsage run job.yaml; echo "status $?"
wait; rm out/other; "$0" -m shardsage run job.yaml && "$0" -m shardsage verify job.yaml
"""


SWEEPING = """
import subprocess, shardsage
for kilobytes in range(40, 4000, 60):
    subprocess.run(f"mount -t tmpfs -o size={kilobytes}k none out", shell=True, check=True)
    try:
        shardsage.run("job.yaml", {"model.dim": 128, "train.checkpoint_seconds": 0})
        break
    except shardsage.RunError as error:
        print(error)
"""


def test_a_disk_that_fills_at_any_write_gives_one_message(tmp_path, job):
    (tmp_path / "out").mkdir(), (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    command = ["unshare", "-rm", sys.executable, "-c", SWEEPING]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0 and "Finished evaluate" in result.stderr, result.stderr
    assert all("Make room" in line for line in result.stdout.splitlines()), result.stdout
    assert ".safetensors" in result.stdout and ".arrow" in result.stdout


def test_a_disk_that_fills_up_gives_a_message_and_the_rerun_finishes(tmp_path, job):
    (tmp_path / "out").mkdir(), (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", FILLING, sys.executable],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert (result.returncode, result.stdout.partition("\n")[0]) == (0, "status 1"), result.stderr
    assert "Make room" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(("sent", "workers"), [(signal.SIGINT, 2), (signal.SIGTERM, 2), (signal.SIGTERM, 1)])
def test_a_signal_gives_one_line_and_leaves_no_process_behind(tmp_path, tables, sent, workers):
    job = make_job(tmp_path, *tables, train=LONG | {"epochs": 1000, "workers": workers})
    driver = start(job, tmp_path, "run")
    try:
        wait_for(lambda: list(Path(job["workdir"]).glob("_checkpoints/*/*.json")))
        family = driver.children(recursive=True)
        driver.send_signal(sent)
        said = driver.communicate(timeout=60)[1].splitlines()
    finally:
        with suppress(psutil.NoSuchProcess):
            driver.kill()
    assert driver.returncode == 128 + sent
    assert said[-1].startswith(f"Stopped by {sent.name}") and said[-2].lower().startswith("training")
    assert bool(family) == (workers > 1)
    wait_for(lambda: not alive(family), 30)
    assert not list(Path(job["workdir"], "_lease").iterdir())


def test_work_is_placed_on_gpus_where_ray_has_them(job, monkeypatch):
    """Ray is told of two GPUs. Where there are none, the same tasks then fall back to the CPU."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 2}')
    monkeypatch.setattr(provisioning, "_sees_cuda", lambda _: len(ray.get_gpu_ids()) == 1)
    with shardsage.connect():
        with pytest.raises(shardsage.JobError, match="each needs a GPU, but the cluster has 2"):
            shardsage.train(job, {"train.workers": 3})
        assert shardsage.run(job, {"train.workers": 2})["train"]["workers"] == 2
    assert np.isfinite(vectors(job)).all()
