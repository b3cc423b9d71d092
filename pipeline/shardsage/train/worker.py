"""What runs in each trainer process: join the process group, run the loop, report to the driver."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta

import psutil
import torch
from torch import distributed

from shardsage.nn.tensors import choose_device
from shardsage.runtime.hosts import current_address
from shardsage.runtime.mailbox import Mailbox
from shardsage.store.reader import Reader
from shardsage.train.loop import Throughput, Trainer
from shardsage.train.plan import Plan

_LONGEST_PAUSE = 0.2


class _Rendezvous(distributed.Store):
    """Where trainers swap addresses. Torch's own store listens on every interface and asks DNS for names."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self._mailbox = mailbox

    def set(self, key: str, value: str | bytes) -> None:
        self._mailbox.put(f"torch/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        """Waits without a limit, and more and more idly: the driver restarts trainers that all do nothing."""
        pause = 0.005
        while (value := self._mailbox.get(f"torch/{key}")) is None:
            time.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))
        return value

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._mailbox.get(f"torch/{key}") is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _interface() -> str:
    """The network interface that Ray uses on this host."""
    address = current_address()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == address for e in entries)), "")


@contextmanager
def _process_group(mailbox: Mailbox, rank: int, size: int, device: torch.device) -> Iterator[None]:
    if size == 1:
        yield
        return
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, _interface())
    store, backend = _Rendezvous(mailbox), "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def work(
    plan: Plan, reader: Reader, mailbox: Mailbox, rank: int, size: int, *, threads: int, gpu: bool
) -> None:
    def report(throughput: Throughput) -> None:
        if rank == 0:
            mailbox.put("throughput", json.dumps(asdict(throughput)).encode())

    device = choose_device(gpu)
    torch.set_num_threads(1 if device.type == "cuda" else threads)
    try:
        with _process_group(mailbox, rank, size, device):
            report(Trainer(plan, reader, device, threads).run(report))
    finally:
        torch.set_num_threads(1)  # the process goes on to tasks that have one CPU
