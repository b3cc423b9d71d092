"""One node type's vectors as FAISS indexes of bounded size: exact when small, inverted lists when large."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import faiss
import numpy as np

from shardsage import storage
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import read_embeddings
from shardsage.runtime.executor import Cluster
from shardsage.storage.records import Record, digest
from shardsage.storage.workdir import Workdir
from shardsage.store.csr import offsets_of
from shardsage.store.ids import ROW_BITS
from shardsage.store.native import Array

MAX_EXACT = 200_000  # items
TARGET_RECALL = 0.95
_SEGMENT_VALUES = 1 << 27
_TRIAL_QUERIES, _TRIAL_K = 1_000, 20
_RESULTS = 1 << 22  # of one call to FAISS


class _Tuning(Record):
    probes: int
    recall: float


@dataclass(frozen=True)
class Segment:
    """Some of the type's Parquet parts. Items are named as `shard << 40 | row`."""

    urls: dict[int, str]  # by shard
    rows: list[int]
    index_url: str | None = None  # None searches exactly
    tuning: _Tuning | None = None

    def vectors(self) -> Array:
        return np.concatenate([read_embeddings(url) for url in self.urls.values()])

    def open(self) -> Any:
        if self.index_url and self.tuning:
            index = faiss.read_index(storage.local_copy(self.index_url), faiss.IO_FLAG_MMAP_IFC)
            index.nprobe = self.tuning.probes
            return index
        index = faiss.IndexFlatIP((vectors := self.vectors()).shape[1])
        index.add(vectors)
        return index

    def names(self, positions: Array) -> Array:
        starts = offsets_of(np.array(self.rows))
        which = np.searchsorted(starts, positions.clip(0), side="right") - 1
        return np.array(list(self.urls))[which] << ROW_BITS | positions.clip(0) - starts[which]


@dataclass(frozen=True)
class Catalogue:
    segments: list[Segment]

    @staticmethod
    def of(workdir: Workdir, run: RunManifest, node_type: str) -> "Catalogue":
        segments: list[Segment] = []
        for shard, (path, rows) in run.parts_of(node_type).items():
            if not segments or (sum(segments[-1].rows) + rows) * run.dim > _SEGMENT_VALUES:
                segments.append(Segment({}, []))
            segments[-1].urls[shard] = f"{workdir.runs.entry(run.run)}/{path}"
            segments[-1].rows.append(rows)
        return Catalogue(segments)

    @property
    def size(self) -> int:
        return sum(sum(segment.rows) for segment in self.segments)

    @property
    def urls(self) -> dict[int, str]:
        return {shard: url for segment in self.segments for shard, url in segment.urls.items()}

    @property
    def facts(self) -> dict[str, Any]:
        """`recall` is the share of the exact top 20 that the index found, for queries it was not tuned on."""
        if not (tunings := [segment.tuning for segment in self.segments if segment.tuning]):
            return {"search": "exact"}
        return {"search": "approximate", "recall": float(np.mean([tuning.recall for tuning in tunings]))}

    def indexed(
        self, workdir: Workdir, run: RunManifest, queries: "Catalogue", cluster: Callable[[], Cluster]
    ) -> "Catalogue":
        """With approximate indexes if it is large. They are built once for a run, tuned on these queries."""
        if self.size <= MAX_EXACT:
            return self
        folder = f"{workdir.cache}/index-{digest(run.inputs, run.run, self.urls, queries.urls)}"
        segments = [
            replace(segment, index_url=f"{folder}/{i}.faiss") for i, segment in enumerate(self.segments)
        ]
        if missing := [segment for segment in segments if not storage.exists(f"{segment.index_url}.json")]:
            cluster().map("indexing", partial(_build, queries.segments[0]), missing)
        return Catalogue([replace(s, tuning=_Tuning.read(f"{s.index_url}.json")) for s in segments])

    def top(
        self, queries: Array, k: int, barred_counts: Array, barred: Callable[[Array, Array], Array]
    ) -> tuple[Array, Array]:
        """Scores and names, [queries, k], best first; −∞ where the catalogue runs out.

        `barred(query positions, names)` marks what a query must not get: at most its `barred_counts`.
        """
        scores, names = np.full((len(queries), k), -np.inf, np.float32), np.zeros((len(queries), k), np.int64)
        depths = k + 2 ** np.ceil(np.log2(np.maximum(barred_counts, 1))).astype(np.int64)  # few distinct ones
        for segment in self.segments:
            index = segment.open()
            for depth in np.unique(depths).tolist():
                alike, depth = np.flatnonzero(depths == depth), min(depth, index.ntotal)
                for rows in np.array_split(alike, min(len(alike), 1 + len(alike) * depth // _RESULTS)):
                    found, positions = _search(index, queries[rows], depth)
                    found_names = segment.names(positions)
                    found[barred(np.repeat(rows, depth), found_names.ravel()).reshape(found.shape)] = -np.inf
                    both = np.hstack([scores[rows], found])
                    best = np.argsort(-both, axis=1, kind="stable")[:, :k]
                    scores[rows] = np.take_along_axis(both, best, axis=1)
                    names[rows] = np.take_along_axis(np.hstack([names[rows], found_names]), best, axis=1)
        return scores, names


def _search(index: Any, queries: Array, depth: int) -> tuple[Array, Array]:
    scores, positions = index.search(queries, depth)
    if len(short := np.flatnonzero(positions[:, -1] < 0)):  # the probed lists held too few
        everywhere = faiss.SearchParametersIVF(nprobe=index.nlist)
        scores[short], positions[short] = index.search(queries[short], depth, params=everywhere)
    return scores, positions


def _build(queries: Segment, segment: Segment) -> None:
    """Cluster the vectors, then probe more clusters until the recall is enough."""
    assert segment.index_url
    vectors, rng = segment.vectors(), np.random.default_rng(0)
    lists = max(1, min(round(math.sqrt(len(vectors))), len(vectors) // 64))
    index = faiss.index_factory(vectors.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1
    index.train(vectors[rng.permutation(len(vectors))[: 64 * lists]])
    index.add(vectors)

    url, rows = next(iter(queries.urls.values())), queries.rows[0]  # a part is a random share of the nodes
    trial = read_embeddings(url, np.sort(rng.permutation(rows)[:_TRIAL_QUERIES]))
    k = min(_TRIAL_K, len(vectors))
    bars = faiss.knn(trial, vectors, k, faiss.METRIC_INNER_PRODUCT)[0][:, -1:] - 1e-6  # a tie is as good

    def recall(half: int) -> float:
        return float(np.mean(index.search(np.ascontiguousarray(trial[half::2]), k)[0] >= bars[half::2]))

    while index.nprobe < lists and recall(0) < TARGET_RECALL + 0.01:
        index.nprobe = min(lists, math.ceil(1.4 * index.nprobe))
    with storage.writing(segment.index_url, keep_copy=True) as path:
        faiss.write_index(index, path)
    _Tuning(probes=index.nprobe, recall=recall(len(trial) > 1)).write(f"{segment.index_url}.json")
