"""A run's predictions: a row for each question, in a file for each embedding file of its first node's type."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError
from shardsage.features.labels import Labels
from shardsage.features.questions import Asked, Questions, row_inputs
from shardsage.job import Job
from shardsage.nn.answers import Answering, head_for
from shardsage.nn.card import Model, ModelCard
from shardsage.publish.manifest import part_path
from shardsage.publish.reading import read_embeddings
from shardsage.publish.request import Draft
from shardsage.storage.records import FileChecksum, Outcome
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.files import as_numpy
from shardsage.store.id_types import as_published
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column
from shardsage.store.snapshot import KEPT, Snapshot
from shardsage.tables.types import as_times

if TYPE_CHECKING:
    from shardsage.nn.network import Network

_RUN_VALUES = 1 << 21


def answerable(job: Job, snapshot: Snapshot, card: ModelCard) -> list[tuple[Questions, int]]:
    """The questions that the model has a head for, with its place. Each label table must have one."""
    own = [Questions.about_nodes(snapshot, name) for name in snapshot.layout.types]
    found = []
    for questions in [*own, *filter(None, (Questions.in_table(snapshot, name) for name in job.labels))]:
        head = head_for(card, questions)
        if head is not None and (questions.own or card.labels[head].dated >= questions.is_dated):
            found.append((questions, head))
        elif not questions.own and (card.labels or job.objective in ("supervised", "joint")):
            raise JobError(
                f"The model {card.id} was not trained on {questions.key} with these node types"
                f"{' and a timestamp' * questions.is_dated}. Run `shardsage train` first."
            )
    return found


def beside_embeddings(card: ModelCard, node_type: str) -> int | None:
    """The head whose columns stand in the embedding files of one of the model's types.

    That is the type's own, or else the only one that needs nothing but a node's embedding.
    """
    heads = {index: labels for index, labels in enumerate(card.labels) if labels.node_type == node_type}
    chosen = [index for index, labels in heads.items() if not labels.table]
    chosen = chosen or [index for index, labels in heads.items() if labels.reads_embedding_alone]
    return chosen[0] if len(chosen) == 1 else None


@dataclass(frozen=True)
class Answers:
    """One head on the stored questions."""

    questions: Questions
    model: Model
    head: int
    inputs: Column | None
    answering: Answering | None
    gpu: bool

    @staticmethod
    def of(store: Store, model: Model, questions: Questions, head: int) -> "Answers":
        labels = model.card.labels[head]
        answering = Answering.published(store, model.card) if labels.in_batches else None
        inputs = row_inputs(store, questions, labels.features)
        return Answers(questions, model, head, inputs, answering, store.executor.uses_gpus)

    @property
    def labels(self) -> Labels:
        return self.model.card.labels[self.head]

    def columns(
        self, reader: Reader, rows: Array, embeddings: Callable[[slice], Array] | None = None
    ) -> pa.Table:
        """For the questions with these rising numbers. An undated one about a node needs its `embeddings`."""
        from shardsage.nn.files import load_network
        from shardsage.nn.tensors import choose_device

        labels, network = self.labels, load_network(self.model.folder, self.model.card, choose_device(self.gpu))
        size = max(1, _RUN_VALUES // (labels.outputs + labels.width + self.model.card.architecture.dim))
        pieces = [labels.decode(np.zeros((0, labels.outputs), np.float32))]
        for run in (slice(start, start + size) for start in range(0, len(rows), size)):
            logits = self._logits(
                network, reader, self._asked(reader, rows[run]), embeddings and embeddings(run)
            )
            pieces += map(labels.decode, logits)
        return pa.Table.from_batches(map(pa.record_batch, pieces))

    def _asked(self, reader: Reader, rows: Array) -> Asked:
        questions, parts = self.questions, ids.by_part(rows).items()
        ends = np.hstack([questions.ends(part, own) for part, own in parts])
        times = np.concatenate([questions.times(part, own) for part, own in parts])
        inputs = reader.gather(self.inputs, rows, np.float32) if self.inputs else None
        return self.labels.asked(ends, times, inputs)

    def _logits(
        self, network: "Network", reader: Reader, asked: Asked, embeddings: Array | None
    ) -> Iterator[Array]:
        from shardsage.nn.tensors import to_array, to_tensor

        if self.answering:
            yield from self.answering.logits(network, self.head, reader, asked)
        else:
            assert embeddings is not None
            yield to_array(network.heads[self.head].answer(to_tensor(embeddings), asked.inputs))


def prediction_path(questions: Questions, embedding_path: str) -> str:
    return f"{questions.name}/{posixpath.basename(embedding_path)}"


def write_predictions(
    job: Job, store: Store, answers: Answers, draft: Draft, listed: dict[str, Array]
) -> list[Outcome]:
    """After the embeddings. `listed` has the nodes of each of their files, if those are not whole parts."""
    questions, snapshot, card = answers.questions, store.snapshot, answers.model.card
    first, time_type = questions.stored.types[0], None
    if questions.own and questions.is_dated:
        time_type = snapshot.manifest.column_types(questions.key)[str(job.nodes[first].timestamp)]
    writer = _Writer(
        answers,
        draft,
        [snapshot.id_types[name] for name in questions.stored.types],
        time_type,
        beside_embeddings(card, answers.labels.node_type) == answers.head,
        store.workdir.lease.check,
    )
    if not listed:
        parts = [part for part in questions.table.parts if snapshot.part_rows[part]]
        outcomes = f"{draft.outcomes}/{questions.key}"
        return store.resume(f"predicting {questions.name}", outcomes, writer.whole_part, parts, gpu=answers.gpu)
    files = [file for file in listed.items() if posixpath.dirname(file[0]) == first]
    task = partial(writer.write, store.reader())
    return store.executor.map(f"predicting {questions.name}", task, files, gpu=answers.gpu)


@dataclass(frozen=True)
class _Writer:
    answers: Answers
    draft: Draft
    id_types: list[str]
    time_type: pa.DataType | None  # of a node table's timestamp, which the store has as a number
    copies: bool  # whether the embedding files have the answers already
    guard: Callable[[], None]  # the lease's check

    def whole_part(self, reader: Reader, part: int) -> Outcome:
        return self.write(reader, (part_path(reader.layout, part), reader.layout.numbers(part)))

    def write(self, reader: Reader, file: tuple[str, Array]) -> Outcome:
        """`file` is the path of an embedding file, and its rising nodes."""
        (path, nodes), questions = file, self.answers.questions
        found = [self._about(part, nodes) for part in ids.by_part(nodes)]
        rows, places = (np.concatenate([own[index] for own in found]) for index in (0, 1))
        table = pa.concat_tables(kept for *_, kept in found)
        outputs = self._outputs(reader, rows, f"{self.draft.folder}/{path}", places)
        for name in outputs.column_names:
            table = table.append_column(outputs.field(name).with_nullable(False), outputs[name])
        with storage.writing(url := f"{self.draft.predictions}/{prediction_path(questions, path)}") as draft:
            pq.write_table(table, draft, use_dictionary=["prediction"])
            checksum = FileChecksum.of(draft, len(table), published=True)
            self.guard()
        return Outcome(files={url: checksum})

    def _about(self, part: int, nodes: Array) -> tuple[Array, Array, pa.Table]:
        """A part's questions about the nodes: their numbers, their nodes' places, and their own columns."""
        questions, batch = self.answers.questions, self.answers.questions.table.read(part)
        asked = questions.ends(part, np.arange(len(batch)))[0]
        places = np.minimum(np.searchsorted(nodes, asked), len(nodes) - 1)
        rows = np.flatnonzero(nodes[places] == asked)
        if questions.own:
            kept = {"id": batch["id"].take(rows)}
            if self.time_type:
                kept["timestamp"] = as_times(as_numpy(batch["time"])[rows], self.time_type)
        else:
            kept = {n.removeprefix(KEPT): batch[n].take(rows) for n in batch.schema.names if n.startswith(KEPT)}
        kept |= {name: as_published(kept[name], kind) for name, kind in zip(kept, self.id_types, strict=False)}
        return ids.numbers(part, rows), places[rows], pa.table(kept)

    def _outputs(self, reader: Reader, rows: Array, embeddings: str, places: Array) -> pa.Table:
        if self.copies:
            with storage.reading(embeddings) as stream:
                return pq.ParquetFile(stream).read(self.answers.labels.columns, use_threads=False).take(places)
        if self.answers.answering:
            return self.answers.columns(reader, rows)
        distinct, positions = np.unique(places, return_inverse=True)
        vectors = read_embeddings(embeddings, distinct)
        return self.answers.columns(reader, rows, lambda run: vectors[positions[run]])
