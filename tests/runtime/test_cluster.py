"""Tasks on a real Ray, which is told of two GPUs."""

import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
import shardsage
import torch
from shardsage import JobError, RunError
from shardsage.runtime import stalls
from shardsage.runtime.cluster import RayCluster
from shardsage.runtime.mailbox import Mailbox
from shardsage.runtime.metrics import Metrics
from shardsage.storage.workdir import Workdir

from tests.graphs import make_job
from tests.testbed import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def ray_with_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 2}')
        with shardsage.connect():
            yield


def test_a_workdir_that_workers_cannot_reach_is_refused(job):
    with pytest.raises(JobError, match="cannot reach the workdir"):
        shardsage.ingest(job | {"workdir": "memory://out"})


def test_a_tasks_message_reaches_the_user_plain(tmp_path):
    with pytest.raises(JobError, match=r"^nodes\.node: .* duplicate ids") as error:
        shardsage.ingest(make_job(tmp_path, {"id": [1, 1]}, {"src": [1], "dst": [1]}, cluster={"gpus": 0}))
    assert "Traceback" not in str(error.value)


def test_an_error_calls_off_waiting_tasks_and_interrupts_none(tmp_path):
    def task(item):
        if item == 0:
            raise JobError("The first is wrong.")
        (tmp_path / f"{item}.begun").touch()
        time.sleep(0.5)
        (tmp_path / f"{item}.ended").touch()

    cluster = RayCluster(Metrics(Workdir(str(tmp_path))))
    with pytest.raises(JobError, match="The first is wrong"):
        cluster.map("trying", task, range(15 * cluster.hosts[0].cpus))
    begun, ended = ({path.stem for path in tmp_path.glob(f"*.{state}")} for state in ("begun", "ended"))
    assert begun == ended
    assert len(begun) < 15 * cluster.hosts[0].cpus - 1


def test_an_interrupt_ends_the_tasks_on_a_ray_that_goes_on(tmp_path):
    def task(_):
        (tmp_path / f"{os.getpid()}.pid").touch()
        threading.Event().wait()

    def interrupt():
        wait_for(lambda: list(tmp_path.glob("*.pid")), 60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        RayCluster(Metrics(Workdir(str(tmp_path)))).map("trying", task, [0])
    signal.signal(signal.SIGINT, before)
    (file,) = tmp_path.glob("*.pid")
    assert wait_for(lambda: not psutil.pid_exists(int(file.stem)), 60)


def test_a_request_for_hosts_belongs_to_its_job_and_ends_with_it(job):
    def requests():
        return [len(g["bundles"]) for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]

    with ThreadPoolExecutor() as pool:
        patient = pool.submit(shardsage.ingest, job, {"cluster": {"cpus": 64, "gpus": 3, "wait_seconds": 3}})
        wait_for(lambda: requests() == [67])
        with pytest.raises(RunError, match="asks for 9 CPUs and 0 GPUs, but after 0 s the cluster has 2 and 2"):
            shardsage.ingest(job, {"workdir": job["workdir"] + "2", "cluster": {"cpus": 9, "wait_seconds": 0}})
        assert requests() == [67] or patient.done()
    assert isinstance(patient.exception(), RunError)
    assert requests() == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs GPUs that torch cannot use")
def test_gpus_that_were_asked_for_and_cannot_be_used_are_an_error(job):
    with pytest.raises(RunError, match=r"cluster\.gpus asks for GPUs, but torch cannot use .* 127\.0\.0\.1"):
        shardsage.run(job, {"cluster.gpus": 2})
    assert shardsage.status(job)["ingest"]["state"] == "missing"


def test_a_process_that_is_given_a_gpu_runs_no_task_before_or_after(tmp_path):
    cluster = RayCluster(Metrics(Workdir(str(tmp_path))))
    hosts = [cluster.hosts[0].id] * 5

    def task(item):
        return item, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")

    before, first, second = (cluster.map("trying", task, range(5), hosts, gpu=on) for on in (False, True, True))
    assert [item for item, _, _ in first] == list(range(5))
    assert {gpu for _, _, gpu in first + second} <= {"0", "1"}
    processes = [{process for _, process, _ in results} for results in (before, first, second)]
    assert len(processes[1]) == 2
    assert len(set().union(*processes)) == sum(map(len, processes))


def test_a_wait_that_spins_is_a_stall_and_work_is_not(monkeypatch):
    """A spin lock stands for CUDA's wait: one call that uses a whole CPU."""
    monkeypatch.setattr(stalls, "_HEARTBEAT_SECONDS", 0.05)
    libc, lock, mailbox = ctypes.CDLL(None), ctypes.byref(ctypes.c_int()), Mailbox()
    libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
    detector, working = stalls.StallDetector(mailbox), [True]

    def trainer():
        with stalls.heartbeat(mailbox, waits_by_spinning=True):
            while working:
                np.ones(1000).sum()
            libc.pthread_spin_lock(lock)

    with ThreadPoolExecutor() as pool:
        pool.submit(trainer)
        try:
            wait_for(lambda: mailbox.get("heartbeat"), 60)
            working.clear()
            assert wait_for(lambda: detector.stalled_seconds() > 1, 60)
        finally:
            working.clear(), libc.pthread_spin_unlock(lock)


def test_metrics_take_a_workdir_of_any_name(tmp_path):
    metrics = Metrics(Workdir(str(tmp_path / "josé")))
    metrics.record("reading géo", 1, {"val_précision": 0.5})
    metrics.save()
    (file,) = tmp_path.glob("josé/tensorboard/*/events.*")
    assert "val_précision".encode() in file.read_bytes()
