"""Three Ray hosts that share no disk, and SeaweedFS as S3, on a bridge with no route out.

`isolated` runs a module in namespaces of its own, which end every process with it. `Testbed` works only there.
Run one at a time: SeaweedFS keeps its sockets in /tmp.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import s3fs
from shardsage.runtime.connection import private_settings

ROOT = Path(__file__).parent.parent
PATH = f"{Path(sys.executable).parent}:{ROOT}/.venv/seaweedfs/bin:{os.environ['PATH']}"
NET, HEAD, METRICS_PORT = "10.77.0", 11, 8080
SECRET = "not-a-real-secret"


def isolated(module, *arguments, **options):
    with tempfile.TemporaryDirectory(prefix="ss-") as folder:
        env = os.environ | private_settings(folder) | {"PATH": PATH, "TESTBED": folder, "PYTHONUNBUFFERED": "1"}
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # it would keep Ray on loopback
        env |= {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        env |= {"AWS_ENDPOINT_URL": f"http://{NET}.1:8333", "AWS_DEFAULT_REGION": "us-east-1"}
        env |= {"RAY_ADDRESS": f"http://{NET}.{HEAD}:8265", "RAY_metrics_report_interval_ms": "2000"}
        # Ray takes over a minute to miss a silent host.
        env |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "2500"}
        namespaces = ["unshare", "-rnmpf", "--mount-proc", "--kill-child"]
        command = [*namespaces, sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.run(command, cwd=ROOT, env=env, text=True, **options)


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError, psutil.Error):
            if found := condition():
                return found
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


class Testbed:
    __test__ = False

    def __init__(self):
        assert os.getpid() == 1, "use `isolated`"
        self.folder, self.hosts, self._numbers = Path(os.environ["TESTBED"]), [], count(HEAD)
        self._starts, self._rays = {}, {}
        shell(f"""
            mount -t tmpfs none /run; mkdir {self.folder}/s3 {self.folder}/disk
            ip link set lo up; ip link add bridge type bridge
            ip link set bridge address 02:00:00:00:00:01 up; ip addr add {NET}.1/24 dev bridge
        """)
        volumes = ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-master.telemetry=false"]
        self._spawn("storage", ["weed", "server", "-filer", f"-dir={self.folder}/s3", f"-ip={NET}.1", *volumes])
        self.add_host("--head", f"--dashboard-host={NET}.{HEAD}", f"--temp-dir={self.folder}/disk")
        self.start_s3()
        self.await_hosts()
        self.add_host(), self.add_host()
        self.s3 = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        wait_for(lambda: "Start Seaweed S3 API Server" in (self.folder / "s3.log").read_text())
        self.s3.mkdir("graphs")
        self.await_hosts()

    def _spawn(self, name, command, **options):
        with open(self.folder / f"{name}.log", "w") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, **options)

    def start_s3(self):
        self._s3 = self._spawn("s3", ["weed", "s3", f"-filer={NET}.1:8888", f"-ip.bind={NET}.1"])

    def stop_s3(self):
        self._s3.kill(), self._s3.wait()

    def add_host(self, *options):
        """Each has its own disk and shared memory, at the same paths."""
        self.hosts.append(n := next(self._numbers))
        shell(f"""
            ip netns add host{n}; ip link add to{n} type veth peer name eth0 netns host{n}
            ip link set to{n} master bridge up; ip -n host{n} addr add {NET}.{n}/24 dev eth0
            ip -n host{n} link set eth0 up; ip -n host{n} link set lo up
        """)
        private = [
            "sh",
            "-c",
            'mount -t tmpfs none "$TMPDIR" && mount -t tmpfs none /dev/shm && exec "$@"',
            "sh",
        ]
        start = [
            "ray",
            "start",
            "--block",
            f"--node-ip-address={NET}.{n}",
            f"--metrics-export-port={METRICS_PORT}",
        ]
        start += [
            "--num-cpus=1",
            "--object-store-memory=200000000",
            *(options or [f"--address={NET}.{HEAD}:6379"]),
        ]
        env = os.environ | {"TMPDIR": f"{self.folder}/disk"}
        command = ["ip", "netns", "exec", f"host{n}", *private, *start]
        self._starts[n] = partial(self._spawn, f"host{n}", command, env=env)
        self._rays[n] = self._starts[n]()

    def await_hosts(self):
        wait_for(lambda: all(map(self._has_started, self.hosts)))

    def _has_started(self, n):
        """A raylet gives its agent 15 s to load. On a busy machine, that can take several attempts."""
        if "Ray runtime started" in (self.folder / f"host{n}.log").read_text():
            return True
        if self._rays[n].poll() is not None:
            self._rays[n] = self._starts[n]()
        return False

    def lose_host(self, n):
        """It goes silent first, so no peer is told."""
        shell(f"ip link set to{n} down")
        self.hosts.remove(n)
        while processes := self.processes("", [n]):
            for _, process in processes:
                with suppress(psutil.Error):
                    process.kill()

    def processes(self, title, hosts=None):
        """(host, process) for those whose command line starts with the title."""
        networks = {os.stat(f"/run/netns/host{n}").st_ino: n for n in hosts or self.hosts}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                host = networks.get(os.stat(f"/proc/{process.pid}/ns/net").st_ino)
                if host and " ".join(process.cmdline()).startswith(title):
                    found.append((host, process))
        return found

    def submit(self, entrypoint, *options):
        """The process of `ray job submit`, with the file that it logs to."""
        name = f"job{time.time_ns()}"
        job = self._spawn(name, ["ray", "job", "submit", *options, "--", *entrypoint])
        job.log = self.folder / f"{name}.log"
        return job
