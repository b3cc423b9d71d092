"""One query's best items among a run's rows, in this process."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.infer.only import find_nodes
from shardsage.job import Job
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import RunTable
from shardsage.serve.catalogue import Catalogue
from shardsage.serve.recommend import Request, seen_lists, seen_places
from shardsage.store.cache import Store
from shardsage.store.ids import MISSING
from shardsage.store.native import Array


class Ranker:
    """It keeps the catalogue's index in memory from the first query on."""

    def __init__(self, job: Job, store: Store, run: RunManifest) -> None:
        request = Request.of(job, run, None, None, None, k=1)
        self.query_type, self.item_type = request.query_type, request.item_type
        self._store, self._run, self._reader = store, run, store.reader()
        self._queries, self._items = (
            RunTable.of(store.workdir, run, t) for t in (self.query_type, self.item_type)
        )
        self._seen = seen_lists(store, request.relation)

    @cached_property
    def _catalogue(self) -> Catalogue:
        whole = Catalogue.of(self._items, self._run.dim)
        return whole.indexed(self._store.workdir, self._queries, lambda: self._store.executor).opened()

    def published(self, node_id: Any) -> tuple[Array, Array]:
        """A query's vector in the run, and the places of the items that it has seen."""
        wanted = pa.array([node_id])
        if (place := self._queries.find(wanted))[0] == MISSING:
            raise JobError(
                f"No {self.query_type} has the id {node_id!r} in the run {self._run.run}. "
                "For a new one, give its neighbors; an empty list will do."
            )
        nodes = find_nodes(self._store.snapshot, self._reader, self.query_type, wanted)[0]
        seen = seen_places(
            self._reader, self._items, self._reader.sample(self._seen, nodes[nodes != MISSING]).nodes
        )
        return self._queries.embeddings_at(place)[0], seen

    def places(self, item_ids: Sequence[Any]) -> Array:
        """Of those that the run has."""
        found = self._items.find(pa.array(item_ids)) if len(item_ids) else np.empty(0, np.int64)
        return np.unique(found[found != MISSING])

    def top(self, vector: Array, k: int, barred: Array, among: Sequence[Any] | None) -> list[dict[str, Any]]:
        if among is not None and not len(allowed := self.places(among)):
            return []
        catalogue = self._catalogue if among is None else Catalogue.of(self._items, self._run.dim, allowed)
        (scores,), (best,) = catalogue.top(
            vector[None], k, np.array([len(barred)]), lambda _, at: np.isin(at, barred)
        )
        found = self._items.ids_at(best[np.isfinite(scores)]).to_pylist()
        return [{"id": item, "score": float(score)} for item, score in zip(found, scores, strict=False)]
