"""From unordered (target, neighbour) pairs to one part's adjacency lists, with one sort of plain integers."""

from dataclasses import dataclass

import numpy as np

from shardsage.errors import JobError
from shardsage.store.ids import ROW_BITS, ROW_MASK
from shardsage.store.native import Array, kernel

# What remains of an edge that is listed several times. None depends on order or on the number of listings.
_MERGE = {"weight": np.maximum, "split": np.maximum, "time": np.fmin}


@dataclass(frozen=True)
class Packing:
    """A pair as 64 bits: target's row | neighbour's part | neighbour's row."""

    row_bits: int
    part_bits: int

    @staticmethod
    def fitting(max_rows: int, parts: int) -> "Packing":
        packing = Packing(max(max_rows - 1, 1).bit_length(), (parts - 1).bit_length())
        if 2 * packing.row_bits + packing.part_bits > 62:
            raise JobError(f"A shard would hold {max_rows:,} nodes, which is too many. Raise graph.shards.")
        return packing

    def pack(self, targets: Array, neighbors: Array) -> Array:
        return _pack(targets, neighbors, self.row_bits, self.part_bits)

    def unpack(self, pairs: Array) -> tuple[Array, Array]:
        """The targets' rows, and the neighbours' numbers."""
        parts = pairs >> self.row_bits & ((1 << self.part_bits) - 1)
        return pairs >> (self.row_bits + self.part_bits), parts << ROW_BITS | pairs & ((1 << self.row_bits) - 1)

    def to_lists(
        self, edges: dict[str, Array], rows: int, *, recurring: bool = False
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Offsets, neighbours and attributes of edges `in_order`. Repeats merge; `edges` is used up.

        A `recurring` pair is in the first split that it occurs in. Any other is in the most held-out.
        """
        pairs, merge = edges.pop("pair"), _MERGE | ({"split": np.minimum} if recurring else {})
        if edges and len(pairs):
            firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
            edges = {name: merge[name].reduceat(values, firsts) for name, values in edges.items()}
        offsets = _unpack_in_place(pairs, rows, self.row_bits, self.part_bits)
        return offsets, pairs[: offsets[-1]], edges


def in_order(edges: dict[str, Array]) -> dict[str, Array]:
    """Packed pairs and their attributes, sorted by `pair`."""
    if len(edges) == 1:
        edges["pair"].sort()
        return edges
    order = np.argsort(edges["pair"])
    return {name: values[order] for name, values in edges.items()}


@kernel
def _pack(targets: Array, neighbors: Array, row_bits: int, part_bits: int) -> Array:
    out = np.empty(len(targets), np.int64)
    for i in range(len(targets)):
        neighbor = neighbors[i] >> ROW_BITS << row_bits | neighbors[i] & ROW_MASK
        out[i] = (targets[i] & ROW_MASK) << (row_bits + part_bits) | neighbor
    return out


@kernel
def _unpack_in_place(pairs: Array, rows: int, row_bits: int, part_bits: int) -> Array:
    offsets = np.zeros(rows + 1, np.int64)
    kept, previous = 0, -1
    for pair in pairs:
        if pair != previous:
            part = pair >> row_bits & ((1 << part_bits) - 1)
            pairs[kept] = part << ROW_BITS | pair & ((1 << row_bits) - 1)
            kept += 1
            offsets[(pair >> (row_bits + part_bits)) + 1] = kept
        previous = pair
    for row in range(rows):
        offsets[row + 1] = max(offsets[row + 1], offsets[row])
    return offsets
