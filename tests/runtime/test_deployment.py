"""cluster.yaml and the KubeRay manifests, as far as they can be checked without a cloud."""

import json
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import ray
import typer
import yaml
from shardsage.cli import app

ROOT = Path(__file__).parents[2]


def test_cluster_yaml_fits_rays_schema_and_is_closed():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(
        config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    )
    assert config["provider"]["use_internal_ips"]
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())
    head, worker = config["head_start_ray_commands"][-1], config["worker_start_ray_commands"][-1]
    assert "--dashboard-host=127.0.0.1" in head
    assert head.startswith("RAY_AUTH_MODE=token") and worker.startswith("RAY_AUTH_MODE=token")
    assert version("ray") in config["docker"]["image"]
    head, *workers = config["available_node_types"].values()
    profiles = [kind["node_config"]["IamInstanceProfile"] for kind in workers]
    assert head["node_config"]["IamInstanceProfile"] not in profiles
    gpu_options = config["available_node_types"]["gpu"]["docker"]["worker_run_options"]
    assert "--env NVIDIA_VISIBLE_DEVICES=all" in gpu_options
    assert all((ROOT / path).exists() for path in config["file_mounts"].values() if path[0] != "~")


@pytest.mark.parametrize("name", ["train", "nightly"])
def test_kuberay_jobs_call_real_options_on_a_cluster_with_a_token(name):
    spec = yaml.safe_load((ROOT / f"jobs/kuberay/{name}.yaml").read_text())["spec"]
    spec = spec.get("jobTemplate", spec)
    verb, arguments = re.search(r"python jobs/(\w+)\.py ([^']*)", spec["entrypoint"]).groups()
    parsed = typer.main.get_command(app).commands[verb].make_context(verb, shlex.split(arguments))
    assert parsed.params["job"].endswith("job.yaml")
    assert spec["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert spec["rayClusterSpec"]["rayVersion"] == version("ray")
    for group in spec["rayClusterSpec"]["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        told = {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}}
        assert {"name": "SHARDSAGE_DISK_BYTES", "valueFrom": told} in container["env"]
