"""Questions and graph need one unit of time, or a question would see all of its future or none of its past."""

from functools import partial
from itertools import permutations

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.features.spans import Span
from shardsage.ingest.plan import Plan
from shardsage.job import Job
from shardsage.runtime.executor import Executor
from shardsage.store.files import Table, as_numpy
from shardsage.store.native import Array
from shardsage.store.placement import map_parts
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Layout

_SAMPLED = 64  # times of one table in one part


def check_spans(*spans: Span | None) -> None:
    for one, other in permutations(filter(None, spans), 2):
        if one.contradicts(other):
            raise JobError(
                f"The times cannot be compared: {other}, but {one}. Give all one unit. "
                "Beside dates, a number counts seconds since 1970."
            )


def check_time_units(job: Job, plan: Plan, layout: Layout, executor: Executor) -> None:
    """Of the tables that `layout` holds by now."""
    if not job.has_dated_questions:
        return
    stored = {f"nodes.{name}": (layout.nodes, name) for name in job.nodes}
    stored |= {own.key: (layout.edges(own.name), own.dst.name) for own, _ in plan.edges}
    stored |= {own.key: (layout.labels(own.name), own.ends[0][1].name) for own, _ in plan.labels}
    dated = {key: own for key, own in stored.items() if job.tables[key].timestamp}
    found = map_parts(executor, "checking times", partial(_sample, dated), layout, layout.parts)
    check_spans(
        *(
            Span.of(
                f"{key}: column '{(column := str(job.tables[key].timestamp))}'",
                np.concatenate([own[key] for own in found if key in own]),
                pa.types.is_temporal(plan.surveys[key].types[column]),
            )
            for key in dated
        )
    )


def _sample(tables: dict[str, tuple[Table, str]], reader: Reader, part: int) -> dict[str, Array]:
    here = (key for key, (_, node_type) in tables.items() if node_type == reader.layout.type_of(part))
    columns = {key: as_numpy(tables[key][0].read(part)["time"]) for key in here}
    return {key: times[:: 1 + len(times) // _SAMPLED].copy() for key, times in columns.items()}
