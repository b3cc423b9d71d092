"""What runs in each trainer process: join the process group, run the loop, send word to the driver."""

import json
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta

import psutil
import ray
import torch
from torch import distributed

from shardsage.cluster.mailbox import Mailbox
from shardsage.cluster.reader import Reader
from shardsage.errors import JobError, RunError
from shardsage.train.loop import Throughput, Trainer
from shardsage.train.plan import Plan

_JOIN_SECONDS = 300


class _Rendezvous(distributed.Store):
    """Where trainers swap addresses. Torch's own store listens on every interface and asks DNS for names."""

    def __init__(self, mailbox: Mailbox, attempt: str) -> None:
        super().__init__()
        self._mailbox, self._attempt = mailbox, attempt

    def set(self, key: str, value: str | bytes) -> None:
        self._mailbox.put(f"{self._attempt}/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + _JOIN_SECONDS
        while (value := self._mailbox.get(f"{self._attempt}/{key}")) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"A trainer did not join within {_JOIN_SECONDS} seconds.")
            time.sleep(0.01)
        return value

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _interface() -> str:
    """The network interface that Ray uses on this host."""
    address = ray.util.get_node_ip_address()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == address for e in entries)), "")


def _join(mailbox: Mailbox, size: int) -> int:
    """Form the process group of Ray Train's workers. Returns this one's rank."""
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero

    rank = get_context().get_world_rank()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface())
    store = _Rendezvous(mailbox, broadcast_from_rank_zero(uuid.uuid4().hex))
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return rank


def work(plan: Plan, reader: Reader, mailbox: Mailbox, size: int, threads: int) -> None:
    if any(mailbox.get(kind.__name__) for kind in (JobError, RunError)):
        return  # trainers restart after any failure, but these would only happen again
    rank = _join(mailbox, size) if size > 1 else 0

    def report(throughput: Throughput) -> None:
        if rank == 0:
            mailbox.put("throughput", json.dumps(asdict(throughput)).encode())

    torch.set_num_threads(threads)
    try:
        report(Trainer(plan, reader).run(report))
    except (JobError, RunError) as error:
        mailbox.put(type(error).__name__, str(error).encode())
        raise
    finally:
        torch.set_num_threads(1)  # the process may go on to tasks that have one CPU
    if size > 1:
        distributed.destroy_process_group()
