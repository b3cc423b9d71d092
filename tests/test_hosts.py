"""Three hosts that share no disk, with everything on a real S3 server."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import shardsage
import yaml
from shardsage.cluster.runtime import private_settings

from tests.graphs import vectors

ROOT = Path(__file__).parent.parent
PATH = f"{Path(sys.executable).parent}:{ROOT}/.venv/seaweedfs/bin:{os.environ['PATH']}"
SECRET = "not-a-real-secret"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("CI") and not shutil.which("weed", path=PATH), reason="needs SeaweedFS"
    ),
]

SESSION = """
set -e
python -c "import s3fs; s3fs.S3FileSystem().put(['../nodes.parquet', '../edges.parquet'], 'graphs/')"
! ray job submit --working-dir . -- python train.py job.yaml --set workdir=out
! ray job submit --working-dir . -- python train.py job.yaml --set workdir=$ROOT/disk/out
ray job submit --working-dir . -- python train.py job.yaml --json
ray job submit --working-dir . -- python embed.py job.yaml --run-id 2027-01-02
python -c "import s3fs; s3fs.S3FileSystem().get('graphs/out', '../fetched', recursive=True)"
"""


def test_three_hosts_give_the_embeddings_of_one(tmp_path, job, inline):
    upload = tmp_path / "upload"
    upload.mkdir()
    on_s3 = job | {"workdir": "s3://graphs/out", "train": job["train"] | {"workers": 3}}
    (upload / "job.yaml").write_text(yaml.safe_dump(on_s3).replace(str(tmp_path), "s3://graphs"))
    for name in ("train.py", "embed.py"):
        shutil.copy(ROOT / "jobs" / name, upload)
    with tempfile.TemporaryDirectory(prefix="ss-") as folder:
        env = os.environ | private_settings(folder) | {"PATH": PATH, "ROOT": folder}
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # it would keep Ray on loopback
        env |= {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        env |= {"AWS_ENDPOINT_URL": "http://10.77.0.1:8333", "AWS_DEFAULT_REGION": "us-east-1"}
        isolated = ["unshare", "-rnmpf", "--mount-proc", "--kill-child", "bash", str(ROOT / "tests/hosts.sh")]
        result = subprocess.run(
            [*isolated, "bash", "-c", SESSION], cwd=upload, env=env, capture_output=True, text=True, timeout=900
        )
        logs = "".join(path.read_text()[-1500:] for path in Path(folder).glob("*.log"))
    assert result.returncode == 0, result.stdout + result.stderr + logs
    assert "which Ray deletes" in result.stdout
    assert "10.77.0.12, 10.77.0.13 cannot reach the workdir" in result.stdout
    assert json.loads(re.search(r'^\{"ingest".*', result.stdout, re.MULTILINE)[0])["train"]["workers"] == 3

    fetched = {"workdir": str(tmp_path / "fetched")}
    assert SECRET not in result.stdout + "".join(
        path.read_text() for path in tmp_path.glob("fetched/**/*.json")
    )
    shardsage.embed(job, model=fetched["workdir"])
    np.testing.assert_allclose(vectors(fetched), vectors(job), atol=1e-5)
    alone = job | {"workdir": str(tmp_path / "alone")}  # trained on one host, too
    shardsage.run(alone)
    np.testing.assert_allclose(vectors(fetched), vectors(alone), atol=1e-3)
