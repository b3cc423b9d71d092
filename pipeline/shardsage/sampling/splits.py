"""Which nodes and questions are for training, validation and testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.storage.records import Record
from shardsage.store import ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.files import Table, as_numpy
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import Split

HELD_OUT = 0.1  # for validation, and as much again for testing
MIN_TO_CARVE = 500  # with fewer training rows, a validation set costs more than it tells
CUT_SAMPLE = 200_000

Mark = tuple[float, float]  # (time, tie-break): from here on, rows are held out


@dataclass(frozen=True)
class Holdout:
    """Moves training rows to val and test: the newest if they have a time, with ties broken at random."""

    seed: int
    val_from: Mark
    test_from: Mark | None

    @staticmethod
    def fit(seed: int, times: Array | None, keys: Array, *, test: bool, share: float = HELD_OUT) -> "Holdout":
        """From a sample of the rows that it will divide."""
        shares = [1 - 2 * share, 1 - share] if test else [1 - share]
        if times is None or not len(keys):
            marks = [(0.0, share) for share in shares]
        else:
            times, draws = Holdout._ranks(seed, times, keys)
            at = np.lexsort((draws, times))[(np.array(shares) * len(keys)).astype(int)]
            marks = [(float(times[i]), float(draws[i])) for i in at]
        return Holdout(seed, marks[0], marks[1] if test else None)

    @staticmethod
    def _ranks(seed: int, times: Array | None, keys: Array) -> tuple[Array, Array]:
        oldest = np.finfo(np.float64).min
        ordered = np.zeros(len(keys)) if times is None else np.nan_to_num(times, nan=oldest)
        return ordered, uniform(keys, salt(seed, "split"))

    def fits(self, attributes: Sequence[str]) -> bool:
        """Whether a table still has times if the marks are times, and none if they are not."""
        return (self.val_from[0] != 0) == ("time" in attributes)

    def apply(self, splits: Array, times: Array | None, keys: Array) -> Array:
        times, draws = self._ranks(self.seed, times, keys)
        out = splits.copy()
        for split, mark in ((Split.VAL, self.val_from), (Split.TEST, self.test_from)):
            if mark:
                later = (times > mark[0]) | (times == mark[0]) & (draws >= mark[1])
                out[later & (splits == Split.TRAIN)] = split
        return out


class Splits(Record):
    """How a model's data was divided. It is saved with the model, so no later command can move it."""

    seed: int
    id_salt: int
    nodes: dict[str, Holdout]
    """By node type, where shardsage held out nodes itself."""
    labels: dict[str, Holdout] = {}
    """The same for the rows of label tables."""
    relation: str | None = None
    """The edges that link training predicted."""
    edges: Holdout | None = None
    """Where shardsage held out some of them itself."""
    pair_folds: int | None = None
    """Without labels: training saw no edge of the first of this many random folds of the pairs."""
    roster: str | None = None
    """The hash of the file that lists each split's examples."""


def node_holdouts(store: Store, seed: int, saved: dict[str, Holdout], *, inductive: bool) -> dict[str, Holdout]:
    """By node type: the saved one, or else a new one if the type needs any."""
    holdouts = {}
    for node_type in store.snapshot.manifest.node_types:
        name, attributes = node_type.name, node_type.attributes
        if name in saved or "label" in attributes or (inductive and "split" not in attributes):
            holdouts[name] = holdout_for(store, store.layout.nodes_of(name), attributes, seed, saved.get(name))
    return {name: holdout for name, holdout in holdouts.items() if holdout}


def node_splits(store: Store, holdouts: dict[str, Holdout]) -> Column:
    return row_splits(store, store.layout.nodes, holdouts)


def row_splits(store: Store, table: Table, holdouts: dict[str, Holdout]) -> Column:
    """Each row's Split. `holdouts` are by a part's node type. Without one or a split column, all is TRAIN."""
    return store.cached("splits", partial(_splits, table, holdouts), table.parts).column("split")


def holdout_for(
    store: Store, table: Table, attributes: Sequence[str], seed: int, saved: Holdout | None
) -> Holdout | None:
    """The saved one if it fits these nodes or questions, or else a new one if they need any."""
    if saved and saved.fits(attributes):
        return saved
    labelled, has_column, given = "label" in attributes, "split" in attributes, row_splits(store, table, {})
    train = rows_in(store, given, table, Split.TRAIN, labelled=labelled)
    if has_column and (
        len(train) < MIN_TO_CARVE or len(rows_in(store, given, table, Split.VAL, labelled=labelled))
    ):
        return None
    reader = store.reader()
    rows = reader.gather(train.column("node"), train.sample(CUT_SAMPLE, salt(seed, "cut")))
    times = reader.gather(Column(table, "time"), rows) if "time" in attributes else None
    return Holdout.fit(seed, times, reader.gather(Column(table, "key"), rows), test=not has_column)


def _splits(table: Table, holdouts: dict[str, Holdout], reader: Reader, part: int) -> dict[str, pa.Array]:
    rows = table.read(part)
    names = rows.schema.names
    splits = as_numpy(rows["split"]) if "split" in names else np.full(len(rows), Split.TRAIN, np.uint8)
    if holdout := holdouts.get(reader.layout.type_of(part)):
        splits = holdout.apply(
            splits, as_numpy(rows["time"]) if "time" in names else None, as_numpy(rows["key"])
        )
    return {"split": pa.array(splits)}


def members(store: Store, splits: Column, node_type: str, split: Split, *, labelled: bool) -> Artifact:
    """The `node` numbers of one type and split."""
    return rows_in(store, splits, store.layout.nodes_of(node_type), split, labelled=labelled)


def rows_in(store: Store, splits: Column, table: Table, split: Split, *, labelled: bool) -> Artifact:
    """As `node`, the numbers of the table's rows in a split."""
    return store.cached("members", partial(_members, splits, split, table if labelled else None), table.parts)


def member_rows(splits: Column, split: Split, labels: Table | None, part: int) -> Array:
    """With `labels`, only the rows that have one there."""
    chosen = as_numpy(splits.table.read(part)[splits.name]) == split
    if labels:
        chosen &= np.asarray(labels.read(part)["label"].is_valid())
    return np.flatnonzero(chosen)


def _members(splits: Column, split: Split, labels: Table | None, _: Reader, part: int) -> dict[str, pa.Array]:
    return {"node": pa.array(ids.numbers(part, member_rows(splits, split, labels, part)))}


def every_node(store: Store, node_type: str) -> Artifact:
    """The `node` numbers of one type."""
    return store.cached("nodes", _every_node, store.layout.parts_of(node_type))


def _every_node(reader: Reader, part: int) -> dict[str, pa.Array]:
    return {"node": pa.array(reader.layout.numbers(part))}
