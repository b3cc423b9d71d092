"""Questions as a model reads them: their nodes, what each may see of the graph, and the row's own features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.cycles import fit_cycles
from shardsage.features.encoders import Encoder, Scaling, check_columns, entries_of, fit_encoder, rows_to_fit
from shardsage.features.sentences import in_part
from shardsage.job import Job
from shardsage.sampling.splits import rows_in
from shardsage.sampling.times import Times
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.files import Table, as_numpy, vectors
from shardsage.store.hashing import salt
from shardsage.store.native import HALF, Array
from shardsage.store.packed import Packed
from shardsage.store.reader import Reader
from shardsage.store.shard import Column, PackedColumn
from shardsage.store.snapshot import ENDS, FEATURE, LabelSet, Snapshot, Split

_MAX_TERMS = 512
_TIMES_TO_FIT = 20_000


@dataclass(frozen=True)
class Questions:
    """A label table in the store, or a node type whose every node is a question about itself."""

    stored: LabelSet
    table: Table
    own: bool  # whether the table is that of the nodes

    @staticmethod
    def in_table(snapshot: Snapshot, name: str) -> "Questions | None":
        if not (stored := next((own for own in snapshot.manifest.labels if own.name == name), None)):
            return None
        layout = snapshot.layout
        return Questions(stored, Table(layout.labels(name).folder, layout.parts_of(stored.types[0])), False)

    @staticmethod
    def about_nodes(snapshot: Snapshot, name: str) -> "Questions":
        nodes = snapshot.node_type(name)
        stored = LabelSet(
            name=name, types=[name], rows=nodes.rows, features={}, forms={}, attributes=nodes.attributes
        )
        return Questions(stored, snapshot.layout.nodes_of(name), True)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def key(self) -> str:
        """Of its entry in the job."""
        return f"{'nodes' if self.own else 'labels'}.{self.name}"

    @property
    def noun(self) -> str:
        return "node" if self.own else "row"

    @property
    def is_dated(self) -> bool:
        return "time" in self.stored.attributes

    def ends(self, part: int, rows: Array) -> Array:
        """int64 [ends, rows]: the nodes that these rows of a part ask about."""
        if self.own:
            return ids.numbers(part, rows)[None]
        batch = self.table.read(part)
        return np.stack([as_numpy(batch[name])[rows] for name in ENDS[: len(self.stored.types)]])

    def times(self, part: int, rows: Array) -> Array:
        """NaN for a row without one."""
        return as_numpy(self.table.read(part)["time"])[rows] if self.is_dated else np.full(len(rows), np.nan)


@dataclass(frozen=True)
class Asked:
    """Some questions, in memory."""

    ends: Array  # int64 [ends, rows]
    times: Times | None  # of each row, if it sees less than the whole graph
    inputs: Array | None  # float32 [rows, width]: the row's own features

    @staticmethod
    def joined(pieces: "Sequence[Asked]") -> "Asked":
        inputs = [own.inputs for own in pieces if own.inputs is not None]
        return Asked(
            np.hstack([own.ends for own in pieces]),
            Times.joined([own.times for own in pieces], list(map(len, pieces))),
            np.concatenate(inputs) if inputs else None,
        )

    def __len__(self) -> int:
        return int(self.ends.shape[1])

    def __getitem__(self, rows: Array | slice) -> "Asked":
        return Asked(
            self.ends[:, rows],
            self.times and self.times[rows],
            None if self.inputs is None else self.inputs[rows],
        )

    @property
    def seeds(self) -> Array:
        """The nodes to embed: question after question, each with its ends in turn."""
        return self.ends.T.ravel()

    @property
    def seed_times(self) -> Times | None:
        return self.times and self.times[np.repeat(np.arange(len(self)), len(self.ends))]


def fit_row_encoders(
    store: Store, questions: Questions, splits: Column, kinds: Mapping[str, str], job: Job
) -> dict[str, Encoder]:
    """On a bounded random sample of the training rows."""
    for name in (stored := questions.stored).blank:
        raise JobError(f"{questions.key}: the feature '{name}' is null in every row. Leave it out.")
    if not stored.features:
        return {}
    rows = ids.by_part(np.sort(_training_rows(store, questions, splits, rows_to_fit(stored), job.seed)))
    sample = pa.concat_batches(store.map_parts("features", partial(_features, questions, rows), list(rows)))
    return {
        name: fit_encoder(
            sample[FEATURE + name],
            stored.forms.get(name),
            kinds.get(name),
            _MAX_TERMS,
            quantiles=job.quantiles(stored.features[name]),
        )
        for name in stored.features
    }


def fit_row_cycles(store: Store, questions: Questions, splits: Column, seed: int) -> list[float]:
    if not questions.is_dated:
        return []
    rows = _training_rows(store, questions, splits, _TIMES_TO_FIT, seed)
    return fit_cycles(store.reader().gather(Column(questions.table, "time"), rows))


def _training_rows(store: Store, questions: Questions, splits: Column, count: int, seed: int) -> Array:
    train = rows_in(store, splits, questions.table, Split.TRAIN, labelled=True)
    return store.reader().gather(train.column("node"), train.sample(count, salt(seed, "transforms")))


def _features(questions: Questions, rows: dict[int, Array], _: Reader, part: int) -> pa.RecordBatch:
    return (
        questions.table.read(part)
        .select([FEATURE + name for name in questions.stored.features])
        .take(rows[part])
    )


def row_inputs(store: Store, questions: Questions, encoders: dict[str, Encoder]) -> Column | None:
    """Every question's own features under these encoders, by its row's number. None if it needs none."""
    stored = questions.stored
    check_columns(
        questions.key, {name: own for name, own in encoders.items() if name not in stored.blank}, stored
    )
    if not (encoders and sum(stored.rows)):
        return None
    table = store.cached(
        "question-features", partial(_inputs, questions, encoders), questions.table.parts
    ).table
    return PackedColumn(table, "row", sum(encoder.width for encoder in encoders.values()), ((),), True)


def _inputs(questions: Questions, encoders: dict[str, Encoder], _: Reader, part: int) -> dict[str, pa.Array]:
    return encoded(in_part(encoders, part), questions.table.read(part)).columns()


def encoded(encoders: dict[str, Encoder], rows: pa.RecordBatch) -> Packed:
    """From the store's feature columns. One that the rows lack is missing in each."""
    entries, start = [], 0
    for name, encoder in encoders.items() if len(rows) else ():
        column = rows[FEATURE + name] if FEATURE + name in rows.schema.names else _blank(encoder, len(rows))
        own, positions, values = entries_of(encoder, column)
        entries.append((own, start + positions, values))
        start += encoder.width
    return Packed.of(np.empty((len(rows), 0), HALF), entries)


def _blank(encoder: Encoder, rows: int) -> pa.Array:
    if isinstance(encoder, Scaling):
        return vectors(np.full((rows, len(encoder.center)), np.nan))
    return pa.nulls(rows, pa.large_string())
