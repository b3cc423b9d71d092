"""The top k items of every query node, part by part, as Parquet."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.publish.manifest import RUN_MANIFEST, RunManifest
from shardsage.publish.reading import ids_of, read_embeddings, read_ids
from shardsage.sampling.batch import EdgeSet
from shardsage.sampling.links import Links, link_lists
from shardsage.serve.catalogue import Catalogue
from shardsage.serve.similar import check_type
from shardsage.storage.records import FileChecksum, Record
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store
from shardsage.store.id_types import as_published
from shardsage.store.ids import ROW_BITS
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency
from shardsage.store.snapshot import Split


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


@dataclass(frozen=True)
class Request:
    relation: str
    query_type: str
    item_type: str
    k: int
    exact: bool

    @staticmethod
    def of(job: Job, run: RunManifest, query_type: str | None, k: int, exact: bool) -> "Request":
        check_type(run, query_type)
        if not job.target_relation:
            raise JobError(f"Set train.relation to the edges to recommend: {' or '.join(job.edges)}.")
        src_type, dst_type = job.end_types(job.target_relation)
        return Request(job.target_relation, query_type or src_type, dst_type, k, exact)

    def folder(self, job: Job, run: RunManifest) -> str:
        name = f"{self.query_type}-{self.relation}-top{self.k}{'-exact' * self.exact}"
        return f"{Workdir(job.workdir).recommendations(run.run)}/{name}"


def summary(folder: str, done: Recommendations) -> dict[str, Any]:
    return {"path": folder, **done.model_dump(exclude={"version", "files"}, exclude_none=True)}


def recommend(job: Job, store: Store, run: RunManifest, request: Request) -> dict[str, Any]:
    folder, relation = request.folder(job, run), store.snapshot.relation(request.relation)
    queries, catalogue = (
        Catalogue.of(store.workdir, run, name) for name in (request.query_type, request.item_type)
    )
    if not request.exact:
        catalogue = catalogue.indexed(store.workdir, run, queries, lambda: store.cluster)
    seen = None  # every edge that the user did not mark val or test, whatever its weight
    if request.query_type == relation.src_type:
        seen = link_lists(store, Links(relation, None), [Split.TRAIN], positive=False)
    first = store.layout.parts_of(request.query_type).start
    task = partial(_write_part, folder, request, run.id_types, queries, catalogue, seen)
    parts = [first + shard for shard in queries.urls]
    written = store.resume("recommending", store.folder("recommended", folder), task, parts)
    receipts = [receipt for outcome in written for receipt in outcome.files.values()]
    done = Recommendations(
        run=run.run,
        query_type=request.query_type,
        item_type=request.item_type,
        k=request.k,
        rows=sum(receipt.rows for receipt in receipts),
        files={_file_name(shard): receipt for shard, receipt in zip(queries.urls, receipts, strict=True)},
        **catalogue.facts,
    )
    done.write(f"{folder}/{RUN_MANIFEST}")
    storage.remove(store.folder("recommended", folder))
    return summary(folder, done)


def _file_name(shard: int) -> str:
    return f"part-{shard:05d}.parquet"


def _write_part(
    folder: str,
    request: Request,
    id_types: dict[str, str],
    queries: Catalogue,
    catalogue: Catalogue,
    seen: Adjacency | None,
    reader: Reader,
    part: int,
) -> dict[str, FileChecksum]:
    shard, nodes = part % reader.layout.shards, reader.layout.numbers(part)
    first_item = reader.layout.parts_of(request.item_type).start << ROW_BITS
    counts, ends, other_ends = np.ones(len(nodes), np.int64), nodes, nodes  # no node is its own neighbour
    if seen:
        lists = reader.sample(seen, nodes)
        counts += lists.counts
        ends, other_ends = np.append(nodes, nodes[lists.targets]), np.append(nodes, lists.nodes)
    known = EdgeSet(ends, other_ends, directed=True)

    def barred(rows: Array, names: Array) -> Array:
        return known.has(nodes[rows], names + first_item)

    scores, names = catalogue.top(read_embeddings(queries.urls[shard]), request.k, counts, barred)
    rows, ranks = np.nonzero(np.isfinite(scores))
    table = {
        "id": as_published(read_ids(queries.urls[shard]).take(rows), id_types[reader.layout.type_of(part)]),
        "rank": (ranks + 1).astype(np.int32),
        "item": ids_of(catalogue.urls, names[rows, ranks], id_types[request.item_type]),
        "score": scores[rows, ranks],
    }
    with storage.writing(url := f"{folder}/{_file_name(shard)}") as path:
        pq.write_table(pa.table(table), path)
        return {url: FileChecksum.of(path, len(rows), published=True)}
