"""Answering questions that are in no table yet, in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError, suggest
from shardsage.features.questions import Asked, Questions, encoded
from shardsage.features.spans import Span
from shardsage.infer.only import find_nodes
from shardsage.infer.passes import Inference
from shardsage.infer.predictions import answerable
from shardsage.ingest.time_units import check_spans
from shardsage.job import LabelTable
from shardsage.nn.answers import Answering
from shardsage.nn.network import Network
from shardsage.nn.tensors import to_array, to_tensor
from shardsage.sampling.batch import Sampler, StoredFeatures
from shardsage.sampling.times import Times
from shardsage.serve.given import Row, given_rows, stored_features
from shardsage.store.ids import MISSING, numbers
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Column


class Predictor:
    def __init__(
        self, inference: Inference, network: Network, reader: Reader, new_node: Callable[[str], Array]
    ) -> None:
        """`new_node` embeds a node of a type that has neither features nor edges."""
        self._job, self._store, self._card = inference.job, inference.store, inference.model.card
        self._network, self._reader, self._new_node = network, reader, new_node
        features = StoredFeatures(inference.inputs, np.float32)
        self._whole = Answering(Sampler(inference.hops, features, self._card.architecture.linear), 1)
        # Once mapped, the files stay readable when tonight's ingest deletes them.
        layout, filled = self._store.layout, np.flatnonzero(self._store.snapshot.part_rows)
        parts = np.array(list({layout.type_of(part): part for part in filled.tolist()}.values()))
        one_of_each = numbers(parts, np.zeros_like(parts))
        if any(labels.in_batches for labels in self._card.labels):
            self._own = Answering.published(self._store, self._card)
            self._own.sampler.batch(reader, one_of_each, times=Times(np.zeros(len(parts))))
        for node_type in self._store.snapshot.manifest.node_types:
            if "time" in node_type.attributes:
                self._node_times(node_type.name, one_of_each[:0])
        events = inference.hops[0].events
        self._span = events and Span.of("the graph", events.now - np.array([events.period or 0, 0]))

    def predict(self, rows: Sequence[Row], name: str | None) -> list[dict[str, Any]]:
        questions, head = self._named(name)
        if not rows:
            return []
        labels, entry = self._card.labels[head], self._entry(questions)
        columns = [column for column, _ in entry.ends.values()]
        given = given_rows(rows, [*columns, *labels.features], entry, "predict")
        ends = np.stack(
            [
                self._find(questions, node_type, given.ids(column, pa.null()))
                for node_type, column in zip(questions.stored.types, columns, strict=True)
            ]
        )
        width = sum(encoder.width for encoder in labels.features.values())
        features = encoded(labels.features, stored_features(given, labels.features)).unpacked((), width)
        asked = labels.asked(ends, self._times(questions, rows, ends), features if width else None)
        logits = self._network.heads[head].answer(to_tensor(self._embed(asked, questions)), asked.inputs)
        return list(pa.table(labels.decode(to_array(logits))).to_pylist())

    def _named(self, name: str | None) -> tuple[Questions, int]:
        found = {own[0].name: own for own in answerable(self._job, self._store.snapshot, self._card)}
        if not found:
            raise JobError(
                f"The model {self._card.id} has learned none of the job's labels, so it predicts none."
            )
        if name not in found and (name or len(found) > 1):
            raise JobError(f"Name one of the model's labels, not {name!r}. {suggest(name or '', found)}")
        return found[name or next(iter(found))]

    def _entry(self, questions: Questions) -> LabelTable:
        if not questions.own:
            return self._job.labels[questions.name]
        return LabelTable(path="", id=table.id if (table := self._job.nodes.get(questions.name)) else None)

    def _find(self, questions: Questions, node_type: str, wanted: pa.Array) -> Array:
        """MISSING for an id that an ingest of the question would add to the graph."""
        nodes = find_nodes(self._store.snapshot, self._reader, node_type, wanted)[0]
        adds = self._entry(questions).unknown_nodes == "add" or node_type not in self._job.nodes
        if (nodes == MISSING).any() and (questions.own or not adds):
            advice = f" With {questions.key}.unknown_nodes: add, it would count as a new one." * (
                not questions.own
            )
            raise JobError(f"No {node_type} has the id {wanted.filter(nodes == MISSING)[0].as_py()!r}.{advice}")
        return nodes

    def _times(self, questions: Questions, rows: Sequence[Row], ends: Array) -> Array:
        """A row that leaves its time out is asked now, after all that the graph holds."""
        if questions.own and questions.is_dated:
            return self._node_times(questions.name, ends[0])
        entry, times = self._entry(questions), np.full(len(rows), np.inf)
        if not (column := entry.timestamp):
            return times
        known = {
            *(name for name, _ in entry.ends.values()),
            *entry.features,
            *entry.keep,
            entry.label,
            entry.split,
        }
        for stray in (name for row in rows if column not in row for name in row if name not in known):
            raise JobError(
                f"predict: a row has {stray!r} but no '{column}'. Give its time, or neither to ask now."
            )
        if dated := [index for index, row in enumerate(rows) if column in row]:
            given = given_rows([rows[index] for index in dated], [column], entry, "predict")
            times[dated], holds_dates = given.times(column), pa.types.is_temporal(given.batch[column].type)
            check_spans(Span.of(f"'{column}'", times, holds_dates), self._span or None)
        return times

    def _node_times(self, node_type: str, nodes: Array) -> Array:
        return self._reader.gather(Column(self._store.layout.nodes_of(node_type), "time"), nodes)

    def _embed(self, asked: Asked, questions: Questions) -> Array:
        """float32 [seeds, dim]."""
        seeds, times, types = asked.seeds, asked.seed_times, questions.stored.types
        answering, known = self._own if times else self._whole, np.flatnonzero(seeds != MISSING)
        out = np.empty((len(seeds), self._card.architecture.dim), np.float32)
        for rows in (known[start : start + answering.size] for start in range(0, len(known), answering.size)):
            out[rows] = to_array(
                answering.embed(self._network, self._reader, seeds[rows], times and times[rows])
            )
        for place in np.flatnonzero(seeds == MISSING):
            out[place] = self._new_node(types[place % len(types)])
        return out
