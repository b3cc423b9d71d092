"""PinSage's neighbourhoods: the nodes that short random walks from a node visit most (Ying et al., 2018).

All walkers of a run of nodes take each step together through the Reader, so walks cross shards freely.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.sampling.batch import EdgeSet
from shardsage.store import draws, ids
from shardsage.store.cache import Store
from shardsage.store.csr import CSR, offsets_of, running_sums
from shardsage.store.hashing import draw, hashed, mix, salt, unit
from shardsage.store.native import Array, below, kernel
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, adjacency_columns

_WALKERS = 1 << 16  # at a time
HARD_RANKS = (2_000, 5_000)  # the paper's, for two billion items
_HARD_KEPT = 32


@dataclass(frozen=True)
class Walks:
    count: int
    length: int  # steps at most
    restart: float  # the chance to end at each counted node
    seed: int


def most_visited(reader: Reader, edges: Adjacency, nodes: Array, walks: Walks, counted: range, top: int) -> CSR:
    """For each node, the `top` other nodes of the `counted` parts by visits, which are their weights."""
    keys, first_step = reader.gather(reader.keys, nodes), partial(reader.step, edges)
    return _most_visited(reader, edges, nodes, keys, first_step, walks, counted, top)


def most_visited_from(
    reader: Reader, edges: Adjacency, key: Array, own: CSR, walks: Walks, counted: range, top: int
) -> CSR:
    """The same for one node that is in no store, from its key and its list."""
    sums = running_sums(own.offsets, own.kernel_weights) if edges.weighted else own.offsets
    offsets, neighbors, sum_bases = np.array([[array.ctypes.data] for array in (own.offsets, own.nodes, sums)])

    def first_step(walkers: Array, bits: Array) -> Array:
        return draws.step(offsets, neighbors, sum_bases[: int(edges.weighted)], np.zeros_like(walkers), bits)

    return _most_visited(reader, edges, np.array([ids.MISSING]), key, first_step, walks, counted, top)


def _most_visited(
    reader: Reader,
    edges: Adjacency,
    nodes: Array,
    keys: Array,
    first_step: Callable[[Array, Array], Array],
    walks: Walks,
    counted: range,
    top: int,
) -> CSR:
    streams = hashed(keys, salt(walks.seed, "neighborhood"))
    here, owners, bits = _start(nodes, streams, walks.count)
    visits, filled = (
        np.empty((len(nodes), walks.count * walks.length), np.int64),
        np.zeros(len(nodes), np.int64),
    )
    for step in range(walks.length):
        here = np.array(reader.step(edges, here, bits) if step else first_step(here, bits))
        alive = _arrive(here, owners, bits, nodes, *ids.bounds_of(counted), walks.restart, visits, filled)
        here, owners, bits = here[:alive], owners[:alive], bits[:alive]
    return CSR(*_rank(visits, filled, top))


@kernel
def _start(nodes: Array, streams: Array, count: int) -> tuple[Array, Array, Array]:
    here, owners = np.empty(len(nodes) * count, np.int64), np.empty(len(nodes) * count, np.int64)
    bits = np.empty(len(here), np.uint64)
    for i in range(len(nodes)):
        for j in range(count):
            here[i * count + j], owners[i * count + j], bits[i * count + j] = nodes[i], i, draw(streams[i], j)
    return here, owners, bits


@kernel
def _arrive(
    here: Array,
    owners: Array,
    bits: Array,
    starts: Array,
    first: int,
    stop: int,
    restart: float,
    visits: Array,
    filled: Array,
) -> int:
    """Note each visit, and move the walkers that go on to the front, with fresh bits. Returns their number."""
    alive = 0
    for i in range(len(here)):
        node, owner, coin = here[i], owners[i], draw(bits[i], 0)
        counts = (first <= node) & (node < stop)
        # Written always and kept sometimes: a branch on a coin toss is mispredicted half the time.
        visits[owner, filled[owner]] = node
        filled[owner] += counts & (node != starts[owner])
        here[alive], owners[alive], bits[alive] = node, owner, draw(bits[i], 1)
        alive += (node != ids.MISSING) & ~(counts & (unit(coin) < restart))
    return alive


@kernel
def _rank(visits: Array, filled: Array, top: int) -> tuple[Array, Array, Array]:
    """The `top` most frequent of each row's first `filled` values; of equals, the one that came first."""
    width = visits.shape[1]
    offsets = np.zeros(len(visits) + 1, np.int64)
    nodes, weights = (
        np.empty(len(visits) * min(top, width), np.int64),
        np.empty(len(visits) * min(top, width), np.float32),
    )
    slots, places = np.empty(4 * width + 1, np.int32), np.empty(width + 2, np.int64)
    distinct, counts = np.empty(width, np.int64), np.empty(width, np.int64)
    for i in range(len(visits)):
        size, found, most = 4 * filled[i] + 1, 0, 0
        for slot in range(size):
            slots[slot] = -1
        for j in range(filled[i]):
            slot = below(mix(np.uint64(visits[i, j])), size)
            while slots[slot] >= 0 and distinct[slots[slot]] != visits[i, j]:
                slot = slot + 1 if slot + 1 < size else 0
            if slots[slot] < 0:
                slots[slot], distinct[found], counts[found] = found, visits[i, j], 0
                found += 1
            counts[slots[slot]] += 1
            most = max(most, counts[slots[slot]])
        for j in range(most + 2):  # a counting sort, highest first
            places[j] = 0
        for j in range(found):
            places[most - counts[j] + 1] += 1
        for j in range(most):
            places[j + 1] += places[j]
        for j in range(found):
            place = places[most - counts[j]]
            places[most - counts[j]] += 1
            if place < top:
                nodes[offsets[i] + place], weights[offsets[i] + place] = distinct[j], counts[j]
        offsets[i + 1] = offsets[i] + min(found, top)
    return offsets, nodes[: offsets[-1]], weights[: offsets[-1]]


def _runs(reader: Reader, part: int, walks: Walks) -> Iterator[Array]:
    nodes = reader.layout.numbers(part)
    size = max(1, _WALKERS * reader.threads**2 // walks.count)  # a call to an actor is worth more walkers
    return (nodes[start : start + size] for start in range(0, max(1, len(nodes)), size))


def _joined(pieces: list[CSR], weighted: bool) -> CSR:
    counts, nodes, weights = zip(*((p.counts, p.nodes, p.kernel_weights) for p in pieces), strict=True)
    return CSR(
        offsets_of(np.concatenate(counts)), np.concatenate(nodes), np.concatenate(weights) if weighted else None
    )


def neighborhoods(
    store: Store, edges: Adjacency, walks: Walks, counted: range, top: int, *, weighted: bool
) -> Adjacency:
    """Computed once for a graph, and read by every epoch and by inference like any other lists."""
    build = partial(_neighborhoods, edges, walks, counted, top, weighted)
    return Adjacency(store.cached("neighborhoods", build).table, edges.keys, weighted)


def _neighborhoods(
    edges: Adjacency, walks: Walks, counted: range, top: int, weighted: bool, reader: Reader, part: int
) -> dict[str, pa.Array]:
    pieces = [most_visited(reader, edges, nodes, walks, counted, top) for nodes in _runs(reader, part, walks)]
    return adjacency_columns(_joined(pieces, weighted))


def hard_negatives(
    store: Store, edges: Adjacency, seen: Adjacency, query_type: str, item_type: str, seed: int
) -> Adjacency:
    """Unseen items that are somewhat near each query: a band of ranks by personalised PageRank.

    Walks with restart estimate the ranks. The band starts at 0.5% of a catalogue too small for the paper's.
    """
    first = int(np.clip(store.snapshot.node_type(item_type).count // 200, 2, HARD_RANKS[0]))
    band = first, first * HARD_RANKS[1] // HARD_RANKS[0]
    walks, layout = Walks(max(200, 2 * band[1]), 8, 0.25, seed), store.layout
    build = partial(_hard_negatives, edges, seen, walks, layout.parts_of(item_type), band)
    return Adjacency(store.cached("hard-negatives", build, layout.parts_of(query_type)).table, edges.keys)


def _hard_negatives(
    edges: Adjacency,
    seen: Adjacency,
    walks: Walks,
    items: range,
    band: tuple[int, int],
    reader: Reader,
    part: int,
) -> dict[str, pa.Array]:
    pieces, stride = [], -(-(band[1] - band[0]) // _HARD_KEPT)
    for nodes in _runs(reader, part, walks):
        ranked, known = most_visited(reader, edges, nodes, walks, items, band[1]), reader.sample(seen, nodes)
        ranks = np.arange(len(ranked.nodes)) - np.repeat(ranked.offsets[:-1], ranked.counts)
        kept = ranked.where((ranks >= band[0]) & (ranks % stride == 0))
        pieces.append(
            kept.where(~EdgeSet(nodes[known.targets], known.nodes).has(nodes[kept.targets], kept.nodes))
        )
    return adjacency_columns(_joined(pieces, False))
