"""How trainers average their gradients: DDP, through shared memory where a few share a host."""

import os
import shutil
import uuid
from io import FileIO
from itertools import permutations
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from shardsage.train.process_group import ProcessGroup

_MAX_SHARING = 4  # each reads all the others' gradients, so beyond this a ring is cheaper


def data_parallel(module: nn.Module, process_group: ProcessGroup) -> nn.Module:
    if process_group.size == 1:
        return module
    # DDP would overwrite each trainer's id vectors with the first one's.
    owned = [name for name, _ in module.named_buffers() if name.startswith("network.ids.")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, owned)
    wrapped = DistributedDataParallel(
        module, gradient_as_bucket_view=True, bucket_cap_mb=64, forward_sync_buffers=False
    )
    if (
        process_group.size <= _MAX_SHARING
        and next(module.parameters()).is_cpu
        and (all_reduce := _shared_all_reduce(process_group, sum(p.numel() for p in module.parameters())))
    ):
        wrapped.register_comm_hook(all_reduce, _SharedAllReduce.average)
    return wrapped


def _shared_all_reduce(process_group: ProcessGroup, values: int) -> "_SharedAllReduce | None":
    """If all trainers see the same shared memory."""
    folder = Path("/dev/shm", f"shardsage-{process_group.gather(uuid.uuid4().hex)[0]}")
    try:
        if process_group.rank == 0:
            try:
                _SharedAllReduce.create(folder, process_group.size, values)
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)
        distributed.barrier()
        if not all(process_group.gather(folder.exists())):
            return None
        all_reduce = _SharedAllReduce(folder, process_group, values)
        distributed.barrier()
        return all_reduce
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _SharedAllReduce:
    """Each trainer posts its gradients, tells the others through a pipe, and adds up everyone's.

    Loopback TCP costs a tenth of a step, and Gloo's barrier alone a twentieth.
    """

    @staticmethod
    def create(folder: Path, trainers: int, values: int) -> None:
        folder.mkdir(0o700)
        # A full /dev/shm fails here, and not with a bus error later.
        (folder / "slots").write_bytes(bytes(4 * 2 * trainers * values))
        for sender, receiver in permutations(range(trainers), 2):
            os.mkfifo(folder / f"{sender}-{receiver}")

    def __init__(self, folder: Path, process_group: ProcessGroup, values: int) -> None:
        self._process_group, self._turn = process_group, 0
        slots = torch.from_file(str(folder / "slots"), shared=True, size=2 * process_group.size * values)
        self._slots = slots.view(2, process_group.size, values)
        others = [rank for rank in range(process_group.size) if rank != process_group.rank]
        self._sending = [FileIO(folder / f"{process_group.rank}-{other}", "r+") for other in others]
        self._receiving = [FileIO(folder / f"{other}-{process_group.rank}", "r+") for other in others]

    def average(self, bucket: distributed.GradBucket) -> Future[Tensor]:
        gradients = bucket.buffer()
        # Turns alternate between two sets of slots, so nobody overwrites what a slower trainer still reads.
        slots = self._slots[self._turn % 2, :, : len(gradients)]
        self._turn += 1
        torch.div(gradients, self._process_group.size, out=slots[self._process_group.rank])
        for pipe in self._sending:
            pipe.write(b".")
        for pipe in self._receiving:
            pipe.read(1)  # if that trainer has died, the driver ends this one
        torch.add(slots[0], slots[1], out=gradients)
        for other in slots[2:]:
            gradients += other
        done: Future[Tensor] = Future()
        done.set_result(gradients)
        return done
