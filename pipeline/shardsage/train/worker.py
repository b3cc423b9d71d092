"""What runs in each Ray Train worker: join the process group, run the loop, send word to the driver."""

import json
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta

import psutil
import ray
import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero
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


def work(plan: Plan, reader: Reader, mailbox: Mailbox, threads: int) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    torch.set_num_threads(threads)
    if size > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface())
        store = _Rendezvous(mailbox, broadcast_from_rank_zero(uuid.uuid4().hex))
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)

    def report(throughput: Throughput) -> None:
        if rank == 0:
            mailbox.put("throughput", json.dumps(asdict(throughput)).encode())

    try:
        report(Trainer(plan, reader).run(report))
    except (JobError, RunError) as error:
        mailbox.put(type(error).__name__, str(error).encode())
        raise
    if size > 1:
        distributed.destroy_process_group()
