"""Defaults for a model that reads each relation's past."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from shardsage.store.snapshot import Snapshot
from shardsage.tasks.base import between

_FANOUT = 16
_EDGES = 256  # that the outer hop reads for one node of a question, as questions of two times share no row


def model_defaults(snapshot: Snapshot, asked: Collection[str], features: int) -> dict[str, Any]:
    """The outer fanout is what a budget allows: wide where the asked nodes have few edges, as payments do."""
    lists = defaultdict(list)  # by node type: each list's mean length, and the type that it leads to
    for relation in (relation for relation in snapshot.manifest.relations if relation.messages):
        ends = relation.dst_type, relation.src_type
        for own, other in (ends, ends[::-1])[: 1 if relation.directed else 2]:
            lists[own].append((relation.count / max(1, snapshot.node_type(own).count), other))
    # Nodes that are asked about are the more active ones, so their lists are taken as twice the mean.
    outer_lists = max(
        sum(min(2 * size, _FANOUT) * len(lists[other]) for size, other in lists[name]) for name in asked
    )
    return {
        "fanouts": [_FANOUT, max(2, min(_FANOUT, int(_EDGES / max(1, outer_lists))))],
        "dim": 64 if features < 256 else 128,
        "dense_layers": 1,
        "normalize": "none",
    }


def train_defaults(examples: int) -> dict[str, Any]:
    """Questions about one node at close times are much alike, so a few epochs have shown all there is."""
    return {
        "max_batch_size": 256 if examples < 100_000 else 512,
        "steps": between(examples, {250: 100, 1e4: 300, 1e5: 1000, 1e7: 20_000}),
        "learning_rate": 0.002,
        "average_weights": True,
    }
