"""Run a command to its end, and note its wall time and its peak memory over all of its processes."""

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
from statistics import median

import psutil

SCRATCH = Path(tempfile.gettempdir()) / "shardsage-benchmarks"

# The fastest settings that we found for the peer: glibc keeps all freed memory, on huge pages.
PEER_ENV = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_TOP_PAD_": str(1 << 28),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def reference_job(folder: Path, *, model: dict | None = None, train: dict | None = None, **rest) -> Path:
    job = {
        "workdir": "out",
        "nodes": {
            "node": {"path": "nodes.parquet", "features": ["features"], "label": "label", "split": "split"}
        },
        "edges": {"link": {"path": "edges.parquet"}},
        "model": {"aggregator": "mean", "fanouts": [10, 25], "dim": 256, "dropout": 0, "input_dropout": 0}
        | {"layer_norm": False, "residual": False}
        | (model or {}),
        "train": {"objective": "supervised", "epochs": 10, "batch_size": 1024, "learning_rate": 0.003}
        | {"patience": None}
        | (train or {}),
        **rest,
    }
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def ours(verb: str, job: Path, *arguments: str, keep_store: bool = False) -> dict:
    shutil.rmtree(job.parent / "out" / ("models" if keep_store else ""), ignore_errors=True)
    return run(["-m", "shardsage", verb, str(job), "--json", *arguments])


def peer(verb: str, job: Path) -> dict:
    shutil.rmtree(job.parent / "out-peer", ignore_errors=True)
    return run(["-m", "benchmarks.peer", verb, str(job)], PEER_ENV)


def run(arguments: list[str], env: dict | None = None) -> dict:
    """The command's JSON, plus `whole`: seconds, and peak GB of memory, the driver's, mapped pages and disk.

    Memory is the anonymous memory of all processes plus the growth of shared memory, which holds Ray's
    object store. Mapped pages are the most that one process had.
    """
    os.sync()  # so that no earlier run's writing is charged to this one
    shared_before, used_before = psutil.virtual_memory().shared, shutil.disk_usage(SCRATCH).used
    peaks = Counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, *arguments], stdout=out, stderr=log, env=os.environ | (env or {})
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [_sizes(p.pid) for p in (process, *process.children(recursive=True))]
                shared = psutil.virtual_memory().shared - shared_before
                peaks |= Counter(
                    {
                        "memory": shared + sum(size.get("RssAnon", 0) for size in sizes),
                        "driver": sizes[0].get("RssAnon", 0),
                        "mapped": max(size.get("RssFile", 0) for size in sizes),
                        "disk": shutil.disk_usage(SCRATCH).used - used_before,
                    }
                )
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - started
        out.seek(0), log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{log.read()}")
        whole = {"seconds": seconds} | {name: size / 1e9 for name, size in peaks.items()}
        return json.loads(out.read().splitlines()[-1]) | {"whole": whole}


def _sizes(pid: int) -> dict[str, int]:
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines if line.startswith("Rss")}
    return {}


def middle(results: list[dict], key: str) -> float:
    """The median of a dotted key over several runs."""
    for name in key.split("."):
        results = [result[name] for result in results]
    return median(results)


def training_beside_peers(job: Path, module: str, metric: str, repeats: int) -> None:
    """`module` trains the job in DGL or PyG. An advantage is the median over turns of all three."""
    runs = {"shardsage": [], "dgl": [], "pyg": []}
    for turn in range(repeats):
        runs["shardsage"].append(ours("train" if turn else "run", job, keep_store=turn > 0))
        for library in ("pyg", "dgl"):
            runs[library].append(run(["-m", module, library, str(job)], PEER_ENV))
    speeds = {name: [each["train"]["examples_per_second"] for each in own] for name, own in runs.items()}
    print_header("", "seeds/s", "advantage", "range", f"test {metric}", "peak memory, GB")
    for name, own in runs.items():
        score, memory = (middle(own[:1], key) for key in (f"evaluate.test.{metric}", "whole.memory"))
        ratios = [mine / theirs for mine, theirs in zip(speeds["shardsage"], speeds[name], strict=True)]
        advantage = (f"{median(ratios):.2f}×", f"{min(ratios):.2f}–{max(ratios):.2f}")
        cells = ("", "") if name == "shardsage" else advantage
        print_row(name, f"{median(speeds[name]):,.0f}", *cells, f"{score:.3f}", f"{memory:.2f}")


def print_row(*cells: object) -> None:
    """A row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
