"""A 64-bit hash of all that a node's embedding is computed from: the Weisfeiler–Lehman colouring.

A node whose fingerprint is what it was last night has last night's vector, whatever else has changed. So no
earlier graph has to be kept, and added, changed and deleted nodes and edges need no cases of their own.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from shardsage import storage
from shardsage.infer.passes import Inference
from shardsage.sampling.block import Hop
from shardsage.storage.workdir import Workdir
from shardsage.store.csr import NO_WEIGHTS
from shardsage.store.draws import ALL
from shardsage.store.files import Table, as_numpy
from shardsage.store.hashing import hashed, mix, salt
from shardsage.store.native import Array, kernel
from shardsage.store.reader import Reader
from shardsage.store.shard import Column


def table_of(workdir: Workdir, inputs: str, parts: range) -> Table:
    return Table(f"{workdir.fingerprints}/{inputs}", parts)


def take_fingerprints(inference: Inference, inputs: str) -> Table:
    """Stored for the run with these inputs."""
    store, hops = inference.store, inference.hops
    tables = [store.table(f"fingerprints-{depth}", inputs) for depth in range(len(hops))]
    tables.append(table_of(store.workdir, inputs, store.layout.parts))
    if store.holds(tables[-1]):
        return tables[-1]
    times = hops[0].past.node_times if hops[0].past else None
    store.fill("fingerprints", tables[0], partial(_of_inputs, inference.inputs, times))
    for hop, before, after in zip(reversed(hops), tables, tables[1:], strict=False):
        store.fill("fingerprints", after, partial(_of_layer, hop, before))
        store.discard(before)
    return tables[-1]


def _of_inputs(inputs: Column, times: Column | None, reader: Reader, part: int) -> dict[str, pa.Array]:
    """A dated node's own prediction, which stands beside its embedding, also follows from its time."""
    keys = as_numpy(reader.layout.nodes.read(part)["key"])
    if times:
        keys = keys + hashed(as_numpy(times.table.read(part)[times.name]), salt("time"))
    return {"print": pa.array(_with_rows(keys, inputs.table.read(part)))}


def _with_rows(prints: Array, stored: pa.RecordBatch) -> Array:
    """Mixes in rows of inputs, which may be packed."""
    if "row" in stored.schema.names:
        rows = as_numpy(stored["row"])
        prints = _hash_rows(prints, rows, hashed(np.arange(rows.shape[1]), salt("fingerprint")))
    if "codes" in stored.schema.names:
        offsets, codes = (
            as_numpy(stored["codes"].offsets),
            hashed(as_numpy(stored["codes"]), salt("fingerprint")),
        )
        prints = _hash_lists(prints, offsets, ALL, codes, NO_WEIGHTS.view(np.uint32))
    return prints


def _of_layer(hop: Hop, before: Table, reader: Reader, part: int) -> dict[str, pa.Array]:
    """Over whole lists, of which a fixed draw is a function."""
    lists, own = hop.edges.whole_part(part), as_numpy(before.read(part)["print"])
    if hop.edges.most_runs and not hop.events:  # whose order, and so a draw, may follow times that are not here
        lists = block = hop.draw(reader, reader.layout.numbers(part))
        assert block.relations is not None and block.strata is not None
        turns = np.arange(len(block.nodes)) - block.offsets[block.targets] if hop.fanout < ALL else 0
        marks = hashed(turns << 20 | block.relations, salt("run")) + block.strata.view(np.uint32)
        theirs = hashed(reader.gather(Column(before, "print"), block.nodes) + marks, salt("event"))
    elif hop.events:
        events = hop.events.source.table.read(part)
        theirs = reader.gather(Column(before, "print"), as_numpy(events["source"]))
        now = storage.hash_of(hop.history.clock.ticks.tobytes()) if hop.history else repr(hop.events.now)
        theirs = _with_rows(hashed(theirs, salt(now)) + as_numpy(events["relation"]).astype(np.uint64), events)
        theirs = hashed(hashed(theirs, salt("time")) ^ as_numpy(events["time"]).view(np.uint64), salt("event"))
    else:
        theirs = reader.gather(Column(before, "print"), lists.nodes)
    weights = lists.kernel_weights.view(np.uint32)
    return {"print": pa.array(_hash_lists(own, lists.offsets, hop.edges.limit, theirs, weights))}


@kernel
def _hash_rows(keys: Array, rows: Array, factors: Array) -> Array:
    out = np.empty(len(keys), np.uint64)
    for i in range(len(keys)):
        total = np.uint64(0)
        for j in range(len(factors)):
            total += np.uint64(rows[i, j]) * factors[j]
        out[i] = mix(keys[i] ^ mix(total))
    return out


@kernel
def _hash_lists(own: Array, offsets: Array, limit: int, theirs: Array, weights: Array) -> Array:
    """The order of a list follows from its contents, so a sum is enough."""
    out = np.empty(len(own), np.uint64)
    for i in range(len(own)):
        total = np.uint64(0)
        for edge in range(offsets[i], offsets[i] + min(offsets[i + 1] - offsets[i], limit)):
            total += mix(theirs[edge] + np.uint64(weights[edge])) if len(weights) else theirs[edge]
        out[i] = mix(own[i] ^ mix(total + np.uint64(1)))
    return out
