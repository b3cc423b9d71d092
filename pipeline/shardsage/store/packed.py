"""Wide, mostly empty float16 rows, stored at the size of what they hold.

A row has a dense part, which is as wide as its node type needs, and a list of *codes*: one int64 for each other
value that is not zero, `position << 16 | float16 bits`. Owners unpack a row as they read it.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardsage.store.csr import CSR, group_order
from shardsage.store.files import ragged, vectors
from shardsage.store.ids import ROW_BITS, address
from shardsage.store.native import HALF, Array, at, kernel, narrow, prefetch, widen
from shardsage.store.rows import add_terms, lead_of

Spans = tuple[tuple[int, int], ...]  # (first position, length) of each run of a dense part in the wide row

_AHEAD = 24
_ONE = np.float32(1)


@dataclass(frozen=True)
class Packed:
    """Such rows in memory."""

    dense: Array  # HALF [rows, the spans' lengths together]
    codes: CSR | None

    @staticmethod
    def of(dense: Array, entries: list[tuple[Array, Array, Array]] | None) -> "Packed":
        """`entries` are rows, positions and values."""
        if entries is None:
            return Packed(dense, None)
        nothing = np.empty(0, np.int64)
        rows, positions, values = map(np.concatenate, zip((nothing,) * 3, *entries, strict=True))
        order, offsets = group_order(rows, len(dense))
        return Packed(dense, CSR(offsets, (positions << 16 | values.astype(np.float16).view(HALF))[order]))

    def columns(self) -> dict[str, pa.Array]:
        columns = {"row": vectors(self.dense)} if self.dense.shape[1] else {}
        return columns | ({} if self.codes is None else {"codes": ragged(self.codes.offsets, self.codes.nodes)})

    def unpacked(self, spans: Spans, width: int) -> Array:
        """float32 [rows, width]."""
        out = np.zeros((len(self.dense), width), np.float32)
        out[:, [first + i for first, length in spans for i in range(length)]] = self.dense.view(np.float16)
        if self.codes is not None:
            positions, values = decoded(self.codes.nodes)
            out[self.codes.targets, positions] = values
        return out


def decoded(codes: Array) -> tuple[Array, Array]:
    """Their positions, and their values as float32."""
    return codes >> 16, codes.astype(HALF).view(np.float16).astype(np.float32)


def span_table(spans: tuple[Spans, ...]) -> Array:
    """int64 [types, runs, 2], for `weighted_sum`."""
    table = np.zeros((len(spans), max(map(len, spans)), 2), np.int64)
    for own, runs in zip(table, spans, strict=True):
        own[: len(runs)] = np.reshape(runs, (-1, 2))
    return table


@kernel
def weighted_sum(
    dense_bases: Array,  # empty without dense parts
    like: Array,  # of their type
    spans: Array,
    shifts: Array,  # by node type, taken off the codes' positions; or empty
    shards: int,
    offset_bases: Array,  # empty without codes
    code_bases: Array,
    offsets: Array,
    nodes: Array,
    weights: Array,
    scales: Array,
    out: Array,
) -> None:
    """`rows.weighted_sum` over packed rows."""
    total, last = np.empty(out.shape[1], np.float32), len(nodes) - 1
    kinds = np.arange(len(dense_bases)) // shards  # by part
    row_bytes = like.itemsize * spans[:, :, 1].sum(axis=1)[kinds]
    stored = dense_bases, row_bytes, like, lead_of(like.itemsize * spans[:, :, 1].sum(axis=1).max())
    for i in range(len(out)):
        for j in range(len(total)):
            total[j] = 0
        edge, stop = offsets[i], offsets[i + 1]
        while edge < stop and len(dense_bases):
            kind, other, skipped = kinds[nodes[edge] >> ROW_BITS], edge + 1, 0
            while other < stop and kinds[np.uint64(nodes[np.uint64(other)] >> ROW_BITS)] == kind:
                other += 1
            for run in range(spans.shape[1]):
                into, length = at(total.ctypes.data + 4 * spans[kind, run, 0], total), spans[kind, run, 1]
                add_terms(stored, nodes, weights, edge, other if length else edge, skipped, into, length)
                skipped += like.itemsize * length
            edge = other
        for edge in range(offsets[i], offsets[i + 1] if len(offset_bases) else 0):
            node, ahead = nodes[edge], nodes[min(edge + _AHEAD, last)]
            prefetch(address(offset_bases, nodes[min(edge + 2 * _AHEAD, last)], 8))
            prefetch(code_bases[ahead >> ROW_BITS] + 8 * at(address(offset_bases, ahead, 8), np.int64)[0])
            bounds, codes = (
                at(address(offset_bases, node, 8), np.int64),
                at(code_bases[node >> ROW_BITS], np.int64),
            )
            shift = shifts[(node >> ROW_BITS) // shards] if len(shifts) else 0
            weight = weights[edge] if len(weights) else _ONE
            for j in range(bounds[0], bounds[1]):
                total[(codes[j] >> 16) - shift] += weight * widen(HALF(codes[j]))
        for j in range(len(total)):
            out[i, j] = narrow(total[j] * scales[i], out)
