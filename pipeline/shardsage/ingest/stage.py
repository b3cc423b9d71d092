"""Ingest: nodes go to their shards first, then edges and questions, whose ends are looked up in those shards.

A snapshot is built in a folder named after its inputs, where a rerun finds its tasks' outcomes.
"""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.ingest import edges, labels, nodes, notes
from shardsage.ingest.identity import graph_id
from shardsage.ingest.inputs import Inputs
from shardsage.ingest.plan import EdgePlan, LabelPlan, NodePlan, Plan, answer_columns, described
from shardsage.ingest.time_units import check_time_units
from shardsage.job import Job
from shardsage.runtime.executor import Executor
from shardsage.storage.records import FileChecksum, Outcome, digest
from shardsage.storage.workdir import Workdir
from shardsage.store.exchange import Inbox
from shardsage.store.pairs import Packing
from shardsage.store.placement import map_parts, open_reader
from shardsage.store.reader import Reader
from shardsage.store.sending import Scatter, send
from shardsage.store.snapshot import MANIFEST, LabelSet, Layout, Manifest, NodeType, Relation, Snapshot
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
        node_types = [
            build.nodes(node_plan, pieces, [*plan.edges, *plan.labels]) for node_plan, pieces in plan.nodes
        ]
        packing = Packing.fitting(max(max(t.rows) for t in node_types), len(layout.parts))
        relations = [build.edges(edge_plan, pieces, packing) for edge_plan, pieces in plan.edges]
        label_sets = [build.labels(label_plan, pieces) for label_plan, pieces in plan.labels]
        check_time_units(job, plan, layout, executor)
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
        labels=label_sets,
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
        self, plan: NodePlan, pieces: list[Piece], sources: list[tuple[EdgePlan | LabelPlan, list[Piece]]]
    ) -> NodeType:
        step, shards, parts = f"nodes/{plan.name}", self.layout.shards, self.layout.parts_of(plan.name)

        def scatter() -> Callable[[Reader, int], Any]:
            listed, _ = self._send(step, plan.name, shards, partial(nodes.scatter_listed, plan, shards), pieces)
            mentioned = []
            for source, its_pieces in sources:
                brings = plan.table is None or source.table.unknown_nodes == "add"
                if brings and any(end.name == plan.name for _, end in source.ends):
                    task = partial(nodes.scatter_mentioned, plan, shards, source)
                    label = f"{plan.name} ids in {source.key}"
                    mentioned.append(self._send(step, label, shards, task, its_pieces)[0])
            return partial(nodes.build_part, plan, self.base, listed, mentioned)

        built, table = self._exchange(step, plan.name, scatter, parts), plan.table
        if table and plan.mentioned:
            self.listed[plan.name] = sum(done.count for done in built)
        return NodeType(
            name=plan.name,
            id_type=str(plan.id_type),
            rows=[
                done.files[self.layout.nodes.url(part)].rows for part, done in zip(parts, built, strict=True)
            ],
            attributes=answer_columns(table) if table else [],
            **described(plan.features),
        )

    def edges(self, plan: EdgePlan, pieces: list[Piece], packing: Packing) -> Relation:
        shuffle = edges.shuffle_for(plan, self.layout, packing)
        built, self.dropped[plan.name] = self._with_ends(
            plan,
            pieces,
            shuffle.parts,
            partial(edges.scatter, plan, open_reader(self.executor, self.layout), shuffle),
            partial(edges.build_part, plan.name, self.base, shuffle),
        )
        return plan.relation.model_copy(update={"entries": sum(done.count for done in built)})

    def labels(self, plan: LabelPlan, pieces: list[Piece]) -> LabelSet:
        built, self.dropped[plan.key] = self._with_ends(
            plan,
            pieces,
            self.layout.parts_of(plan.ends[0][1].name),
            partial(labels.scatter, plan, open_reader(self.executor, self.layout)),
            partial(labels.build_part, plan, self.base),
        )
        return plan.stored([done.count for done in built])

    def _with_ends(
        self,
        plan: EdgePlan | LabelPlan,
        pieces: list[Piece],
        parts: Sequence[int],
        task: Scatter[Piece],
        build: Callable[[Inbox, Reader, int], Outcome],
    ) -> tuple[list[Outcome], int]:
        """Store a table whose ids are looked up among the nodes. Also returns how many rows were dropped."""
        step = plan.key.replace(".", "/", 1)
        tally = f"{self.outcomes}/{step}/dropped.json"

        def scatter() -> Callable[[Reader, int], Any]:
            inbox, unknown = self._send(step, plan.name, len(parts), task, pieces)
            edges.check_unknown(plan, unknown)
            Outcome(count=unknown.count).write(tally)
            return partial(build, inbox)

        built = self._exchange(step, plan.name, scatter, parts)
        if dropped := Outcome.read(tally).count:
            progress.say(f"Dropped {dropped:,} {plan.name} {plan.noun}s that lead to unknown nodes")
        return built, dropped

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
