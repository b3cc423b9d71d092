import os

import pytest
import shardsage
import torch
from hypothesis import HealthCheck, settings

from tests import graphs

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)
torch.jit.script = lambda scripted: scripted  # gone from torch, but PyG 2.8 calls it on import
os.environ["RAY_ADDRESS"] = "local"  # never a Ray that the developer has running


@pytest.fixture(scope="module")
def private_ray():
    """One Ray for a module's tests."""
    with shardsage.connect():
        yield


@pytest.fixture
def tables():
    return graphs.random_tables()


@pytest.fixture
def job(tmp_path, tables):
    return graphs.make_job(tmp_path, *tables)
