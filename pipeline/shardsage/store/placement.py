"""Which host owns which shard, and tasks that run beside theirs."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shardsage.runtime.executor import Executor
from shardsage.runtime.hosts import current_host_id
from shardsage.store.actors import CORES_PER_ACTOR, Owner, ShardActor
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Layout, Snapshot

# One process has gone through such a store before Ray has started.
_SMALL_NODES = 100_000
_SMALL_EDGES = 500_000
_SMALL_BYTES = 32 << 20


def fits_one_process(snapshot: Snapshot) -> bool:
    stored = sum(file.bytes for file in snapshot.manifest.files.values())
    return (
        snapshot.node_count <= _SMALL_NODES and snapshot.edge_count <= _SMALL_EDGES and stored <= _SMALL_BYTES
    )


def open_reader(executor: Executor, layout: Layout, *, mirrored: bool = False) -> Reader:
    """With `mirrored`, each of the executor's hosts has all shards."""
    if not executor.ray:
        return Reader(layout, tuple(Owner(host, None) for host in owning_hosts(executor, layout)), False, None)
    mirrors = frozenset(host.id for host in executor.hosts if mirrored)
    hosts, wave, here = owning_hosts(executor, layout), uuid.uuid4().hex, current_host_id()
    if here in mirrors or (not executor.remote and all(host.id == here for host in executor.hosts)):
        return Reader(layout, tuple(Owner(host, None) for host in hosts), False, wave)
    by_shard = np.array(hosts)[np.arange(layout.shards) % len(hosts)]
    owners = tuple(
        Owner(host, executor.ray.actor(ShardActor, host, (by_shard == host).tobytes(), number))
        for number, host in enumerate(hosts)
    )
    return Reader(layout, owners, executor.remote, wave, mirrors)


def owning_hosts(executor: Executor, layout: Layout) -> list[str]:
    """Shard s belongs to hosts[s % len(hosts)]. A host stands there once for each actor that it would run."""
    most = max(host.cpus for host in executor.hosts)
    hosts = [h.id for used in range(0, most, CORES_PER_ACTOR) for h in executor.hosts if used < h.cpus]
    return hosts[: layout.shards]


def map_parts[R](
    executor: Executor, label: str, function: Callable[[Reader, int], R], layout: Layout, parts: Sequence[int]
) -> list[R]:
    """`map_with` a reader that has no copies."""
    return map_with(open_reader(executor, layout), executor, label, function, parts)


def map_with[R](
    reader: Reader,
    executor: Executor,
    label: str,
    function: Callable[[Reader, int], R],
    parts: Sequence[int],
    *,
    gpu: bool = False,
) -> list[R]:
    """Run `function(reader, part)` for each part, on the host that owns it."""
    return executor.map(label, partial(function, reader), parts, list(map(reader.host_of, parts)), gpu=gpu)
