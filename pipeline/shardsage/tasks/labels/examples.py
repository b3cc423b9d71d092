"""The questions of one split that have a label, as a cached table."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shardsage.features.labels import Labels
from shardsage.features.questions import Asked, Questions
from shardsage.sampling.splits import member_rows
from shardsage.sampling.times import Times
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.files import Table, as_numpy
from shardsage.store.hashing import hashed, salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import ENDS, Split
from shardsage.tasks.examples import Examples


@dataclass(frozen=True)
class LabelExamples(Examples):
    """Beside its ends, an example has its question's `row` and `time`, and the columns of `Labels.encode`."""

    labels: Labels = field(kw_only=True)
    inputs: Column | None = field(kw_only=True)  # the questions' own features, by `row`

    @staticmethod
    def of(
        store: Store, questions: Questions, splits: Column, labels: Labels, split: Split, inputs: Column | None
    ) -> "LabelExamples":
        table = store.cached(
            "examples", partial(_examples, questions, splits, labels, split), questions.table.parts
        )
        return LabelExamples(table, ENDS[: len(labels.types)], labels=labels, inputs=inputs)

    def apart(self, store: Store, target: int) -> tuple["LabelExamples", "LabelExamples"]:
        """Those of this class, and all others."""
        table = self.table.table
        same, others = (
            store.cached("examples", partial(_among, table, target, s), table.parts) for s in (1, 0)
        )
        return replace(self, table=same), replace(self, table=others)

    def targets(self, reader: Reader, rows: Array) -> Array:
        return self.labels.targets(reader, self.table, rows)

    def times(self, reader: Reader, rows: Array) -> Times | None:
        return self.asked(reader, rows).times

    def asked(self, reader: Reader, rows: Array) -> Asked:
        ends, inputs = self.seeds(reader, rows), None
        if self.inputs:
            inputs = reader.gather(self.inputs, reader.gather(self.table.column("row"), rows), np.float32)
        return self.labels.asked(ends, self._times(reader, rows), inputs)

    def tags(self, reader: Reader, rows: Array) -> Array | int:
        """A node's own label stays the same example when its time is corrected."""
        return hashed(self._times(reader, rows), salt(table)) if (table := self.labels.table) else 0

    def _times(self, reader: Reader, rows: Array) -> Array:
        return (
            reader.gather(self.table.column("time"), rows) if self.labels.dated else np.full(len(rows), np.nan)
        )

    def last_time(self, store: Store) -> float:
        return max(store.map_parts("times", partial(_last_time, self.table.table), self.table.table.parts))


def _examples(
    questions: Questions, splits: Column, labels: Labels, split: Split, _: Reader, part: int
) -> dict[str, pa.Array]:
    rows = member_rows(splits, split, questions.table, part)
    columns = dict(zip(ENDS, questions.ends(part, rows), strict=False))
    columns |= {"row": ids.numbers(part, rows)} if labels.features else {}
    columns |= {"time": questions.times(part, rows)} if labels.dated else {}
    targets = labels.encode(questions.table.read(part)["label"].take(rows))
    return {name: pa.array(values) for name, values in columns.items()} | targets


def _among(examples: Table, target: int, same: int, _: Reader, part: int) -> dict[str, pa.Array]:
    batch = examples.read(part)
    chosen = batch.filter((as_numpy(batch["target"]) == target) == same)
    return dict(zip(chosen.schema.names, chosen.columns, strict=True))


def _last_time(examples: Table, _: Reader, part: int) -> float:
    return float(np.fmax.reduce(as_numpy(examples.read(part)["time"]), initial=-np.inf))
