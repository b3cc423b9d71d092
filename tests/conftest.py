import pytest
import shardsage
import torch
from hypothesis import HealthCheck, settings
from shardsage.train import launch

from tests import graphs
from tests.inline import launch_inline, open_inline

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


@pytest.fixture
def inline(monkeypatch):
    """Run tasks and the training loop in this process."""
    monkeypatch.setattr("shardsage.session.open_cluster", open_inline)
    monkeypatch.setattr(launch, "launch", launch_inline)


@pytest.fixture(scope="module")
def private_ray():
    """One Ray for a module's tests, never one that the developer has running."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", "local")
        with shardsage.connect():
            yield


@pytest.fixture
def tables():
    return graphs.random_tables()


@pytest.fixture
def job(tmp_path, tables):
    return graphs.make_job(tmp_path, *tables)
