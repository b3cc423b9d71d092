"""Which host owns which shard, and tasks that run beside theirs."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from shardsage.runtime.executor import Executor
from shardsage.runtime.hosts import current_host_id
from shardsage.store.actors import CORES_PER_ACTOR, Owner, ShardActor
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Layout, Snapshot

R = TypeVar("R")

# One process has gone through such a store before Ray has started.
_SMALL_NODES = 100_000
_SMALL_EDGES = 500_000
_SMALL_BYTES = 32 << 20


def fits_one_process(snapshot: Snapshot) -> bool:
    stored = sum(file.bytes for file in snapshot.manifest.files.values())
    return (
        snapshot.node_count <= _SMALL_NODES and snapshot.edge_count <= _SMALL_EDGES and stored <= _SMALL_BYTES
    )


def open_reader(executor: Executor, layout: Layout) -> Reader:
    wave = uuid.uuid4().hex if executor.ray else None
    return Reader(layout, _owners(executor, layout.shards), executor.remote, wave)


def map_parts(
    executor: Executor,
    label: str,
    function: Callable[[Reader, int], R],
    layout: Layout,
    parts: Sequence[int],
    *,
    gpu: bool = False,
) -> list[R]:
    """Run `function(reader, part)` for each part, on the host that owns it."""
    reader = open_reader(executor, layout)
    return executor.map(label, partial(function, reader), parts, list(map(reader.host_of, parts)), gpu=gpu)


def _owners(executor: Executor, shards: int) -> tuple[Owner, ...]:
    """Shard s belongs to owners[s % len(owners)]. They have actors only if some reader cannot map them."""
    most = max(host.cpus for host in executor.hosts)
    hosts = [h.id for used in range(0, most, CORES_PER_ACTOR) for h in executor.hosts if used < h.cpus][:shards]
    if not executor.ray or (not executor.remote and set(hosts) == {current_host_id()}):
        return tuple(Owner(host, None) for host in hosts)
    owner_of = np.arange(shards) % len(hosts)
    return tuple(
        Owner(host, executor.ray.actor(ShardActor, host, (owner_of == i).tobytes(), threads=CORES_PER_ACTOR))
        for i, host in enumerate(hosts)
    )
