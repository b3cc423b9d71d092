"""A wheel and a git URL each install outside the checkout, and run the demo."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options
    ).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tmp_path, source):
    """Its libraries are this environment's, which spares gigabytes."""
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    shutil.copytree(
        ROOT / "pipeline", checkout / "pipeline", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", checkout)
        wanted = next(checkout.glob("dist/*.whl"))
    else:
        commit = (
            "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
        )
        run("sh", "-c", commit, cwd=checkout)
        wanted = f"git+file://{checkout}"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "-q", "--no-deps", wanted)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(checkout)

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"RAY_ADDRESS": "local"}
    result = json.loads(run(venv / "bin/shardsage", "demo", "--json", cwd=tmp_path, env=env))
    assert result["evaluate"]["test"]["accuracy"] > 0.8
    assert Path(result["evaluate"]["report"]).exists()
    assert (packages / "shardsage/py.typed").exists()
    assert list(
        packages.glob("shardsage/store/__pycache__/*.nbc")
    )  # this copy ran, and kept its compiled kernels
