import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from shardsage.cli import app
from typer.testing import CliRunner


@pytest.fixture
def job_file(job, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    return str(tmp_path / "job.yaml")


def test_json_is_all_that_standard_output_holds(job_file):
    result = CliRunner().invoke(app, ["run", job_file, "--json", "--set", "model.dim=8", "--set", "seed=3"])
    stages = json.loads(result.stdout)
    assert list(stages) == ["ingest", "train", "embed", "evaluate"]
    assert all(stage["seconds"] > 0 for stage in stages.values())
    assert stages["train"]["examples"] > 0 < stages["train"]["examples_per_second"]
    assert stages["embed"]["dim"] == 8


@pytest.mark.parametrize("objective", ["supervised", "unsupervised"])
def test_each_stage_prints_a_summary(job_file, objective):
    def output(verb):
        return CliRunner().invoke(app, [verb, job_file, "--set", f"train.objective={objective}"]).stdout

    assert output("status").count("missing") == 4
    assert "300 nodes" in output("ingest")
    assert "kept epoch" in output("train")
    assert "300 vectors of 16" in output("embed")
    assert "features only" in output("evaluate")
    assert "up to date" in output("run")
    assert output("status").count("current") == 4


def test_a_wrong_job_is_one_line_and_status_2_without_loading_ray(job_file):
    command = [sys.executable, "-X", "importtime", "-m", "shardsage", "run", job_file, "--set", "train.epoch=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    (message,) = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert "Did you mean 'epochs'?" in message
    assert not re.search(r"\| +(ray|torch|numba)$", result.stderr, re.MULTILINE)


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "nodes.parquet").write_text("mine")
    assert CliRunner().invoke(app, ["demo", str(tmp_path)]).exit_code == 2
    assert (tmp_path / "nodes.parquet").read_text() == "mine"


def can_isolate():
    tools = all(map(shutil.which, ("strace", "ip", "unshare")))
    return tools and subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(
    not os.environ.get("CI") and not can_isolate(), reason="needs strace and network namespaces"
)
@pytest.mark.slow
def test_the_demo_listens_on_loopback_and_contacts_nothing_else(tmp_path):
    """Inside a namespace with no way out, where an attempt shows in the trace and reaches nobody."""
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    calls = "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
    watch = ["strace", "-f", "--seccomp-bpf", "-qq", "-yy", "-s0", "-e", calls, "-o", str(trace)]
    demo = [sys.executable, "-m", "shardsage", "demo", "--json", "--set", "train.epochs=2"]
    result = subprocess.run(
        ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *watch, *demo],
        cwd=tmp_path,
        env=os.environ | {"HOME": str(home), "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'},  # the smallest machine
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr
    stages = json.loads(result.stdout)
    assert stages["evaluate"]["test"]["accuracy"] > 0.8
    assert stages["train"]["workers"] == 2 and stages["train"]["remote_bytes"] > 0
    lines = trace.read_text().splitlines()
    outgoing = [line for line in lines if "AF_INET" in line and " bind(" not in line]
    listening = [line for line in lines if re.search(r" listen\(\d+<TCP", line)]
    assert outgoing
    assert listening
    assert [line for line in outgoing + listening if not re.search(r'127\.0\.0\.1|"::1"|\[::1\]', line)] == []
    assert [line for line in outgoing if "htons(53)" in line] == []
    assert list(home.iterdir()) == []
