"""Ingest: nodes go to their shards first, then edges, whose ends are looked up in those shards."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from shardsage import progress, storage
from shardsage.cluster.tasks import Cluster
from shardsage.graph.files import Table
from shardsage.graph.pairs import Packing
from shardsage.graph.snapshot import MANIFEST, Layout, Manifest, NodeType, Relation, Snapshot
from shardsage.ingest import edges, nodes
from shardsage.ingest.plan import EdgePlan, Inputs, NodePlan, Plan
from shardsage.ingest.tables import Piece
from shardsage.job import Job
from shardsage.records import Receipt, digest
from shardsage.workdir import Workdir


def ingest(job: Job, workdir: Workdir, inputs: Inputs, plan: Plan, cluster: Cluster) -> Snapshot:
    """Build a new snapshot beside the current one, and switch over once it is whole."""
    name = uuid.uuid4().hex[:16]
    layout = Layout(workdir.graphs.entry(name), tuple(job.node_types), plan.shards)
    build = _Build(cluster, layout, f"{layout.folder}/exchange")
    try:
        node_types = [build.nodes(node_plan, pieces, plan.edges) for node_plan, pieces in plan.nodes]
        packing = Packing.fitting(max(max(t.rows) for t in node_types), len(layout.parts))
        relations = [build.edges(edge_plan, pieces, packing) for edge_plan, pieces in plan.edges]
        manifest = Manifest(
            id=digest(node_types, relations, build.files),
            inputs=inputs.digest,
            shards=plan.shards,
            id_salt=job.graph.id_salt,
            node_types=node_types,
            relations=relations,
            sources=inputs.sources,
            files=build.files,
        )
        manifest.write(f"{layout.folder}/{MANIFEST}")
    except BaseException:
        storage.remove(layout.folder)
        raise
    workdir.graphs.point_at(name)
    for other in set(workdir.graphs.names()) - {name}:
        storage.remove(workdir.graphs.entry(other))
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
    cluster: Cluster
    layout: Layout
    exchange: str
    files: dict[str, Receipt] = field(default_factory=dict)

    def nodes(
        self, plan: NodePlan, pieces: list[Piece], relations: list[tuple[EdgePlan, list[Piece]]]
    ) -> NodeType:
        shards, parts = self.layout.shards, self.layout.parts_of(plan.name)
        listed = self.cluster.map(
            f"reading {plan.name}", partial(nodes.scatter_listed, plan, shards), self._named("listed", pieces)
        )
        mentions = [
            (f"{self.exchange}/mentioned-{edge_plan.name}-{i}", edge_plan, piece)
            for edge_plan, edge_pieces in relations
            if plan.name in (edge_plan.src.name, edge_plan.dst.name)
            and (plan.table is None or edge_plan.table.unknown_nodes == "add")
            for i, piece in enumerate(edge_pieces)
        ]
        mentioned = self.cluster.map(
            f"finding {plan.name} ids", partial(nodes.scatter_mentioned, plan, shards), mentions
        )
        task = partial(nodes.build_part, plan, list(chain(*listed)), list(chain(*mentioned)))
        stored, indexed = zip(
            *self.cluster.map_parts(f"storing {plan.name}", task, self.layout, parts), strict=True
        )
        storage.remove(self.exchange)
        self._record(self.layout.nodes, parts, stored)
        self._record(self.layout.index, parts, indexed)
        table = plan.table
        named = {"label": table.label, "split": table.split, "time": table.timestamp} if table else {}
        return NodeType(
            name=plan.name,
            id_type=str(plan.id_type),
            rows=[receipt.rows for receipt in stored],
            features={name: width for name, (width, _) in plan.features.items()},
            attributes=[name for name, column in named.items() if column],
        )

    def edges(self, plan: EdgePlan, pieces: list[Piece], packing: Packing) -> Relation:
        scatter = partial(edges.scatter, plan, self.cluster.reader(self.layout), packing)
        scattered = self.cluster.map(f"reading {plan.name}", scatter, self._named(f"edges-{plan.name}", pieces))
        if dropped := edges.count_unknown(plan, scattered):
            progress.say(f"Dropped {dropped:,} {plan.name} edges that lead to unknown nodes")
        task = partial(edges.build_part, plan, packing, [url for result in scattered for url in result.urls])
        built = self.cluster.map_parts(f"storing {plan.name}", task, self.layout, self.layout.parts)
        storage.remove(self.exchange)
        self._record(self.layout.edges(plan.name), self.layout.parts, [receipt for receipt, _ in built])
        return Relation(
            name=plan.name,
            src_type=plan.src.name,
            dst_type=plan.dst.name,
            directed=plan.table.directed,
            messages=plan.table.messages,
            min_weight=plan.table.min_weight,
            entries=sum(entries for _, entries in built),
            attributes=list(edges.attribute_columns(plan.table)),
        )

    def _named(self, kind: str, pieces: list[Piece]) -> list[tuple[str, Piece]]:
        return [(f"{self.exchange}/{kind}-{i}", piece) for i, piece in enumerate(pieces)]

    def _record(self, table: Table, parts: range, receipts: Sequence[Receipt]) -> None:
        for part, receipt in zip(parts, receipts, strict=True):
            self.files[table.url(part).removeprefix(f"{self.layout.folder}/")] = receipt
