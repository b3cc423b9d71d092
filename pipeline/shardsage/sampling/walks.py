"""Pairs of nodes that are near each other on a random walk, and negatives to contrast them with."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.store import ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.hashing import hashed, salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency

NEGATIVE_POWER = 0.75


def walk(reader: Reader, edges: Adjacency, starts: Array, walkers: Array, length: int) -> Array:
    """Where each walker is after 1 to `length` steps, a random number of them. A dead end stops it early.

    `walkers` holds 64 random bits each. All walkers take a step together, so a walk crosses shards freely.
    """
    steps = 1 + (uniform(walkers, salt("length")) * length).astype(np.int64)
    here = starts.copy()
    for step in range(length):
        moving = np.flatnonzero(steps > step)
        there = reader.step(edges, here[moving], hashed(walkers[moving], salt("step", step)))
        # A walk that ends where it began would pair a node with itself, so it stops a step short.
        stays = (there == ids.MISSING) | (there == starts[moving]) & (steps[moving] == step + 1)
        here[moving] = np.where(stays, here[moving], there)
    return here


@dataclass(frozen=True)
class Connected:
    """The nodes that have a neighbour. Each part keeps its own running total of degree^power."""

    nodes: Artifact
    totals: Array  # float64 [parts + 1]: the running total before each part

    @staticmethod
    def find(
        store: Store, edges: Adjacency, parts: range | None = None, power: float = NEGATIVE_POWER
    ) -> "Connected":
        nodes = store.cached("connected", partial(_connected, edges, power), parts)
        rows, totals = np.array(nodes.rows), np.zeros(len(nodes.rows) + 1)
        filled = np.flatnonzero(rows)
        last_rows = ids.numbers(filled + nodes.table.parts.start, rows[filled] - 1)
        totals[filled + 1] = store.reader().gather(nodes.column("cumulative"), last_rows)
        return Connected(nodes, np.cumsum(totals))

    def chances(self, degrees: Array, power: float = NEGATIVE_POWER) -> Array:
        """Of one draw, for nodes with these degrees."""
        return _weights(degrees, power) / self.totals[-1]

    def draw(self, reader: Reader, count: int, rng_key: np.uint64) -> Array:
        """Nodes drawn with probability ∝ degree^power: first the part, then the row at its owner."""
        values = np.floor(uniform(np.arange(count), rng_key) * self.totals[-1])
        index = np.searchsorted(self.totals, values, side="right") - 1
        parts = index + self.nodes.table.parts.start
        rows = reader.locate(self.nodes.column("cumulative"), parts, values - self.totals[index])
        return reader.gather(self.nodes.column("node"), rows)


def _connected(edges: Adjacency, power: float, reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.numbers(part)
    degrees = reader.degrees(edges, nodes)
    weights = _weights(degrees[degrees > 0], power)
    return {"node": pa.array(nodes[degrees > 0]), "cumulative": pa.array(np.cumsum(weights))}


def _weights(degrees: Array, power: float) -> Array:
    """Whole numbers add up exactly, so a draw does not depend on where the shards are cut."""
    return np.round(256 * degrees.astype(np.float64) ** power)
