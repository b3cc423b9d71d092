"""The top k items of every query node, part by part, as Parquet."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.infer.only import Listing, find_nodes
from shardsage.job import Job
from shardsage.publish.folders import Folder
from shardsage.publish.manifest import RunManifest
from shardsage.publish.reading import RunTable, check_type, read_embeddings, read_ids
from shardsage.sampling.batch import EdgeSet
from shardsage.sampling.links import Links, link_lists
from shardsage.serve.catalogue import Catalogue
from shardsage.storage.records import FileChecksum, Outcome, Record, digest
from shardsage.storage.workdir import Workdir
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.id_types import as_published
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Layout, Snapshot, Split

_VALUES_AT_ONCE = 1 << 24  # of the queries' vectors, or of their lists


class Recommendations(Record):
    """A complete table of recommendations. It is written after all of its files."""

    version: Literal[1] = 1
    run: str
    query_type: str
    item_type: str
    k: int
    search: Literal["exact", "approximate"]
    recall: float | None = None
    """Of an approximate search: the measured share of the exact top 20 that it finds."""
    rows: int
    files: dict[str, FileChecksum]


def recommended_relation(job: Job) -> str:
    if not job.target_relation:
        raise JobError(f"Set train.relation to the edges to recommend: {' or '.join(job.edges)}.")
    return job.target_relation


@dataclass(frozen=True)
class Request:
    relation: str
    query_type: str
    item_type: str
    k: int
    exact: bool = False
    include_seen: bool = False
    among: Listing | None = None  # the only items
    only: Listing | None = None  # the only queries

    @staticmethod
    def of(
        job: Job, run: RunManifest, query_type: str | None, among: str | None, only: str | None, **options: Any
    ) -> "Request":
        """`among` and `only` are URLs of tables."""
        check_type(run, query_type)
        relation = recommended_relation(job)
        (src_type, dst_type), table = job.end_types(relation), job.edges[relation]
        query_type = query_type or src_type

        def listing(url: str | None, option: str, node_type: str) -> Listing | None:
            columns = [table.dst if option == "--among" or node_type != src_type else table.src]
            columns += [job.nodes[node_type].id] if node_type in job.nodes else []
            return Listing.read(job, url, option, [*columns, "id"]) if url else None

        options |= {"among": listing(among, "--among", dst_type), "only": listing(only, "--only", query_type)}
        return Request(relation, query_type, dst_type, **options)

    def folder(self, workdir: Workdir, run: RunManifest) -> Folder:
        name = (
            f"{self.query_type}-{self.relation}-top{self.k}{'-exact' * self.exact}{'-seen' * self.include_seen}"
        )
        if self.among or self.only:
            name += f"-{digest([listing and listing.digest for listing in (self.among, self.only)])}"
        return Folder(workdir, run.run, f"{workdir.recommendations(run.run)}/{name}")


def _places(listing: Listing, table: RunTable, option: str, node_type: str) -> Array:
    """Rising. A stock list may well hold items that the graph lacks, but each query needs an answer."""
    wanted = listing.ids.filter(pc.equal(listing.types, node_type)) if listing.types else listing.ids
    places = table.find(wanted)
    unknown = wanted.filter(places == ids.MISSING)
    unknown = unknown.filter(pc.not_equal(unknown, listing.heading)) if listing.heading else unknown
    examples = ", ".join(map(repr, unknown[:5].to_pylist()))
    problem = (
        f"{option}: {len(unknown):,} ids in {listing.url} are no {node_type} of the run, such as {examples}"
    )
    if (places == ids.MISSING).all():
        raise JobError(f"{option}: {listing.url} lists no {node_type} of the run.")
    if len(unknown) and option == "--only":
        raise JobError(f"{problem}. Leave them out, or embed them first.")
    if len(unknown):
        progress.say(f"{problem}. They are left out")
    return np.unique(places[places != ids.MISSING])


def recommended(workdir: Workdir, run: RunManifest, request: Request) -> dict[str, Any] | None:
    """The lists that an earlier command wrote, if they are whole."""
    done = Recommendations.find_whole((folder := request.folder(workdir, run)).manifest)
    if done and all(file.is_whole(f"{folder.url}/{path}") for path, file in done.files.items()):
        return _summary(folder, done)
    return None


def _summary(folder: Folder, done: Recommendations) -> dict[str, Any]:
    return {"path": folder.url, **done.model_dump(exclude={"version", "files"}, exclude_none=True)}


def recommend(store: Store, run: RunManifest, request: Request) -> dict[str, Any]:
    """What has been seen comes from the store's graph, which after a rollback is later than the run's."""
    workdir, folder, snapshot = store.workdir, request.folder(store.workdir, run), store.snapshot
    queries, items = (RunTable.of(workdir, run, name) for name in (request.query_type, request.item_type))
    among = _places(request.among, items, "--among", request.item_type) if request.among else None
    only = ids.by_part(_places(request.only, queries, "--only", request.query_type)) if request.only else {}
    relation = snapshot.relation(request.relation)
    alike = request.query_type == request.item_type != relation.src_type
    catalogue = Catalogue.of(items, run.dim, among, by_cosine=alike)
    if not request.exact:
        catalogue = catalogue.indexed(workdir, queries, lambda: store.executor)
    bars_seen = request.query_type == relation.src_type and not request.include_seen
    seen = seen_lists(store, request.relation) if bars_seen else None
    later = None if snapshot.manifest.id == run.graph else snapshot
    request = replace(request, among=None, only=None)  # tasks get the places, and not the ids
    writer = _Writer(folder.url, request, queries, items, run.dim, catalogue, seen, later, workdir.lease.check)
    outcomes, reader, shards = (
        store.folder("recommended", folder.url),
        store.reader(),
        list(only or queries.parts),
    )
    if not folder.claim(digest(run.created, snapshot.manifest.id), list(map(_file_name, shards))):
        workdir.clear(outcomes)
    task = partial(_write_once, writer, outcomes, workdir.url, reader)
    written = store.executor.map(
        "recommending", task, [(shard, only.get(shard)) for shard in shards], list(map(reader.host_of, shards))
    )
    files = {_file_name(shard): checksum for shard, checksum in zip(shards, written, strict=True)}
    done = Recommendations(
        run=run.run,
        query_type=request.query_type,
        item_type=request.item_type,
        k=request.k,
        rows=sum(file.rows for file in written),
        files=files,
        **catalogue.facts,
    )
    folder.complete(done, (f"{folder.url}/{path}" for path in files))
    folder.settle()
    workdir.clear(outcomes)
    return _summary(folder, done)


def seen_lists(store: Store, relation: str) -> Adjacency:
    """Every edge that the user did not mark val or test, whatever its weight."""
    return link_lists(store, Links(store.snapshot.relation(relation), None), [Split.TRAIN], positive=False)


def stored_ids(layout: Layout, node_type: str) -> dict[int, pa.Array]:
    """Mapped, by part."""
    return {part: layout.nodes.read(part)["id"] for part in layout.parts_of(node_type)}


def seen_places(stored: dict[int, pa.Array], items: RunTable, nodes: Array) -> Array:
    """Where the store's items stand in a run, which may be of another graph."""
    distinct, positions = np.unique(nodes, return_inverse=True)
    item_ids = [stored[part].take(rows) for part, rows in ids.by_part(distinct).items()]
    return items.find(pa.concat_arrays(item_ids))[positions] if item_ids else distinct


def _file_name(shard: int) -> str:
    return f"part-{shard:05d}.parquet"


@dataclass(frozen=True)
class _Writer:
    folder: str
    request: Request
    queries: RunTable
    items: RunTable
    dim: int
    catalogue: Catalogue
    seen: Adjacency | None
    later: Snapshot | None  # the store's graph, unless the run has its rows in the same places
    guard: Callable[[], None]

    def write(self, reader: Reader, shard: int, chosen: Array | None) -> dict[str, FileChecksum]:
        path = self.queries.parts[shard].verified()
        query_ids = read_ids(path)
        rows, places = self._seen_pairs(reader, shard, query_ids)
        if self.request.query_type == self.request.item_type:  # no node is its own neighbour
            everyone = np.arange(len(query_ids))
            rows, places = np.append(rows, everyone), np.append(places, ids.numbers(shard, everyone))
        barred, counts = EdgeSet(rows, places, directed=True), np.bincount(rows, minlength=len(query_ids))
        asked = np.arange(len(query_ids)) if chosen is None else chosen
        k, written = self.request.k, 0

        def lists(asked: Array) -> pa.Table:
            scores, best = self.catalogue.top(
                read_embeddings(path, asked), k, counts[asked], lambda own, at: barred.has(asked[own], at)
            )
            rows, ranks = np.nonzero(np.isfinite(scores))
            columns = {
                "id": as_published(query_ids.take(asked[rows]), self.queries.id_type),
                "rank": (ranks + 1).astype(np.int32),
                "item": self.items.ids_at(best[rows, ranks]),
                "score": scores[rows, ranks],
            }
            return pa.table(columns)

        tables = map(lists, np.array_split(asked, -(-len(asked) // (_VALUES_AT_ONCE // max(4 * k, self.dim)))))
        with storage.writing(url := f"{self.folder}/{_file_name(shard)}") as draft:
            with pq.ParquetWriter(draft, (table := next(tables)).schema) as writer:
                while table is not None:
                    writer.write_table(table)
                    written, table = written + len(table), next(tables, None)
            checksum = FileChecksum.of(draft, written, published=True)
            self.guard()
        return {url: checksum}

    def _seen_pairs(self, reader: Reader, shard: int, query_ids: pa.ChunkedArray) -> tuple[Array, Array]:
        """Each query's row beside the place of each item that it has seen."""
        layout, request = reader.layout, self.request
        if not self.seen:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        if not self.later:
            lists = reader.sample(self.seen, layout.numbers(layout.parts_of(request.query_type)[shard]))
            shards = ids.parts_of(lists.nodes) - layout.parts_of(request.item_type).start
            return lists.targets.astype(np.int64), ids.numbers(shards, ids.rows_of(lists.nodes))
        nodes = find_nodes(self.later, reader, request.query_type, query_ids.combine_chunks())[0]
        lists = reader.sample(self.seen, nodes[known := np.flatnonzero(nodes != ids.MISSING)])
        return known[lists.targets], seen_places(stored_ids(layout, request.item_type), self.items, lists.nodes)


def _write_once(
    writer: _Writer, outcomes: str, root: str, reader: Reader, part: tuple[int, Array | None]
) -> FileChecksum:
    (checksum,) = Outcome.once(
        f"{outcomes}/{part[0]}.json", root, partial(writer.write, reader, *part)
    ).files.values()
    return checksum
