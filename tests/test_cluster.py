"""Whole commands against a Ray of their own, with processes killed along the way."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

from tests.graphs import make_job, vectors

pytestmark = pytest.mark.slow

LONG = {"epochs": 12, "batch_size": 4, "workers": 2, "patience": None, "checkpoint_seconds": 0}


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
        family, trainers = driver.children(recursive=True), named(driver, "ray::RayTrainWorker")
    finally:
        driver.kill()
    wait_for(lambda: not alive(trainers), 30)

    rerun = start(job, tmp_path / "b", "run", "--set", "graph.access=auto")
    result = json.loads(rerun.communicate()[0])
    assert "ingest" not in result
    assert result["train"]["resumed_at_step"] > 120
    np.testing.assert_array_equal(vectors(job), vectors(calm))
    wait_for(lambda: not alive(family))  # Ray's agents linger for a minute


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
