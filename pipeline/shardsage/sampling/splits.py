"""Which nodes are for training, validation and testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.storage.records import Record
from shardsage.store import ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.files import as_numpy
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import NodeType, Split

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
    given, holdouts = node_splits(store, {}), {}
    for node_type in store.snapshot.manifest.node_types:
        holdout = saved.get(node_type.name)
        if not (holdout and holdout.fits(node_type.attributes)):
            holdout = _holdout(store, given, node_type, seed, inductive)
        if holdout:
            holdouts[node_type.name] = holdout
    return holdouts


def node_splits(store: Store, holdouts: dict[str, Holdout]) -> Column:
    """Each node's Split. A type with neither a split column nor a holdout is all TRAIN."""
    return store.cached("splits", partial(_splits, holdouts)).column("split")


def _holdout(store: Store, given: Column, node_type: NodeType, seed: int, inductive: bool) -> Holdout | None:
    labelled, has_column = "label" in node_type.attributes, "split" in node_type.attributes
    if not labelled and (has_column or not inductive):
        return None
    train = members(store, given, node_type.name, Split.TRAIN, labelled=labelled)
    if has_column and (
        len(train) < MIN_TO_CARVE or len(members(store, given, node_type.name, Split.VAL, labelled=True))
    ):
        return None
    reader = store.reader()
    nodes = reader.gather(train.column("node"), train.sample(CUT_SAMPLE, salt(seed, "cut")))
    timed = "time" in node_type.attributes
    times = reader.gather(Column(store.layout.nodes_of(node_type.name), "time"), nodes) if timed else None
    return Holdout.fit(seed, times, reader.gather(reader.keys, nodes), test=not has_column)


def _splits(holdouts: dict[str, Holdout], reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.nodes.read(part)
    names = nodes.schema.names
    splits = as_numpy(nodes["split"]) if "split" in names else np.full(len(nodes), Split.TRAIN, np.uint8)
    if holdout := holdouts.get(reader.layout.type_of(part)):
        splits = holdout.apply(
            splits, as_numpy(nodes["time"]) if "time" in names else None, as_numpy(nodes["key"])
        )
    return {"split": pa.array(splits)}


def members(store: Store, splits: Column, node_type: str, split: Split, *, labelled: bool) -> Artifact:
    """The `node` numbers of one type and split."""
    build = partial(_members, splits, split, labelled)
    return store.cached("members", build, store.layout.parts_of(node_type))


def member_rows(splits: Column, split: Split, labelled: bool, reader: Reader, part: int) -> Array:
    chosen = as_numpy(splits.table.read(part)[splits.name]) == split
    if labelled:
        chosen &= np.asarray(reader.layout.nodes.read(part)["label"].is_valid())
    return np.flatnonzero(chosen)


def _members(splits: Column, split: Split, labelled: bool, reader: Reader, part: int) -> dict[str, pa.Array]:
    return {"node": pa.array(ids.numbers(part, member_rows(splits, split, labelled, reader, part)))}


def every_node(store: Store, node_type: str) -> Artifact:
    """The `node` numbers of one type."""
    return store.cached("nodes", _every_node, store.layout.parts_of(node_type))


def _every_node(reader: Reader, part: int) -> dict[str, pa.Array]:
    return {"node": pa.array(reader.layout.numbers(part))}
