"""Ingest: nodes go to their shards first, then edges, whose ends are looked up in those shards.

A snapshot is built in a folder named after its inputs, where a rerun finds its tasks' outcomes.
"""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.ingest import edges, nodes, notes
from shardsage.ingest.identity import graph_id
from shardsage.ingest.inputs import Inputs
from shardsage.ingest.plan import EdgePlan, NodePlan, Plan
from shardsage.job import Job
from shardsage.runtime.executor import Executor
from shardsage.storage.records import FileChecksum, Outcome, digest
from shardsage.storage.workdir import Workdir
from shardsage.store.exchange import Inbox
from shardsage.store.pairs import Packing
from shardsage.store.placement import map_parts, open_reader
from shardsage.store.reader import Reader
from shardsage.store.sending import Scatter, send
from shardsage.store.snapshot import MANIFEST, Layout, Manifest, NodeType, Relation, Snapshot
from shardsage.tables.reading import Piece

_TASK_BYTES = 1 << 29  # a worker with its libraries and one piece of a table


def announce(workdir: Workdir, inputs: Inputs, plan: Plan) -> None:
    """Say what the ingest will need, and refuse it if the disk lacks the room."""
    store, exchange = plan.sizes
    progress.say(
        f"{'Adding' if plan.base else 'Reading'} about {plan.rows('nodes'):,} node rows and "
        f"{plan.rows('edges'):,} edge rows: {plan.shards:,} shards, "
        f"{progress.size(_TASK_BYTES + 4 * store // plan.shards)} of memory for each CPU, "
        f"{progress.size(store + exchange)} of disk"
    )
    storage.check_room(workdir.graphs.entry(_name(inputs, plan)), store + exchange, "Ingest")


def _name(inputs: Inputs, plan: Plan) -> str:
    return digest(inputs.digest, plan.shards, plan.base and plan.base.manifest.id)


def ingest(
    job: Job, workdir: Workdir, inputs: Inputs, plan: Plan, executor: Executor, run_id: str | None
) -> Snapshot:
    """Build a snapshot beside the current one, and switch over once it is whole. Needs the role `store`."""
    name = _name(inputs, plan)
    if name in workdir.lease.others() and (shared := Snapshot.named(workdir, name)):  # still in use
        workdir.graphs.point_at(name)
        return shared
    workdir.keep_only(workdir.graphs.url, [name, workdir.graphs.current()])
    layout = Layout(workdir.graphs.entry(name), tuple(job.node_types), plan.shards)
    build = _Build(
        workdir,
        executor,
        layout,
        plan.base.layout if plan.base else None,
        resumes=storage.exists(layout.folder),
    )
    try:
        node_types = [build.nodes(node_plan, pieces, plan.edges) for node_plan, pieces in plan.nodes]
        packing = Packing.fitting(max(max(t.rows) for t in node_types), len(layout.parts))
        relations = [build.edges(edge_plan, pieces, packing) for edge_plan, pieces in plan.edges]
        if inputs.have_changed(job):
            raise JobError("The tables changed while they were read. Run again once they are complete.")
    except JobError:
        workdir.clear(layout.folder)
        raise
    notes.say(build.notes)
    manifest = Manifest(
        id="",
        inputs=inputs.digest,
        settings=inputs.settings,
        run_id=run_id,
        shards=plan.shards,
        id_salt=job.graph.id_salt,
        node_types=node_types,
        relations=relations,
        sources=inputs.sources,
        schemas=plan.schemas,
        listed=build.listed,
        dropped={
            name: count + (plan.base.manifest.dropped[name] if plan.base else 0)
            for name, count in build.dropped.items()
        },
        files=build.files,
    )
    own_id = graph_id(Snapshot(layout.folder, manifest), Snapshot.current(workdir), executor)
    manifest = manifest.model_copy(update={"id": own_id})
    workdir.lease.commit(f"{layout.folder}/{MANIFEST}", manifest.to_bytes())
    workdir.graphs.point_at(name)
    for temporary in (build.outcomes, layout.moved.folder):
        workdir.clear(temporary)
    workdir.keep_only(workdir.graphs.url, [name])
    if not workdir.lease.others():  # which may be about to read their own
        read = {posixpath.basename(file.url) for files in inputs.files.values() for file in files}
        workdir.keep_only(workdir.tables, read)
    return Snapshot(layout.folder, manifest)


def summary(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "graph": snapshot.manifest.id,
        "nodes": snapshot.node_count,
        "edges": snapshot.edge_count,
        "shards": snapshot.manifest.shards,
    }


@dataclass
class _Build:
    workdir: Workdir
    executor: Executor
    layout: Layout
    base: Layout | None
    resumes: bool
    files: dict[str, FileChecksum] = field(default_factory=dict)
    listed: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)

    @property
    def outcomes(self) -> str:
        return f"{self.layout.folder}/receipts"

    @property
    def notes(self) -> str:
        return f"{self.outcomes}/notes"

    def nodes(
        self, plan: NodePlan, pieces: list[Piece], relations: list[tuple[EdgePlan, list[Piece]]]
    ) -> NodeType:
        step, shards, parts = f"nodes/{plan.name}", self.layout.shards, self.layout.parts_of(plan.name)

        def scatter() -> Callable[[Reader, int], Any]:
            listed, _ = self._send(step, plan.name, shards, partial(nodes.scatter_listed, plan, shards), pieces)
            mentioned = []
            for edge_plan, edge_pieces in relations:
                brings = plan.table is None or edge_plan.table.unknown_nodes == "add"
                if brings and plan.name in (edge_plan.src.name, edge_plan.dst.name):
                    task = partial(nodes.scatter_mentioned, plan, shards, edge_plan)
                    label = f"{plan.name} ids in {edge_plan.name}"
                    mentioned.append(self._send(step, label, shards, task, edge_pieces)[0])
            return partial(nodes.build_part, plan, self.base, listed, mentioned)

        built, table = self._exchange(step, plan.name, scatter, parts), plan.table
        if table and plan.mentioned:
            self.listed[plan.name] = sum(done.count for done in built)
        named = {"label": table.label, "split": table.split, "time": table.timestamp} if table else {}
        return NodeType(
            name=plan.name,
            id_type=str(plan.id_type),
            rows=[
                done.files[self.layout.nodes.url(part)].rows for part, done in zip(parts, built, strict=True)
            ],
            features={name: form.width for name, form in plan.features.items()},
            forms={name: form.holds for name, form in plan.features.items() if form.holds != "numbers"},
            attributes=[name for name, column in named.items() if column],
        )

    def edges(self, plan: EdgePlan, pieces: list[Piece], packing: Packing) -> Relation:
        step, shuffle = f"edges/{plan.name}", edges.shuffle_for(plan, self.layout, packing)
        tally = f"{self.outcomes}/{step}/dropped.json"

        def scatter() -> Callable[[Reader, int], Any]:
            task = partial(edges.scatter, plan, open_reader(self.executor, self.layout), shuffle)
            inbox, unknown = self._send(step, plan.name, len(shuffle.parts), task, pieces)
            edges.check_unknown(plan, unknown)
            Outcome(count=unknown.count).write(tally)
            return partial(edges.build_part, plan.name, self.base, shuffle, inbox)

        built = self._exchange(step, plan.name, scatter, shuffle.parts)
        self.dropped[plan.name] = dropped = Outcome.read(tally).count
        if dropped:
            progress.say(f"Dropped {dropped:,} {plan.name} edges that lead to unknown nodes")
        return plan.relation.model_copy(update={"entries": sum(done.count for done in built)})

    def _send(
        self, step: str, label: str, groups: int, task: Scatter[Piece], pieces: list[Piece]
    ) -> tuple[Inbox, Outcome]:
        folder = f"{self.layout.folder}/exchange/{step}/{digest(label)}"
        return send(
            self.executor,
            self.workdir,
            f"reading {label}",
            folder,
            groups,
            partial(notes.noting, self.notes, task),
            pieces,
        )

    def _exchange(
        self, step: str, label: str, scatter: Callable[[], Callable[[Reader, int], Any]], parts: Sequence[int]
    ) -> list[Outcome]:
        """Scatter, then build each part from what it was sent; neither, if an earlier run built them all."""
        folder, label = f"{self.outcomes}/{step}", f"storing {label}"
        found = map_parts(
            self.executor, label, partial(_find, folder), self.layout, parts if self.resumes else ()
        )
        if not (found and all(found)):
            found = map_parts(self.executor, label, partial(_build_once, folder, scatter()), self.layout, parts)
        self.workdir.clear(f"{self.layout.folder}/exchange/{step}")
        built = [outcome for outcome in found if outcome]
        for url, checksum in (file for outcome in built for file in outcome.files.items()):
            if not url.startswith(self.layout.moved.folder):
                self.files[url.removeprefix(f"{self.layout.folder}/")] = checksum
        return built


def _find(folder: str, reader: Reader, part: int) -> Outcome | None:
    return Outcome.intact(f"{folder}/{part}.json", reader.layout.folder)


def _build_once(folder: str, task: Callable[[Reader, int], Any], reader: Reader, part: int) -> Outcome | None:
    return Outcome.once(f"{folder}/{part}.json", reader.layout.folder, partial(task, reader, part))
