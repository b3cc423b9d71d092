"""From nodes to the rows of a published Parquet file."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError, RunError
from shardsage.features.questions import Questions
from shardsage.infer.passes import Inference, TooWideError, Work
from shardsage.infer.predictions import Answers, beside_embeddings
from shardsage.publish.manifest import part_path
from shardsage.storage.records import FileChecksum, Outcome
from shardsage.store.id_types import as_published
from shardsage.store.native import Array
from shardsage.store.reader import Reader

ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class Writer:
    folder: str
    id_types: dict[str, str]
    dtype: str
    heads: dict[str, int]  # by node type, the one whose columns follow the embedding
    dated: dict[str, Answers]  # for those of them that do not read the published embedding
    guard: Callable[[], None]  # the lease's check

    @staticmethod
    def of(inference: Inference, folder: str) -> "Writer":
        card, snapshot = inference.model.card, inference.store.snapshot
        names = card.transforms.names_in(snapshot)
        heads = {name: head for name in names if (head := beside_embeddings(card, names[name])) is not None}
        dated = {
            name: Answers.of(inference.store, inference.model, Questions.about_nodes(snapshot, name), head)
            for name, head in heads.items()
            if card.labels[head].dated
        }
        guard = inference.store.workdir.lease.check
        return Writer(folder, snapshot.id_types, inference.job.embed.dtype, heads, dated, guard)

    def columns(self, work: Work, node_type: str) -> list[str]:
        labels = work.engine.model.card.labels
        return ["id", "embedding", *(labels[self.heads[node_type]].columns if node_type in self.heads else ())]

    def batches(
        self, work: Work, reader: Reader, node_type: str, nodes: Array, ids: pa.Array
    ) -> Iterator[pa.RecordBatch]:
        from shardsage.infer import layers

        labels, dated = work.engine.model.card.labels, self.dated.get(node_type)
        head = None if dated else self.heads.get(node_type)
        for rows, embeddings, logits in layers.embedded(work, reader, nodes, head):
            with np.errstate(over="ignore"):
                values = embeddings.astype(self.dtype, copy=False)
            if not np.isfinite(values).all():
                raise JobError(
                    f"Some {node_type} embeddings are not finite in {self.dtype}, so nothing was published."
                )
            kind = pa.list_(
                pa.field("element", pa.from_numpy_dtype(values.dtype), nullable=False), values.shape[1]
            )
            columns = {
                "id": ids[rows],
                "embedding": pa.FixedSizeListArray.from_arrays(values.reshape(-1), type=kind),
            }
            if dated:
                answers = dated.columns(reader, nodes[rows])
                columns |= {name: answers[name].combine_chunks() for name in answers.column_names}
            elif head is not None and logits is not None:
                columns |= labels[head].decode(logits)
            fields = [pa.field(name, array.type, nullable=False) for name, array in columns.items()]
            yield pa.record_batch(columns, schema=pa.schema(fields))

    def write(self, path: str, batches: Iterable[pa.RecordBatch], ids: pa.Array) -> dict[str, FileChecksum]:
        """The file is kept only if, read back, it has exactly these ids."""
        id_type = self.id_types[posixpath.dirname(path)]
        first = next(groups := (_published(group, id_type) for group in _row_groups(iter(batches))))
        # Dictionaries, statistics and compression only cost time on embeddings.
        options = {"use_dictionary": False, "write_statistics": ["id"], "compression": "none"}
        with storage.writing(url := f"{self.folder}/{path}") as draft:
            with pq.ParquetWriter(draft, first.schema, write_batch_size=1 << 16, **options) as writer:
                for group in chain([first], groups):
                    writer.write_table(group)
            with pq.ParquetFile(draft) as file:
                if not file.read(["id"])["id"].cast(ids.type).equals(pa.chunked_array([ids])):
                    raise RunError(
                        f"{url} does not hold each of its nodes exactly once, so nothing was published."
                    )
            checksum = FileChecksum.of(draft, len(ids), published=True)
            storage.start_flush(draft)
            self.guard()
        return {url: checksum}


def _published(group: list[pa.RecordBatch], id_type: str) -> pa.Table:
    table = pa.Table.from_batches(group)
    ids = as_published(table["id"], id_type)
    return table.set_column(0, table.field(0).with_type(ids.type), ids)


def _row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    group: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        group.append(batch)
        if (size := size + batch.nbytes) >= ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def whole_part(writer: Writer, work: Work, reader: Reader, part: int) -> Outcome:
    """Its `count` is of the rows that were computed."""
    layout = reader.layout
    ids = layout.nodes.read(part)["id"]
    batches = writer.batches(work, reader, layout.type_of(part), layout.numbers(part), ids)
    return Outcome(files=writer.write(part_path(layout, part), batches, ids), count=len(ids))


def write_parts(
    inference: Inference,
    task: Callable[[Work, Reader, int], Outcome],
    outcomes: str,
    *,
    in_batches: bool = False,
) -> list[Outcome]:
    """Run `task` for each part that has nodes, but no outcome in the folder `outcomes`."""
    store, card = inference.store, inference.model.card
    parts = [part for part, rows in enumerate(store.snapshot.part_rows) if rows]
    row_bytes = 8 + card.architecture.dim * np.dtype(inference.job.embed.dtype).itemsize
    left = max(0, 1 - len(storage.children(outcomes)) / len(parts))

    def run(work: Work) -> list[Outcome]:
        return store.resume("embedding", outcomes, lambda *on: task(work, *on), parts, gpu=work.engine.gpu)

    return perform(inference, run, in_batches, int(left * row_bytes * store.snapshot.node_count))


def perform[T](inference: Inference, run: Callable[[Work], T], in_batches: bool, published_bytes: int) -> T:
    if in_batches:
        try:
            return run(inference.batches)
        except TooWideError:
            pass
    result = run(work := inference.last_pass(published_bytes))
    inference.finish(work)
    return result
