"""Copies of the rows that are read most, for hosts that cannot hold all of each other's shards.

A node's row is read about as often as the node stands in a list, so a few rows serve many of the reads. Lists
are not copied in part: one that is read twice as often is also twice as long.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.store import ids, routing
from shardsage.store.cache import Artifact, Store
from shardsage.store.csr import CSR, group_order
from shardsage.store.edges import StoredEdges
from shardsage.store.files import Table, as_numpy, ragged
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column, Copies

Draw = Callable[[Reader, Array], CSR]

_COUNTED_PER_NODE = 8  # list entries
_CUT_SAMPLE = 1 << 18
_TRIAL_NODES = 1024


@dataclass(frozen=True)
class _Choice:
    """The nodes with more `reads` than the `cut`."""

    reads: Artifact
    cut: float
    share: float  # of all nodes

    def in_part(self, part: int) -> Array:
        return as_numpy(self.reads.table.read(part)["reads"]) > self.cut

    def among(self, reader: Reader, nodes: Array) -> Array:
        return reader.gather(self.reads.column("reads"), nodes) > self.cut


def copy_most_read(store: Store, tables: Sequence[Table], reduced: Draw | None = None) -> None:
    """Later readers have copies from these tables, which have a row for each node, in place of any others.

    If the rows serve only to reduce one list for each node, `reduced` draws those lists. Rows are then copied
    only where sending each once to each host takes less than the sums that it saves.
    """
    store.replicas.copies = None
    if not (share := store.replicas.share_of(tables)):
        return
    choice = _choose(store, share)
    if not choice.share or (reduced and not _saves_sums(store.reader(), choice, reduced)):
        return
    index = store.cached("copy-index", partial(_index, choice)).column("word")
    rows = [store.cached("copy", partial(_copy, choice, table), table.parts).table for table in tables]
    store.replicas.copies = Copies(index, tuple(zip(tables, rows, strict=True)))


def _choose(store: Store, share: float) -> _Choice:
    snapshot = store.snapshot
    relations = [relation for relation in snapshot.manifest.relations if relation.messages]
    rate = _COUNTED_PER_NODE * snapshot.node_count / max(1, sum(relation.entries for relation in relations))
    edges = [StoredEdges.of(snapshot, relation.name) for relation in relations]
    entries = store.cached("entries", partial(_entries, edges, rate))
    reads = store.cached("reads", partial(_reads, entries.table))
    drawn = store.reader().gather(reads.column("reads"), reads.sample(_CUT_SAMPLE, salt("reads")))
    wanted = share * len(drawn)
    if len(drawn) < len(reads):  # the share is a limit, which the sample's error must not break
        wanted = max(0, wanted - 4 * math.sqrt(wanted))
    cut = max(1.0, float(np.append(np.sort(drawn)[::-1], 0)[int(wanted)]))
    return _Choice(reads, cut, float(np.mean(drawn > cut)))


def _entries(edges: list[StoredEdges], rate: float, reader: Reader, part: int) -> dict[str, pa.Array]:
    """A sample of the part's list entries, as a list for each part that they lead to."""
    rng, drawn = np.random.default_rng(part), [np.empty(0, np.int64)]
    for batch in (batch for stored in edges if (batch := stored.batch(part)) is not None):
        nodes = as_numpy(batch["neighbors"])
        drawn.append(nodes if rate >= 1 else nodes[rng.integers(len(nodes), size=int(rate * len(nodes)))])
    order, offsets = group_order(ids.parts_of(nodes := np.concatenate(drawn)), len(reader.layout.parts))
    return {"neighbors": ragged(offsets, nodes[order]), "key": pa.array(np.zeros(len(offsets) - 1, np.uint64))}


def _reads(entries: Table, reader: Reader, part: int) -> dict[str, pa.Array]:
    """How often each node stands among them, and a fraction that breaks ties."""
    keys, parts = as_numpy(reader.layout.nodes.read(part)["key"]), np.array(entries.parts)
    lists = reader.sample(
        Adjacency(entries, Column(entries, "key")), ids.numbers(parts, np.full_like(parts, part))
    )
    counts = np.bincount(ids.rows_of(lists.nodes), minlength=len(keys))
    return {"reads": pa.array((counts + uniform(keys, salt("reads"))).astype(np.float32))}


def _saves_sums(reader: Reader, choice: _Choice, draw: Draw) -> bool:
    """By a trial. A host sends a sum for each other host's node whose list has one of its rows."""
    lists = draw(reader, targets := choice.reads.sample(_TRIAL_NODES, salt("trial")))
    hosts, by_part = np.unique([reader.host_of(part) for part in reader.layout.parts], return_inverse=True)
    senders, receivers = by_part[ids.parts_of(lists.nodes)], by_part[ids.parts_of(targets)][lists.targets]
    sums, far = lists.targets * len(hosts) + senders, senders != receivers
    saved = len(np.unique(sums[far])) - len(np.unique(sums[far & ~choice.among(reader, lists.nodes)]))
    return saved / len(targets) > choice.share * (len(hosts) - 1)


def _index(choice: _Choice, _: Reader, part: int) -> dict[str, pa.Array]:
    return {"word": pa.array(routing.build_index(choice.in_part(part)))}


def _copy(choice: _Choice, table: Table, _: Reader, part: int) -> dict[str, pa.Array]:
    rows = table.read(part)
    return {name: rows[name].filter(choice.in_part(part)) for name in rows.schema.names}
