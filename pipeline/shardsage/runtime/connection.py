"""Join the Ray that is running, or start a private one that stays on this machine."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from shardsage import progress
from shardsage.runtime.discovery import running_address

WORKER_ENV = {
    "NPY_DISABLE_CPU_FEATURES": "X86_V4",  # on Zen 4, NumPy sorts six times as fast without AVX-512
    # glibc would hand each large tensor back to the kernel and fault it in again on the next step.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # activations on huge pages
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_TOP_PAD_": str(1 << 24),
}
_PRIVATE_CONFIG = {
    "enable_metrics_collection": False,  # nobody could scrape them
    "enable_worker_prestart": False,  # those workers would lack the environment above
    "prestart_worker_first_driver": False,
    "idle_worker_killing_time_threshold_ms": 600_000,  # a new one takes four seconds to load torch
}


@contextmanager
def connect() -> Iterator[None]:
    """Hold a connection to Ray. Verbs called inside the block share it, and so start Ray only once."""
    if ray.is_initialized():
        yield
        return
    address = running_address()
    with (
        mock.patch.object(ray._private.worker, "_worker_logs_enabled", _logging()["log_to_driver"]),
        _joined(address) if address else _private(),
    ):
        yield


def _logging() -> dict[str, Any]:
    wanted = os.environ.get("SHARDSAGE_RAY_LOGS", "0") != "0"
    return {"logging_level": logging.INFO if wanted else logging.ERROR, "log_to_driver": wanted}


@contextmanager
def _joined(address: str) -> Iterator[None]:
    progress.say(f"Joining Ray at {address.rpartition('@')[2]}")
    try:
        ray.init(address=address, **_logging())
        yield
    finally:
        ray.shutdown()


def private_settings(folder: str) -> dict[str, str]:
    """The environment of a Ray head that listens on loopback and contacts nothing else.

    By default a head finds its address by way of a public DNS server, and asks the cloud metadata
    addresses where it runs unless its HOME holds a bootstrap config.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    Path(folder, "token").write_text(secrets.token_hex(32))
    return {
        "HOME": folder,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": f"{folder}/token",
    }


@contextmanager
def _private() -> Iterator[None]:
    progress.say("Starting a private Ray on this machine")
    home = os.path.expanduser("~")
    with (
        tempfile.TemporaryDirectory(prefix="ss-", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, private_settings(folder)),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        # The dashboard's server and the autoscaler have no work here, and take two seconds to start.
        mock.patch.multiple(Node, start_api_server=mock.DEFAULT, start_monitor=mock.DEFAULT),
    ):
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": home, **WORKER_ENV}},  # workers need the user's credentials
                _temp_dir=folder,
                _system_config=_PRIVATE_CONFIG,
                **_logging(),
            )
            os.environ["HOME"] = home
            yield
        finally:
            ray.shutdown()
            AuthenticationTokenLoader.instance().reset_cache()
