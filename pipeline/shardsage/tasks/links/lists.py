"""Each query's best items, from sparse or dense scores. Of items that tie, the lower number comes first."""

from dataclasses import dataclass

import numpy as np

from shardsage.store.csr import CSR, offsets_of
from shardsage.store.ids import MISSING
from shardsage.store.native import Array, inline, kernel

_BLOCK = 1 << 20  # scores at once


@dataclass(frozen=True)
class Lists:
    scores: Array  # float32 [queries, length], falling; −∞ where a list has ended
    items: Array  # int64 [queries, length]; MISSING there

    @staticmethod
    def empty(queries: int, length: int) -> "Lists":
        return Lists(np.full((queries, length), -np.inf, np.float32), np.full((queries, length), MISSING))

    @staticmethod
    def of_product(left: CSR, right: CSR, scales: Array, barred: CSR, length: int) -> "Lists":
        """Of `left` · `right` · diag(`scales`), among the entries that the product has and `barred` lacks."""
        out = Lists.empty(len(left), length)
        factors = (
            (left.offsets, left.nodes, left.kernel_weights),
            (right.offsets, right.nodes, right.kernel_weights),
        )
        _best_products(*factors[0], *factors[1], scales, barred.offsets, barred.nodes, out.scores, out.items)
        return out

    @staticmethod
    def of_vectors(queries: Array, items: Array, barred: CSR, length: int) -> "Lists":
        """By inner product. `barred` and the result have positions among the items."""
        import torch  # its matrix product uses the threads that the task was given

        out, right, run = (
            Lists.empty(len(queries), length),
            torch.tensor(items).T,
            1 + _BLOCK // (1 + len(items)),
        )
        for first in range(0, len(queries), run):
            rows, block = (
                slice(first, first + run),
                (torch.tensor(queries[first : first + run]) @ right).numpy(),
            )
            _best_scores(block, barred.offsets[first:], barred.nodes, out.scores[rows], out.items[rows])
        return out

    def named(self, numbers: Array) -> "Lists":
        """From positions among these items to their numbers."""
        return Lists(self.scores, np.append(numbers, MISSING)[self.items])

    def joined(self, other: "Lists") -> "Lists":
        """The best of both, for the same queries and other items."""
        scores, items = np.hstack([self.scores, other.scores]), np.hstack([self.items, other.items])
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self.scores.shape[1]]
        return Lists(np.take_along_axis(scores, best, axis=1), np.take_along_axis(items, best, axis=1))

    def as_csr(self) -> CSR:
        listed = self.items != MISSING
        return CSR(offsets_of(listed.sum(axis=1)), self.items[listed], self.scores[listed])


def among(lists: CSR, numbers: Array) -> CSR:
    """Only the nodes that are among these rising numbers, as their positions."""
    kept = lists.where(np.isin(lists.nodes, numbers, kind="sort"))
    return CSR(kept.offsets, np.searchsorted(numbers, kept.nodes))


@inline
def _is_worse(score: float, item: int, other_score: float, other_item: int) -> bool:
    return (score < other_score) | ((score == other_score) & (item > other_item))


@inline
def _replace_worst(scores: Array, items: Array, row: int, size: int, score: float, item: int) -> None:
    """The row's first `size` places are a heap, with the worst at its root."""
    place = 0
    while 2 * place + 1 < size:
        child, other = 2 * place + 1, min(2 * place + 2, size - 1)
        child += _is_worse(scores[row, other], items[row, other], scores[row, child], items[row, child])
        if not _is_worse(scores[row, child], items[row, child], score, item):
            break
        scores[row, place], items[row, place], place = scores[row, child], items[row, child], child
    scores[row, place], items[row, place] = score, item


@inline
def _sort(scores: Array, items: Array, row: int) -> None:
    """From a heap to a falling list."""
    for size in range(scores.shape[1] - 1, 0, -1):
        score, item = scores[row, size], items[row, size]
        scores[row, size], items[row, size] = scores[row, 0], items[row, 0]
        _replace_worst(scores, items, row, size, score, item)


@kernel
def _best_scores(block: Array, barred_offsets: Array, barred: Array, scores: Array, items: Array) -> None:
    for row in range(len(block)):
        for entry in range(barred_offsets[row], barred_offsets[row + 1]):
            block[row, barred[entry]] = -np.inf
        for item in range(block.shape[1]):
            if block[row, item] > scores[row, 0]:
                _replace_worst(scores, items, row, scores.shape[1], block[row, item], item)
        _sort(scores, items, row)


@kernel
def _best_products(
    left_offsets: Array,
    left: Array,
    left_values: Array,
    right_offsets: Array,
    right: Array,
    right_values: Array,
    scales: Array,
    barred_offsets: Array,
    barred: Array,
    scores: Array,
    items: Array,
) -> None:
    totals, met = np.zeros(len(scales), np.float32), np.empty(len(scales) + 1, np.uint32)
    last_row = np.full(len(scales), -1, np.int32)  # that met each item
    for row in range(len(scores)):
        count = 0
        for entry in range(barred_offsets[row], barred_offsets[row + 1]):
            last_row[barred[entry]] = row
        for entry in range(left_offsets[row], left_offsets[row + 1]):
            middle, value = left[entry], left_values[entry]
            for other in range(np.uint64(right_offsets[middle]), np.uint64(right_offsets[middle + 1])):
                item = met[count] = np.uint32(right[other])
                count += last_row[item] != row
                last_row[item] = row
                totals[item] += value * right_values[other]
        for entry in range(barred_offsets[row], barred_offsets[row + 1]):
            totals[barred[entry]] = 0
        for turn in range(count):
            item = met[turn]
            score, totals[item] = totals[item] * scales[item], 0
            if _is_worse(scores[row, 0], items[row, 0], score, item):
                _replace_worst(scores, items, row, scores.shape[1], score, item)
        _sort(scores, items, row)
