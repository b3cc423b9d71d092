"""Values that a caller passes in, read as ingest would read them from a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.encoders import Encoder, Scaling
from shardsage.job.tables import TableFile
from shardsage.store.snapshot import FEATURE
from shardsage.tables.columns import Rows, feature_form
from shardsage.tables.reading import Piece
from shardsage.tables.types import plain, without

type Row = Mapping[str, Any]

_PANDAS_INDEX = "__index_level_"


def as_rows(given: Any) -> list[Row]:
    """From a row, a sequence of rows, an Arrow table or a data frame."""
    if hasattr(given, "__arrow_c_stream__"):
        table = pa.table(given)
        return list(
            table.drop_columns([n for n in table.column_names if n.startswith(_PANDAS_INDEX)]).to_pylist()
        )
    rows = list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(row, Mapping) for row in rows):
        raise JobError(f"predict takes a dict by column, a list of them or a table, not {given!r:.60}.")
    return rows


def given_rows(rows: Sequence[Row], names: Sequence[str], table: TableFile, where: str) -> Rows:
    """The columns `names`, of which the first tells the rows apart in messages."""
    columns = {}
    for name in names:
        if any(name not in row for row in rows):
            raise JobError(
                f"{where}: a row lacks '{name}'. Give {list(names)}, with None for a missing feature."
            )
        try:
            values = plain(pa.array([row[name] for row in rows], from_pandas=True))
        except (pa.ArrowException, OverflowError) as error:
            raise JobError(f"{where}: the values of '{name}' make no column: {error}") from None
        columns[name] = without(values, nulls) if (nulls := table.nulls_of(name)) else values
    return Rows(pa.record_batch(columns), Piece(where, {}, {}, table=table), tuple(names[:1]))


def stored_features(rows: Rows, encoders: Mapping[str, Encoder]) -> pa.RecordBatch:
    """With the columns that the store would have for these encoders."""
    batch = rows.batch.select([0])
    for name, encoder in encoders.items():
        kind = encoder.kind if not isinstance(encoder, Scaling) else "time" if encoder.is_time else "number"
        form = feature_form(rows.batch[name].type, kind, f"The feature '{name}'")
        width = len(encoder.center) if isinstance(encoder, Scaling) else 1
        batch = batch.append_column(FEATURE + name, rows.features(name, replace(form, width=width)))
    return batch
