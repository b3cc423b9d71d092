"""A job on several Ray nodes of one CPU each, against one node on the same cores.

Each cluster runs in namespaces of its own, with no route out. Its nodes have an address on `lo` and their own
shared memory, and share the workdir.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from shardsage.job import load_job
from shardsage.publish.request import Request
from shardsage.runtime.connection import private_settings
from shardsage.session import Session
from shardsage.store import placement
from shardsage.store.actors import ShardActor

from benchmarks import catalogue, measure, timed, width
from benchmarks.generate import Shape, generate

SMALL = Shape(nodes=200_000, edges=5_000_000)
# By the start of the command line.
KINDS = {"ray::ShardActor": "actors", "ray::Delayed": "actors", "ray::": "workers", "raylet": "raylets"}
COLUMNS = ("workers", "actors", "raylets", "driver", "other")
NET = "10.78.0"
CORES = len(os.sched_getaffinity(0))
# Even when it is given an address, `ray start` looks for one by way of a public DNS server.
RAY_START = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
address, ray_constants.ENABLE_RAY_CLUSTER = sys.argv.pop(1), True
services.get_node_ip_address = lambda *_: address
main()
"""


def labelled_job(small: bool, model: dict | None = None) -> Path:
    generate(
        folder := measure.SCRATCH / ("reference-small" if small else "reference"), SMALL if small else Shape()
    )
    return measure.reference_job(folder, model=model)


def link_job(small: bool) -> Path:
    """Each user and item has a learned vector, which one trainer owns."""
    shutil.rmtree(folder := measure.SCRATCH / "links", ignore_errors=True)
    (folder / "log").mkdir(parents=True)
    catalogue.write_purchases(folder / "log", 100_000 if small else 500_000, dated=False)
    edges = {"bought": {"path": "log", "src": "user", "dst": "item", "src_type": "user", "dst_type": "item"}}
    (path := folder / "job.json").write_text(
        json.dumps({"workdir": "out", "edges": edges, "model": {"dim": 64}})
    )
    return path


JOBS = {
    "reference": labelled_job,
    "pinsage": lambda small: labelled_job(small, width.PINSAGE),
    "link": link_job,
    "timed": lambda small: timed.write_job(*((200_000, 2_000_000) if small else (1_000_000, 10_000_000))),
}


def start_ray(nodes: int, folder: str) -> None:
    """In a fresh network namespace. A single node gets all cores."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    own_memory = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
    cpus = 1 if nodes > 1 else CORES
    for n in range(1, nodes + 1):
        subprocess.run(["ip", "address", "add", f"{NET}.{n}/32", "dev", "lo"], check=True)
        start = [sys.executable, "-c", RAY_START, f"{NET}.{n}", "start", f"--node-ip-address={NET}.{n}"]
        start += [f"--num-cpus={cpus}", "--object-store-memory=500000000"]
        start += [f"--min-worker-port={10_000 + 1000 * n}", f"--max-worker-port={10_999 + 1000 * n}"]
        head = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
        role = head if n == 1 else [f"--address={NET}.1:6379"]
        subprocess.run([*own_memory, *start, *role], check=True, stdout=sys.stderr)
    os.environ["RAY_ADDRESS"] = f"{NET}.1:6379"


def isolated(arguments: list[str]) -> str:
    """The output of Python with these arguments, in namespaces that end every process with it."""
    with tempfile.TemporaryDirectory(prefix="ss-") as folder:
        env = os.environ | private_settings(folder)
        command = ["unshare", "-rnmpf", "--mount-proc", "--kill-child", sys.executable, *arguments]
        done = subprocess.run(command, env=env, text=True, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def cpu_seconds() -> Counter:
    """Of the namespace's processes so far, by kind."""
    seconds = Counter()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            title = Path((process.cmdline() or [""])[0]).name
            kind = next((kind for start, kind in KINDS.items() if title.startswith(start)), "other")
            seconds["driver" if process.pid == os.getpid() else kind] += sum(process.cpu_times()[:2])
    return seconds


def delayed(milliseconds: float) -> type:
    class DelayedShardActor(ShardActor):
        def answer(self, requests: list) -> list:
            time.sleep(milliseconds / 1000)
            return super().answer(requests)

    return DelayedShardActor


def run_on(nodes: int, path: Path, delay: float, settings: dict) -> dict:
    """Each stage's entry, with its `cpu` seconds and the `counts` of its meters."""
    start_ray(nodes, os.environ["HOME"])
    shutil.rmtree(path.parent / "out", ignore_errors=True)
    placement.ShardActor = delayed(delay) if delay else ShardActor
    with Session(load_job(path, settings | {"train.max_steps": 10, "seed": 1}), writes=True) as session:
        session.train()  # so that the processes have started, and loaded torch and their kernels
        session.job, totals = load_job(path, settings), session.executor.metrics.totals
        for stage, run in (("train", session.train), ("embed", lambda: session.embed(Request()))):
            cpu, counts = cpu_seconds(), totals.copy()
            run()
            session.entries[stage] |= {"cpu": cpu_seconds() - cpu, "counts": totals - counts}
        return session.entries


def print_stage(stage: str, results: dict[int, dict]) -> None:
    def speed(entry: dict) -> float:
        return entry["examples_per_second"] if stage == "train" else 1 / entry["seconds"]

    print(f"\n{stage}:\n")
    rate = ("seeds/s",) if stage == "train" else ()
    cpu = (f"CPU s, {kind}" for kind in COLUMNS)
    measure.print_header("nodes", "s", *rate, "speed against the first", *cpu, "remote calls", "remote MB")
    first = next(iter(results.values()))[stage]
    for nodes, result in results.items():
        entry = result[stage]
        measure.print_row(
            nodes,
            f"{entry['seconds']:.1f}",
            *(f"{speed(entry):,.0f}" for _ in rate),
            f"{speed(entry) / speed(first):.2f}",
            *(f"{entry['cpu'].get(kind, 0):.1f}" for kind in COLUMNS),
            f"{entry['counts'].get('remote_calls', 0):,}",
            f"{entry['counts'].get('remote_bytes', 0) / 1e6:,.0f}",
        )


def print_distdgl(folder: Path, ours: float) -> None:
    job = measure.reference_job(folder, train={"epochs": 2})
    rate = measure.run(["-m", "benchmarks.distdgl", str(job)], measure.PEER_ENV)["train"]["examples_per_second"]
    print(f"\nDistDGL in two parts trains {rate:,.0f} seeds/s. Two nodes are {ours / rate:.2f}× as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--job", choices=JOBS, default="reference")
    parser.add_argument("--replicate", type=float, default=0.1, help="graph.replicate; 1 copies what fits")
    parser.add_argument("--small", action="store_true", help="a fifth of the graph")
    parser.add_argument("--delay", type=float, default=0, help="ms that are added to each call to an actor")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--distdgl", action="store_true", help="compare it with two nodes")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.distdgl and (2 not in arguments.nodes or arguments.job != "reference"):
        parser.error("--distdgl needs the reference job, and 2 among --nodes")
    if arguments.inside:
        nodes, path = int(arguments.inside[0]), Path(arguments.inside[1])
        settings = {"graph.replicate": arguments.replicate, "train.max_steps": arguments.steps}
        settings |= {"train.epochs": arguments.steps, "train.patience": None, "train.promotion_margin": None}
        settings |= {"train.workers": nodes if nodes > 1 else CORES}
        print(json.dumps(run_on(nodes, path, arguments.delay, settings)))
        return
    path, command = JOBS[arguments.job](arguments.small), ["-m", "benchmarks.hosts", *sys.argv[1:], "--inside"]
    results = {n: json.loads(isolated([*command, str(n), str(path)]).splitlines()[-1]) for n in arguments.nodes}
    for stage in ("train", "embed"):
        print_stage(stage, results)
    if arguments.distdgl:
        print_distdgl(path.parent, results[2]["train"]["examples_per_second"])


if __name__ == "__main__":
    main()
