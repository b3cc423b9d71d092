"""One query's best items among a run's rows, in this process."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.infer.only import find_nodes
from shardsage.job import Job
from shardsage.publish.manifest import RunManifest
from shardsage.serve.arguments import id_array
from shardsage.serve.catalogue import Catalogue
from shardsage.serve.open_table import OpenTable
from shardsage.serve.recommend import recommended_relation, seen_lists, seen_places, stored_ids
from shardsage.store.cache import Store
from shardsage.store.ids import MISSING
from shardsage.store.native import Array

_ROWS_AT_ONCE = 1 << 14


class Ranker:
    """It keeps what it has read, so only the first queries wait for files."""

    def __init__(self, job: Job, store: Store, run: RunManifest) -> None:
        relation = recommended_relation(job)
        self.query_type, self.item_type = job.end_types(relation)
        self._store, self._run, self._reader = store, run, store.reader()
        self._items = OpenTable.of(store.workdir, run, self.item_type)
        self._queries = OpenTable.of(store.workdir, run, self.query_type)
        # Once mapped, the files stay readable when tonight's ingest deletes them.
        self._seen, self._item_ids = seen_lists(store, relation), stored_ids(store.layout, self.item_type)
        self._seen_by(pa.array([], pa.string()))
        self._reader.look_up(self.query_type, np.zeros(1, np.uint64))

    @cached_property
    def _catalogue(self) -> Catalogue:
        whole = Catalogue.of(self._items, self._run.dim)
        return whole.indexed(self._store.workdir, self._queries, lambda: self._store.executor).opened()

    def published(self, node_id: Any) -> tuple[Array, Array]:
        """A query's vector in the run, and the places of the items that it has seen."""
        if node_id is None:
            raise JobError(
                f"Give the id of a {self.query_type}, or a new one's neighbors; an empty list will do."
            )
        wanted = id_array([node_id], "node_id")
        if (place := self._queries.find(wanted))[0] == MISSING:
            raise JobError(
                f"No {self.query_type} has the id {node_id!r} in the run {self._run.run}. "
                "For a new one, give its neighbors; an empty list will do."
            )
        return self._queries.embeddings_at(place)[0], self._seen_by(wanted)

    def itself(self, node_id: Any) -> Array:
        """The query's place, if it is an item too: no node is recommended to itself."""
        if node_id is None or self.query_type != self.item_type:
            return np.empty(0, np.int64)
        return self.places([node_id], "node_id")

    def _seen_by(self, wanted: pa.Array) -> Array:
        nodes = find_nodes(self._store.snapshot, self._reader, self.query_type, wanted)[0]
        seen = self._reader.sample(self._seen, nodes[nodes != MISSING]).nodes
        return seen_places(self._item_ids, self._items, seen)

    def places(self, item_ids: Any, argument: str = "neighbors") -> Array:
        """Of those that the run has."""
        found = self._items.find(id_array(item_ids, argument))
        return np.unique(found[found != MISSING])

    def top(self, vector: Array, k: int, barred: Array, among: Any) -> list[dict[str, Any]]:
        if among is None:
            k = min(k, sum(part.checksum.rows for part in self._items.parts.values()))
            (scores,), (best,) = self._catalogue.top(
                vector[None], k, np.array([len(barred)]), lambda _, at: np.isin(at, barred)
            )
        elif len(allowed := np.setdiff1d(self.places(among, "among"), barred)):
            runs = np.split(allowed, range(_ROWS_AT_ONCE, len(allowed), _ROWS_AT_ONCE))
            scores = np.concatenate([self._items.embeddings_at(own) @ vector for own in runs])
            order = np.argsort(-scores, kind="stable")[:k]
            scores, best = scores[order], allowed[order]
        else:
            return []
        found = self._items.ids_at(best[np.isfinite(scores)]).to_pylist()
        return [{"id": item, "score": float(score)} for item, score in zip(found, scores, strict=False)]
