"""Whole commands against a Ray of their own, with processes killed along the way."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import shardsage
import yaml
from shardsage.cluster.runtime import private_settings

from tests.graphs import make_job, vectors

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
LONG = {"epochs": 30, "batch_size": 4, "workers": 2, "patience": None, "checkpoint_seconds": 0}


def start(job, folder, *arguments):
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    command = [sys.executable, "-m", "shardsage", *arguments, str(folder / "job.yaml"), "--json"]
    return psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"RAY_ADDRESS": "local"})


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def named(driver, title):
    found = []
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * " ".join(child.cmdline()).startswith(title)
    return found


def alive(processes):
    with suppress(psutil.NoSuchProcess):
        return any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)
    return True  # one ended just now; ask again


def test_killing_an_actor_a_trainer_and_the_driver_changes_no_row(tmp_path, tables):
    calm, job = (make_job(tmp_path / name, *tables, train=LONG, graph={"access": "remote"}) for name in "ab")
    assert start(calm, tmp_path / "a", "run", "--set", "graph.access=auto").wait() == 0

    def step():
        return max((int(path.stem) for path in Path(job["workdir"]).glob("_checkpoints/*/*.json")), default=0)

    driver = start(job, tmp_path / "b", "run")
    try:
        wait_for(step)
        for title in ("ray::ShardActor", "ray::RayTrainWorker"):
            named(driver, title)[0].kill()
            reached = step()
            wait_for(lambda: step() > reached + 60)  # noqa: B023
        family = driver.children(recursive=True)
    finally:
        driver.kill()
    wait_for(lambda: not alive(family), 60)

    rerun = start(job, tmp_path / "b", "run", "--set", "graph.access=auto")
    result = json.loads(rerun.communicate()[0])
    assert "ingest" not in result
    assert result["train"]["resumed_at_step"] > 120
    np.testing.assert_array_equal(vectors(job), vectors(calm))


def test_ctrl_c_leaves_no_process_behind(tmp_path, tables):
    job = make_job(tmp_path, *tables, train=LONG | {"epochs": 1000})
    driver = start(job, tmp_path, "run")
    try:
        wait_for(lambda: list(Path(job["workdir"]).glob("_checkpoints/*/*.json")))
        family = driver.children(recursive=True)
        driver.send_signal(2)
        assert driver.wait(60) != 0
    finally:
        with suppress(psutil.NoSuchProcess):
            driver.kill()
    wait_for(lambda: not alive(family), 30)
    assert not list(Path(job["workdir"], "_lease").iterdir())


SUBMIT = """
ip link set lo up
ray start --head --block --num-cpus 2 --temp-dir "$HOME" >"$HOME/head.log" 2>&1 &
head=$!
trap 'kill $head; wait $head' EXIT
export RAY_ADDRESS=http://127.0.0.1:8265
for _ in $(seq 60); do ray job list >/dev/null 2>&1 && break; sleep 1; done
ray job submit --working-dir . -- python jobs/train.py job.yaml --set workdir=out && exit 3
ray job submit --working-dir . -- python jobs/train.py job.yaml || exit 4
ray job submit --working-dir . -- python jobs/embed.py job.yaml --run-id 2027-01-02 || exit 5
"""


def test_ray_job_submit(tmp_path, job):
    """In a network namespace with no way out."""
    upload = tmp_path / "upload"
    (upload / "jobs").mkdir(parents=True)
    (upload / "job.yaml").write_text(yaml.safe_dump(job))
    for name in ("train.py", "embed.py"):
        (upload / "jobs" / name).write_text((ROOT / "jobs" / name).read_text())
    with tempfile.TemporaryDirectory(prefix="ss-") as home:
        env = (
            os.environ
            | private_settings(home)
            | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        )
        command = ["unshare", "-rn", "bash", "-c", SUBMIT]
        result = subprocess.run(command, cwd=upload, env=env, capture_output=True, text=True, timeout=400)
    assert "which Ray deletes" in result.stdout
    assert "Finished embed" in result.stdout, result.stdout + result.stderr
    assert shardsage.status(job)["embed"]["run"] == "2027-01-02"
    assert vectors(job).shape == (300, 16)
