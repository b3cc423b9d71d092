"""One node type's vectors as FAISS indexes of bounded size: exact when small, inverted lists when large."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import faiss
import numpy as np

from shardsage import storage
from shardsage.publish.reading import Part, RunTable, read_embeddings, unit_length
from shardsage.runtime.executor import Executor
from shardsage.storage.records import Record, digest
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.csr import offsets_of
from shardsage.store.native import Array

MAX_EXACT = 200_000  # items
TARGET_RECALL = 0.95
_SEGMENT_VALUES = 1 << 27
_READ_VALUES = 1 << 24
_TRIAL_QUERIES, _TRIAL_K = 1_000, 20
_RESULTS = 1 << 22  # of one call to FAISS


class _Index(Record):
    """Written beside an index, once that is whole."""

    probes: int
    recall: float
    checksum: str


@dataclass(frozen=True)
class _Piece:
    shard: int
    part: Part
    rows: range | Array  # rising


@dataclass(frozen=True)
class _Exact:
    """In the place of FAISS's flat index, which would copy the vectors."""

    vectors: Array

    def search(self, queries: Array, depth: int) -> tuple[Array, Array]:
        return tuple(faiss.knn(queries, self.vectors, depth, faiss.METRIC_INNER_PRODUCT))


@dataclass(frozen=True)
class Segment:
    """As many of the type's rows as one process holds at a time."""

    pieces: list[_Piece]
    dim: int
    by_cosine: bool
    index_url: str | None = None  # None searches exactly
    index: _Index | None = None

    @cached_property
    def _starts(self) -> Array:
        return offsets_of(np.array([len(piece.rows) for piece in self.pieces]))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def vectors(self) -> Array:
        out, run = np.empty((len(self), self.dim), np.float32), 1 + _READ_VALUES // self.dim
        for piece, start in zip(self.pieces, self._starts, strict=False):
            path = piece.part.verified()
            for first in range(0, len(piece.rows), run):
                rows = _as_array(piece.rows[first : first + run])
                out[start + first : start + first + len(rows)] = self.scaled(read_embeddings(path, rows))
        return out

    def scaled(self, vectors: Array) -> Array:
        return unit_length(vectors) if self.by_cosine else vectors

    def with_index(self, url: str) -> "Segment":
        """Without `index` if none is there, or a damaged one."""
        found = _Index.find_whole(f"{url}.json")
        return replace(
            self, index_url=url, index=found if found and storage.is_intact(url, found.checksum) else None
        )

    def open(self) -> Any:
        if self.index_url and self.index:
            if not storage.is_local(self.index_url):
                storage.is_intact(self.index_url, self.index.checksum)  # renews this host's copy if it is not
            index = faiss.read_index(storage.local_copy(self.index_url), faiss.IO_FLAG_MMAP_IFC)
            index.nprobe = self.index.probes
            return index
        return _Exact(self.vectors())

    def places(self) -> Array:
        """Of its rows, by position."""
        return np.concatenate([ids.numbers(piece.shard, _as_array(piece.rows)) for piece in self.pieces])


def _as_array(rows: range | Array) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


@dataclass(frozen=True)
class Catalogue:
    segments: list[Segment]
    open_indexes: tuple[tuple[Any, Array], ...] = ()
    """Each with its places. Without them, a search holds one at a time."""

    @staticmethod
    def of(items: RunTable, dim: int, among: Array | None = None, *, by_cosine: bool = False) -> "Catalogue":
        """`among` has the rising places of the only rows that count.

        A recommender's vector is long where its item is popular, so what is alike shows `by_cosine`.
        """
        whole = {shard: range(part.checksum.rows) for shard, part in items.parts.items()}
        segments: list[list[_Piece]] = []
        most, room = _SEGMENT_VALUES // dim, 0
        for shard, rows in (whole if among is None else ids.by_part(among)).items():
            for first in range(0, len(rows), most):
                if len((piece := _Piece(shard, items.parts[shard], rows[first : first + most])).rows) > room:
                    segments.append([])
                    room = most
                segments[-1].append(piece)
                room -= len(piece.rows)
        return Catalogue([Segment(pieces, dim, by_cosine) for pieces in segments])

    @property
    def facts(self) -> dict[str, Any]:
        """`recall` is the share of the exact top 20 that the index found, for queries it was not tuned on."""
        if not (indexes := [segment.index for segment in self.segments if segment.index]):
            return {"search": "exact"}
        return {"search": "approximate", "recall": float(np.mean([index.recall for index in indexes]))}

    def indexed(self, workdir: Workdir, queries: RunTable, executor: Callable[[], Executor]) -> "Catalogue":
        """With approximate indexes if it is large. They are built once for its rows, tuned on these queries."""
        if sum(map(len, self.segments)) <= MAX_EXACT:
            return self
        trial = next(iter(queries.parts.values()))  # a part is a random share of the nodes
        contents = [
            [(piece.part.checksum, storage.hash_of(_as_array(piece.rows))) for piece in segment.pieces]
            for segment in self.segments
        ]
        folder = f"{workdir.cache}/index-{digest(contents, trial.checksum, self.segments[0].by_cosine)}"
        segments = [segment.with_index(f"{folder}/{i}.faiss") for i, segment in enumerate(self.segments)]
        missing = [segment for segment in segments if not segment.index]
        built = iter(executor().map("indexing", partial(_build, trial), missing) if missing else ())
        return Catalogue([replace(segment, index=segment.index or next(built)) for segment in segments])

    def opened(self) -> "Catalogue":
        return Catalogue(self.segments, tuple((own.open(), own.places()) for own in self.segments))

    def top(
        self, queries: Array, k: int, barred_counts: Array, barred: Callable[[Array, Array], Array]
    ) -> tuple[Array, Array]:
        """Scores and places, [queries, k], best first; −∞ where the catalogue runs out.

        `barred(query positions, places)` marks what a query must not get: at most its `barred_counts`.
        """
        scores, places = np.full((len(queries), k), -np.inf, np.float32), np.zeros((len(queries), k), np.int64)
        queries = self.segments[0].scaled(queries)
        depths = k + 2 ** np.ceil(np.log2(np.maximum(barred_counts, 1))).astype(np.int64)  # few distinct ones
        for i, segment in enumerate(self.segments):
            index, own_places = (
                self.open_indexes[i] if self.open_indexes else (segment.open(), segment.places())
            )
            for depth in np.unique(depths).tolist():
                alike, depth = np.flatnonzero(depths == depth), min(depth, len(segment))
                for rows in np.array_split(alike, min(len(alike), 1 + len(alike) * depth // _RESULTS)):
                    found, positions = _search(index, queries[rows], depth)
                    found_places = own_places[positions]
                    found[barred(np.repeat(rows, depth), found_places.ravel()).reshape(found.shape)] = -np.inf
                    both = np.hstack([scores[rows], found])
                    best = np.argsort(-both, axis=1, kind="stable")[:, :k]
                    scores[rows] = np.take_along_axis(both, best, axis=1)
                    places[rows] = np.take_along_axis(np.hstack([places[rows], found_places]), best, axis=1)
            del index  # before the next is opened
        return scores, places


def _search(index: Any, queries: Array, depth: int) -> tuple[Array, Array]:
    scores, positions = index.search(queries, depth)
    if len(short := np.flatnonzero(positions[:, -1] < 0)):  # the probed lists held too few
        everywhere = faiss.SearchParametersIVF(nprobe=index.nlist)
        scores[short], positions[short] = index.search(queries[short], depth, params=everywhere)
    return scores, positions


def _build(queries: Part, segment: Segment) -> _Index:
    """Cluster the vectors, then probe more clusters until the recall is enough."""
    assert segment.index_url
    vectors, rng = segment.vectors(), np.random.default_rng(0)
    lists = max(1, min(round(math.sqrt(len(vectors))), len(vectors) // 64))
    index = faiss.index_factory(vectors.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1
    index.train(vectors[rng.permutation(len(vectors))[: 64 * lists]])
    index.add(vectors)

    rows = np.sort(rng.permutation(queries.checksum.rows)[:_TRIAL_QUERIES])
    trial = segment.scaled(read_embeddings(queries.verified(), rows))
    k = min(_TRIAL_K, len(vectors))
    bars = faiss.knn(trial, vectors, k, faiss.METRIC_INNER_PRODUCT)[0][:, -1:] - 1e-6  # a tie is as good

    def recall(half: int) -> float:
        return float(np.mean(index.search(np.ascontiguousarray(trial[half::2]), k)[0] >= bars[half::2]))

    while index.nprobe < lists and recall(0) < TARGET_RECALL + 0.01:
        index.nprobe = min(lists, math.ceil(1.4 * index.nprobe))
    with storage.writing(segment.index_url, keep_copy=True) as path:
        with open(path, "wb") as file:  # FAISS would not notice a disk that fills as it closes a file
            faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
        built = _Index(probes=index.nprobe, recall=recall(len(trial) > 1), checksum=storage.checksum(path))
    built.write(f"{segment.index_url}.json")
    return built
