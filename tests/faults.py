"""Jobs on the testbed, with things breaking under them.

python -m tests.faults matrix FOLDER   each fault in each stage; test_hosts.py judges what it leaves in FOLDER
python -m tests.faults random 50       that many kills at random moments
"""

import hashlib
import io
import json
import os
import random
import re
import shutil
import sys
import threading
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from shardsage.store.files import as_numpy

from tests.graphs import make_link_job, random_tables, ratings
from tests.payments import payments, payments_job
from tests.testbed import HEAD, METRICS_PORT, NET, ROOT, Testbed, isolated, wait_for

NODES = 2_000
JOB = {
    "workdir": "s3://graphs/undisturbed",
    "nodes": {"node": {"path": "s3://graphs/nodes", "features": ["x"], "label": "label", "split": "split"}},
    "edges": {"link": {"path": "s3://graphs/edges"}},
    "graph": {"shards": 18, "replicate": 0.1},
    "model": {"dim": 16, "fanouts": [3, 4]},
    "train": {"epochs": 1, "batch_size": 12, "workers": 2, "precision": "fp32", "checkpoint_seconds": 0},
}
MATRIX = {
    "driver": ["ingest", "train", "embed"],
    "actor": ["ingest", "train", "embed"],
    "worker": ["ingest", "train", "embed"],  # an ingest task, a trainer, an inference task
    "host": ["ingest", "train", "embed"],
    "s3": ["ingest", "train", "embed"],
}
# What shows that a stage is well under way, and what shows that it is over.
SIGNS = {
    "ingest": (r"_graph/.*/receipts/nodes/", "_graph/CURRENT"),
    "train": (r"_checkpoints/.*json", "models/CURRENT"),
    "embed": (r"_cache/published-.*json", "embeddings/night/_manifest.json"),
}


def tables():
    return random_tables(NODES, 5 * NODES)


class Follower(threading.Thread):
    """A consumer that reads whatever LATEST names, again and again."""

    def __init__(self, s3, workdir):
        super().__init__(daemon=True)
        self.s3, self.runs, self.seen, self.stopping = s3, f"{workdir}/embeddings", set(), threading.Event()

    def run(self):
        last_time = False
        while not last_time:
            last_time = self.stopping.wait(0.3)
            try:
                name = self.s3.cat_file(f"{self.runs}/LATEST").decode().strip()
                files = json.loads(self.s3.cat_file(f"{self.runs}/{name}/_manifest.json"))["files"]
                held = self.s3.find(f"{self.runs}/{name}/node")
                whole = len(held) == len(files) and sum(file["rows"] for file in files.values()) == NODES
                for path in () if name in self.seen else files:
                    digest = hashlib.sha256(self.s3.cat_file(f"{self.runs}/{name}/{path}")).hexdigest()
                    whole &= files[path]["checksum"] == f"sha256:{digest}"
                self.seen.add(name if whole else f"{name}, partial")
            except FileNotFoundError as error:
                self.seen.add(f"missing {error}")
            except Exception:  # S3 is away
                continue


class Trial:
    """One job in a workdir of its own, which already holds last night's run."""

    def __init__(self, bed, name):
        self.bed, self.workdir, self.job, self.submissions = bed, f"graphs/{name}", None, 0
        last_night = bed.s3.cat(bed.s3.find("graphs/undisturbed/embeddings"))
        bed.s3.pipe(
            {path.replace("graphs/undisturbed", self.workdir, 1): data for path, data in last_night.items()}
        )
        self.follower = Follower(bed.s3, self.workdir)
        self.follower.start()
        self.submit()

    def submit(self):
        self.bed.await_hosts()
        command = ["python", "-m", "shardsage", "run", "s3://graphs/job.yaml", "--run-id", "night", "--json"]
        self.job = self.bed.submit([*command, "--set", f"workdir=s3://{self.workdir}"])
        self.submissions += 1

    def keep_going(self, reruns):
        if self.job.poll():
            assert self.submissions <= reruns, self.job.log.read_text()
            self.submit()

    def has(self, pattern):
        with suppress(Exception):  # S3 may be away
            return any(
                re.search(pattern, path) for path in self.bed.s3.find(f"{self.workdir}/{pattern.split('/')[0]}")
            )

    def finish(self, reruns):
        wait_for(lambda: self.keep_going(reruns) or self.job.poll() == 0, 600)
        self.follower.stopping.set(), self.follower.join()
        result = json.loads(re.findall(r'^\{".*', self.job.log.read_text(), re.MULTILINE)[-1])
        undisturbed, found = (
            vectors(self.bed, folder)
            for folder in ("graphs/undisturbed/embeddings/undisturbed", f"{self.workdir}/embeddings/night")
        )
        same_ids = undisturbed[0].equals(found[0])
        facts = {
            "difference": float(abs(undisturbed[1] - found[1]).max()) if same_ids else None,
            "result": result,
        }
        return facts | {"submissions": self.submissions, "seen": sorted(self.follower.seen)}


def vectors(bed, folder):
    parts = [pq.read_table(io.BytesIO(data)) for data in bed.s3.cat(bed.s3.find(f"{folder}/node")).values()]
    table = pa.concat_tables(parts).sort_by("id")
    return table["id"], as_numpy(table["embedding"].combine_chunks())


def strike(bed, fault, choose=lambda victims: victims[-1]):
    """Returns whether there was something to hit."""
    if fault == "s3":
        bed.stop_s3()
        time.sleep(10)
        bed.start_s3()
        return True
    title = {"driver": "python -m shardsage", "actor": "ray::ShardActor"}.get(fault, "ray::_attempt")
    if not (victims := [victim for victim in bed.processes(title) if fault != "host" or victim[0] != HEAD]):
        return False
    host, process = choose(victims)
    if fault == "host":
        bed.lose_host(host)
        bed.add_host()
    else:
        process.kill()
    return True


def upload(bed):
    for name, table in zip(("nodes", "edges"), map(pa.table, tables()), strict=True):
        for i in range(3):
            pq.write_table(table.take(np.arange(i, len(table), 3)), buffer := io.BytesIO())
            bed.s3.pipe_file(f"graphs/{name}/part-{i}.parquet", buffer.getvalue())
    bed.s3.pipe_file("graphs/job.yaml", yaml.safe_dump(JOB).encode())


def undisturbed(bed):
    """As the docs say: from the checkout, with the runtime environment."""
    upload(bed)
    token = {"Authorization": f"Bearer {Path(os.environ['RAY_AUTH_TOKEN_PATH']).read_text()}"}
    scrape = urllib.request.Request(f"http://{NET}.{HEAD}:{METRICS_PORT}", headers=token)
    found = {"log": "", "statuses": [], "metrics": "", "busy_hosts": 0}
    for options, arguments in (
        ([], ["train.py", "--set", f"workdir={bed.folder}/disk/out"]),
        ([], ["train.py", "--json"]),
        (["--runtime-env", "jobs/runtime-env.yaml"], ["embed.py", "--run-id", "undisturbed"]),
    ):
        entrypoint = ["python", f"jobs/{arguments[0]}", "s3://graphs/job.yaml", *arguments[1:]]
        job = bed.submit(entrypoint, "--working-dir", ".", *options)
        while job.poll() is None:
            with (
                suppress(OSError),
                urllib.request.urlopen(scrape, timeout=5) as page,
            ):
                found["metrics"] += "".join(set(re.findall(r" ray_shardsage_\w+", page.read().decode())))
            if "Training: " in (log := job.log.read_text()) and "Finished train" not in log:
                found["busy_hosts"] = max(
                    found["busy_hosts"], len({host for host, _ in bed.processes("ray::_attempt")})
                )
            time.sleep(0.5)
        found["log"] += job.log.read_text()
        found["statuses"].append(job.returncode)
    print(found["log"] if any(found["statuses"][1:]) else "undisturbed: done", flush=True)
    return found


def with_own_layer(bed):
    """The layer's module reaches the hosts only in the uploaded folder. The hosts copy what fits."""
    (folder := bed.folder / "upload").mkdir()
    shutil.copy(ROOT / "tests/nn/layers.py", folder / "own_layers.py")
    settings = ["model.layer=own_layers:Attention", "train.max_steps=4", "workdir=s3://graphs/layer"]
    settings += ["graph.replicate=null"]
    command = ["python", "-m", "shardsage", "run", "s3://graphs/job.yaml", *(f"--set={s}" for s in settings)]
    job = bed.submit([*command, "--json"], "--working-dir", str(folder))
    return {"status": job.wait(), "log": job.log.read_text()}


def other_jobs(folder):
    """One with learned id vectors, and one with a table of dated questions."""
    jobs = {
        "ids": make_link_job(folder / "ids", *ratings()),
        "labels": payments_job(folder / "labels", *payments()),
    }
    shorter = {"epochs": 2, "batch_size": 128}
    return {name: job | {"train": job["train"] | shorter} for name, job in jobs.items()}


def with_other_jobs(bed, folder):
    """Leaves what they publish in the folder, under their names."""
    jobs = other_jobs(local := bed.folder / "other")
    for name, job in jobs.items():
        job |= {"graph": {"shards": 3, "replicate": 0.1}, "train": job["train"] | {"workers": 2}}
        (local / name / "job.yaml").write_text(yaml.safe_dump(job).replace(str(local), "s3://graphs/other"))
    bed.s3.put(str(local), "graphs/other", recursive=True)
    script = "import sys, shardsage; list(map(shardsage.run, sys.argv[1:]))"
    job = bed.submit(["python", "-c", script, *(f"s3://graphs/other/{name}/job.yaml" for name in jobs)])
    if not job.wait():
        for name in jobs:
            bed.s3.get(f"graphs/other/{name}/out", f"{folder}/{name}", recursive=True)
    return {"status": job.returncode, "log": job.log.read_text()}


def matrix(folder, *faults):
    bed = Testbed()
    Path(folder, "undisturbed.json").write_text(json.dumps(undisturbed(bed)))
    bed.s3.get("graphs/undisturbed", f"{folder}/undisturbed", recursive=True)
    Path(folder, "layer.json").write_text(json.dumps(with_own_layer(bed)))
    Path(folder, "other.json").write_text(json.dumps(with_other_jobs(bed, folder)))
    for fault in faults or MATRIX:
        trial, landed, started = Trial(bed, fault), [], time.monotonic()
        for stage in MATRIX[fault]:
            begun, over = SIGNS[stage]
            wait_for(lambda: trial.keep_going(len(landed)) or trial.has(begun))  # noqa: B023
            running = wait_for(lambda: [False] if trial.has(over) else strike(bed, fault) and [True])  # noqa: B023
            landed += [stage] * running[0]
        Path(folder, f"{fault}.json").write_text(json.dumps(trial.finish(len(landed)) | {"landed": landed}))
        print(f"{fault}: {trial.submissions} submissions, {time.monotonic() - started:.0f} s", flush=True)


def at_random(kills):
    bed, rng, struck = Testbed(), random.Random(0), Counter()
    upload(bed)
    undisturbed = bed.submit(
        ["python", "-m", "shardsage", "run", "s3://graphs/job.yaml", "--run-id", "undisturbed"]
    )
    assert undisturbed.wait() == 0, undisturbed.log.read_text()
    for number in count():
        trial, before = Trial(bed, f"random{number}"), struck.total()
        while trial.job.poll() != 0 and struck.total() < int(kills):
            trial.keep_going(struck.total() - before)
            time.sleep(rng.uniform(0, 14))
            fault = rng.choices(["driver", "actor", "worker", "host"], [0.7, 4, 4, 0.3])[0]
            with suppress(psutil.Error):
                stage = next((name for name, (_, over) in SIGNS.items() if not trial.has(over)), "evaluate")
                struck[f"{fault} in {stage}"] += strike(bed, fault, rng.choice)
        found = trial.finish(struck.total() - before)
        print(
            f"job {number}: {struck.total() - before} kills,",
            {k: v for k, v in found.items() if k != "result"},
            flush=True,
        )
        assert found["difference"] < 1e-3 and found["seen"] == ["night", "undisturbed"]
        if struck.total() >= int(kills):
            break
    print(dict(struck))


if __name__ == "__main__":
    if "TESTBED" not in os.environ:
        sys.exit(isolated("tests.faults", *sys.argv[1:]).returncode)
    {"matrix": matrix, "random": at_random}[sys.argv[1]](*sys.argv[2:])
