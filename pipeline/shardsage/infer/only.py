"""A run of listed nodes, at a cost that follows their neighbourhoods."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage import progress, storage
from shardsage.errors import JobError, suggest
from shardsage.infer.passes import TRIAL_NODES, Inference, Work
from shardsage.infer.writing import Writer, perform
from shardsage.job import Job
from shardsage.job.tables import TableFile
from shardsage.publish.manifest import file_path
from shardsage.storage.records import Outcome, digest
from shardsage.store import ids
from shardsage.store.cache import Store
from shardsage.store.id_types import converted, named, stored_type
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Snapshot
from shardsage.tables.columns import Rows, id_family
from shardsage.tables.contents import folded
from shardsage.tables.reading import Role, contents_of, find_files, survey
from shardsage.tables.types import TEXTS, plain

MAX_LISTED = 20_000_000
_FILE_ROWS = 50_000

Listed = tuple[Array, pa.Array]  # node numbers, and their ids


@dataclass(frozen=True)
class Listing:
    """The user's table of ids, with a `type` column if it has one."""

    url: str
    ids: pa.Array
    types: pa.Array | None
    heading: str | None = None  # the first of the ids, if it may be a column's name instead

    @staticmethod
    def read(job: Job, path: str, option: str = "--only", columns: Sequence[str] = ()) -> "Listing":
        """The ids are in the first of `columns` that the table has, or in its only column."""
        table = TableFile(path=storage.absolute(path, os.getcwd()))
        files = find_files(option, table.path)
        first = [contents_of(file, table, ()) for file in files[:1] if file.size]
        names = {folded(name): name for contents in first for name in contents.names if name}
        likely = list(map(folded, columns or ("id", *(nodes.id for nodes in job.nodes.values()))))
        column, heading = next((name for name in likely if name in names), None), None
        if not column and len(names) == 1 and first[0].header:  # a bare list, unless its first line is no id
            (heading,) = names.values()
            table, names = table.model_copy(update={"columns": ["id"]}), {}
        column = column or (next(iter(names)) if len(names) == 1 else "id")
        roles: dict[str, Role] = {column: "id", **({"type": "word"} if "type" in names else {})}
        found = survey(option, table, files, roles)
        if found.rows > MAX_LISTED:
            raise JobError(f"{option} lists about {found.rows:,} nodes. The limit is {MAX_LISTED:,}.")
        kind = pa.string() if found.types[column] in (pa.null(), *TEXTS) else found.types[column]
        id_family(kind, f"{option}: column '{column}'")
        pieces = [Rows(batch, piece, (column,)) for piece in found.pieces for batch in piece.batches()]
        if not pieces:
            raise JobError(f"{option}: {table.path} lists no nodes.")
        listed = pa.concat_arrays([rows.ids(column, kind).cast(stored_type(kind)) for rows in pieces])
        types = [rows.batch["type"].cast(pa.large_string()) for rows in pieces if "type" in roles]
        by_type = pa.concat_arrays(types) if types and len(job.node_types) > 1 else None
        return Listing(table.path, listed, by_type, None if (heading or "").lstrip("-").isdigit() else heading)

    @property
    def digest(self) -> str:
        columns = [column for column in (self.ids, self.types) if column is not None]
        return digest([storage.hash_of(ids.keys_of(column, np.uint64(0))) for column in columns])

    def find(self, store: Store) -> dict[str, Listed]:
        """By type, the listed nodes' numbers and ids, each once. An id without a type may find several."""
        for name in set(self.types.unique().to_pylist() if self.types else ()) - set(store.layout.types):
            raise JobError(f"--only: there is no node type '{name}'. {suggest(str(name), store.layout.types)}")
        found, known = {}, np.zeros(len(self.ids), bool)
        for name in store.layout.types:
            numbers, typed = find_nodes(store.snapshot, store.reader(), name, self.ids)
            here = (numbers != ids.MISSING) & (np.asarray(pc.equal(self.types, name)) if self.types else True)
            known |= here
            nodes, firsts = np.unique(numbers[here], return_index=True)
            if len(nodes):
                found[name] = nodes, typed.filter(here).take(firsts)
        if self.heading and found and not known[0]:
            progress.say(f"--only: no node has the id {self.heading!r}, so that line counts as a header")
            known |= np.asarray(pc.equal(self.ids, self.heading))
        if not known.all():
            examples = ", ".join(map(repr, self.ids.filter(~known)[:5].to_pylist()))
            raise JobError(
                f"--only: {(~known).sum():,} ids in {self.url} are not in the graph, such as {examples}."
            )
        return found


def find_nodes(snapshot: Snapshot, reader: Reader, node_type: str, wanted: pa.Array) -> tuple[Array, pa.Array]:
    """Node numbers or MISSING, and the ids in the type that the store keeps. The text 7 finds the integer 7."""
    typed = converted(plain(wanted), named(snapshot.node_type(node_type).id_type))
    numbers = np.full(len(typed), ids.MISSING)
    keys = ids.keys_of(typed.drop_null(), snapshot.salt_of(node_type))
    numbers[np.asarray(typed.is_valid())] = reader.look_up(node_type, keys)
    return numbers, typed


def listed_files(found: dict[str, Listed]) -> dict[str, Listed]:
    """From each type's nodes to each file's."""
    return {
        file_path(name, index): (nodes[rows], own_ids.take(rows))
        for name, (nodes, own_ids) in found.items()
        for index, rows in enumerate(np.split(np.arange(len(nodes)), range(_FILE_ROWS, len(nodes), _FILE_ROWS)))
    }


def write_listed(inference: Inference, writer: Writer, files: dict[str, Listed]) -> list[Outcome]:
    store, everyone = inference.store, np.concatenate([nodes for nodes, _ in files.values()])

    def run(work: Work) -> list[Outcome]:
        reader = store.reader()
        hosts = [reader.host_of(int(ids.parts_of(nodes[:1])[0])) for nodes, _ in files.values()]
        task = partial(_write, writer, work, reader)
        return store.executor.map("embedding", task, list(files.items()), hosts, gpu=work.engine.gpu)

    trial = everyone[:: -(-len(everyone) // TRIAL_NODES)]
    return perform(inference, run, inference.batches_pay(trial, len(everyone)), 0)


def _write(writer: Writer, work: Work, reader: Reader, file: tuple[str, Listed]) -> Outcome:
    path, (nodes, own_ids) = file
    batches = writer.batches(work, reader, posixpath.dirname(path), nodes, own_ids)
    return Outcome(files=writer.write(path, batches, own_ids), count=len(nodes))
