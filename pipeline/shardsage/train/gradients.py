"""How trainers average their gradients: DDP, through shared memory where a few share a host."""

import os
import uuid
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from shardsage.train.team import Team

_MAX_SHARING = 4  # each reads all the others' gradients, so beyond this a ring is cheaper


def data_parallel(module: nn.Module, team: Team) -> nn.Module:
    if team.size == 1:
        return module
    wrapped = DistributedDataParallel(
        module, gradient_as_bucket_view=True, bucket_cap_mb=64, forward_sync_buffers=False
    )
    if (
        team.size <= _MAX_SHARING
        and next(module.parameters()).is_cpu
        and (slots := _shared_slots(team, sum(p.numel() for p in module.parameters()))) is not None
    ):
        wrapped.register_comm_hook(_Board(slots, team), _Board.average)
    return wrapped


def _shared_slots(team: Team, values: int) -> Tensor | None:
    """[2, trainers, values] in memory that all trainers see, if there is any."""
    path, count = Path("/dev/shm", f"shardsage-{team.gather(uuid.uuid4().hex)[0]}"), 2 * team.size * values
    try:
        if team.rank == 0:
            try:
                with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(bytes(4 * count))  # a full /dev/shm fails here, and not with a bus error later
            except OSError:
                path.unlink(missing_ok=True)
        distributed.barrier()
        if not all(team.gather(path.exists())):
            return None
        slots = torch.from_file(str(path), shared=True, size=count).view(2, team.size, values)
        distributed.barrier()
        return slots
    finally:
        path.unlink(missing_ok=True)


class _Board:
    """Each trainer posts its gradients and adds up everyone's. Loopback TCP costs a tenth of a step."""

    def __init__(self, slots: Tensor, team: Team) -> None:
        self._slots, self._team, self._turn = slots, team, 0

    def average(self, bucket: distributed.GradBucket) -> Future[Tensor]:
        gradients = bucket.buffer()
        # Turns alternate between two sets of slots, so nobody overwrites what a slower trainer still reads.
        slots = self._slots[self._turn % 2, :, : len(gradients)]
        self._turn += 1
        torch.div(gradients, self._team.size, out=slots[self._team.rank])
        distributed.barrier()
        torch.add(slots[0], slots[1], out=gradients)
        for other in slots[2:]:
            gradients += other
        done: Future[Tensor] = Future()
        done.set_result(gradients)
        return done


def summed_rows(team: Team, rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse gradient averaged over the trainers, each row once."""
    if team.size == 1:
        return rows, gradients
    touched, places = (
        torch.cat(everyones := team.gather(rows.cpu())).to(rows.device).unique(return_inverse=True)
    )
    total = gradients.new_zeros((len(touched), gradients.shape[1]))
    total[places.split([len(own) for own in everyones])[team.rank]] = gradients / team.size
    distributed.all_reduce(total)
    return touched, total
