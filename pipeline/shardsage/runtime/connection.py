"""Join the Ray that is running, or start a private one that stays on this machine."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import RayError

from shardsage import progress
from shardsage.errors import RunError
from shardsage.runtime import discovery
from shardsage.runtime.environment import with_variables
from shardsage.runtime.threads import SHORT_SPIN

WORKER_ENV = SHORT_SPIN | {
    "NPY_DISABLE_CPU_FEATURES": "X86_V4",  # on Zen 4, NumPy sorts six times as fast without AVX-512
    # glibc would hand each large tensor back to the kernel and fault it in again on the next step.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # activations on huge pages
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_TOP_PAD_": str(1 << 24),
}
_JOINING_SECONDS = 20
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
    address = discovery.running_address()
    with _joined(address) if address else _private():
        yield


@contextmanager
def _session(**options: Any) -> Iterator[None]:
    verbose = os.environ.get("SHARDSAGE_RAY_LOGS", "0") != "0"
    with ExitStack() as stack:
        # Even without `log_to_driver`, Ray prints a paragraph on standard output for each worker that dies.
        stack.enter_context(_attributes(ray._private.worker, _worker_logs_enabled=verbose))
        stack.callback(_with_own_sigterm, ray.shutdown)
        level = logging.INFO if verbose else logging.ERROR
        _with_own_sigterm(lambda: ray.init(logging_level=level, log_to_driver=verbose, **options))
        yield


def _with_own_sigterm(call: Callable[[], Any]) -> None:
    """Ray puts in a handler of its own, which prints a native stack as if the process had crashed."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        call()
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    shown = address.rpartition("@")[2]
    progress.say(f"Joining Ray at {shown}")
    with ExitStack() as stack:
        try:
            if address != "auto" and "://" not in address and not discovery.answers(address, _JOINING_SECONDS):
                raise ConnectionError("nothing answers there")  # which Ray takes minutes to admit
            stack.enter_context(_session(address=address))
        except (ConnectionError, ImportError, RayError, RuntimeError, ValueError) as error:
            raise RunError(
                f"Cannot join Ray at {shown}: {str(error).strip().partition(chr(10))[0].rstrip('.')}. "
                "Set RAY_ADDRESS to the head's host:port, or to `local` to run on this machine."
            ) from None
        yield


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
        "RAY_worker_niceness": "0",  # at Ray's 15, workers starve beside any other program
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": f"{folder}/token",
    }


@contextmanager
def _private() -> Iterator[None]:
    progress.say("Starting a private Ray on this machine")
    workers_env = WORKER_ENV | {"HOME": os.path.expanduser("~")}  # where the user's credentials are
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ss-", ignore_cleanup_errors=True))
        settings = private_settings(folder)
        heads_home = {"HOME": settings.pop("HOME")}
        stack.enter_context(with_variables(settings))
        # `ray.init` has no option for the next three. Ray read this variable when it was imported,
        stack.enter_context(_attributes(ray_constants, ENABLE_RAY_CLUSTER=False))
        # it keeps the first token that it finds,
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        # and it takes two seconds to start a dashboard's server and an autoscaler, which have no work here.
        with _attributes(Node, start_api_server=_nothing, start_monitor=_nothing), with_variables(heads_home):
            stack.enter_context(
                _session(
                    address="local",
                    include_dashboard=False,
                    runtime_env={"env_vars": workers_env},
                    _temp_dir=folder,
                    _system_config=_PRIVATE_CONFIG,
                )
            )
        yield


def _nothing(*arguments: Any, **options: Any) -> None:
    pass


@contextmanager
def _attributes(owner: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
