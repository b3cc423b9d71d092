"""Columns that would give a question's answer away."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.store.id_types import converted
from shardsage.tables.init import names
from shardsage.tables.init.entry import Entry
from shardsage.tables.init.names import is_a
from shardsage.tables.types import is_list, is_number

_FEWEST, _ROWS, _COLUMNS = 20, 50_000, 200
_MARKED = 0.2  # the share of a class that a column must single out, to be its outcome
_UNEXPLAINED = 0.05  # the share of a label's variation that a column leaves, below which it is the answer


def leave_out_by_name(table: Entry, labels: list[str]) -> None:
    """What is called like a label or its aftermath: with the label is_fraud, fraud_reason and chargeback."""
    roots = [own for label in labels if (own := _roots(label))]
    for name in table.free:
        words = names.words(name)
        is_akin = is_a(names.AFTERMATH, name) or any(
            all(any(word.startswith(root) for word in words) for root in own) for own in roots
        )
        if name in table.answers or (is_akin and not is_a(names.PAST, name)):
            table.reasons[name] = (
                "by its name it is a label or follows from one. If it is known beforehand, add it"
            )


def _roots(label: str) -> list[str]:
    """What a label is about: default for loan_defaulted, and both words for plan_type."""
    words = [word for word in names.words(label) if not is_a(names.FILLERS, word)]
    words = [word for word in words if is_a(names.OUTCOMES, word)] or words
    return [re.sub(r"(?<=....)(ed|ing|ulent|s)$", "", word) for word in words]


def leave_out_later_times(table: Entry, timestamp: str | None) -> None:
    """Under dated questions, a row may hold only what was known at its own time."""
    own = table.seconds(timestamp) if timestamp else None
    for name in table.free:
        if (times := table.seconds(name)) is None:
            continue
        if own is not None and (times > own).any():
            table.reasons[name] = f"it is later than '{timestamp}', so it would tell of the future"
        elif own is None and not is_a(names.BEGINNINGS, name):
            table.reasons[name] = "it may be later than a question, and so tell of the future"


def leave_out_answers(table: Entry, ends: list[str], asking: Entry, asked: list[str]) -> None:
    """Columns from which the label follows, in the rows whose `ends` are those that `asking` has in `asked`."""
    labels = asking.look.values(label := asking.keys["label"], "label")
    if labels is None or is_list(labels.type):
        return
    rows = questions = np.random.default_rng(0).permutation(np.flatnonzero(labels.is_valid()))[:_ROWS]
    if table is not asking:
        theirs, ours = _joined(table, ends), _joined(asking, asked)
        if theirs is None or ours is None:
            return
        places = pc.index_in(ours.take(questions), theirs).fill_null(-1).to_numpy()
        # Each row once, or any column of a node that is often asked about would seem to tell.
        kept = np.sort(np.unique(places, return_index=True)[1])
        rows, questions = places[kept][places[kept] >= 0], questions[kept][places[kept] >= 0]
    for name in table.free[:_COLUMNS]:
        values = table.look.values(name)
        if values is None or is_list(values.type) or values.type == pa.float16() or len(rows) < _FEWEST:
            continue
        if _tells(*(both := (values.take(rows), labels.take(questions)))):
            table.reasons[name] = f"'{label}' follows from it almost exactly. If it is known beforehand, add it"
        elif _marks(*both):
            table.reasons[name] = (
                f"only rows with one value of '{label}' set it. If it is known beforehand, add it"
            )


def _marks(values: pa.Array, labels: pa.Array) -> bool:
    """Whether, like money recovered after a default, it leaves its usual value in only one of two classes."""
    own, classes = (np.asarray(pc.rank(column, tiebreaker="dense"), np.int64) for column in (values, labels))
    marked = classes[own != np.bincount(own).argmax()]
    if classes.max() != 2 or not _FEWEST <= len(marked) < len(own) / 2 or (marked != marked[0]).any():
        return False
    alike = np.count_nonzero(classes == marked[0])
    return bool(len(marked) > _MARKED * alike and (alike / len(own)) ** len(marked) < 1e-6)


def _joined(table: Entry, ends: list[str]) -> pa.Array | None:
    columns = [table.look.ids(name) for name in ends]
    if any(column is None for column in columns):
        return None
    spelt = [converted(column, pa.string()) for column in columns]
    return pc.binary_join_element_wise(*spelt, pa.scalar("\0", pa.large_string()))


def _tells(values: pa.Array, labels: pa.Array) -> bool:
    """Whether the rows, which are in a random order, agree with their neighbours once sorted by the values."""
    is_quantity = is_number(labels.type) and len(labels.unique()) > 20
    codes = np.asarray(pc.rank(labels, tiebreaker="dense"), np.float64)

    def variation(ordered: np.ndarray) -> float:
        steps = np.diff(ordered)
        return float((steps**2).sum() if is_quantity else np.count_nonzero(steps))

    # Even a copy of the label changes once for each further class.
    unavoidable = 0 if is_quantity else codes.max() - 1
    chance, found = variation(codes) - unavoidable, variation(codes[pc.sort_indices(values)]) - unavoidable
    return chance >= 10 and found < _UNEXPLAINED * chance
