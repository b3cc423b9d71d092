"""Defaults for a model that reads each relation's past."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from shardsage.store.snapshot import Snapshot
from shardsage.tasks.base import between, input_dropout

_WIDE, _NARROW = 16, 8  # fanouts. Strata let even the narrow one cover a whole past
_LISTS = 64  # that the outer hop reads for one node of a question, as questions of two times share no row
_RATE_WIDTH = 0.128  # the learning rate times the layers' width


def model_defaults(snapshot: Snapshot, asked: Collection[str], examples: int, features: int) -> dict[str, Any]:
    """The more lists the outer hop reads for a question, the narrower the fanouts, the outer one first."""
    lists = defaultdict(list)  # by node type: each list's mean length, and the type that it leads to
    for relation in (relation for relation in snapshot.manifest.relations if relation.messages):
        ends = relation.dst_type, relation.src_type
        for own, other in (ends, ends[::-1])[: 1 if relation.directed else 2]:
            lists[own].append((relation.count / max(1, snapshot.node_type(own).count), other))
    # Nodes that are asked about are the more active ones, so their lists are taken as twice the mean.
    outer_lists = max(
        sum(min(2 * size, _WIDE) * len(lists[other]) for size, other in lists[name]) for name in asked
    )
    # A node's columns can tell which one it is, so all questions about it count as one example of them.
    nodes = sum(snapshot.node_type(name).count for name in asked)
    return {
        "fanouts": [_WIDE if outer_lists <= _LISTS else _NARROW, _WIDE if outer_lists <= _WIDE else _NARROW],
        "dim": 64 if features < 256 else 128,
        "dropout": between(examples, {1e5: 0.1, 1e6: 0}),
        "input_dropout": input_dropout(min(examples, nodes), features),
        "dense_layers": 1,
        "normalize": "none",
    }


def train_defaults(examples: int, dim: int) -> dict[str, Any]:
    """Questions about one node at close times are much alike, so a few epochs have shown all there is."""
    return {
        "max_batch_size": 256 if examples < 100_000 else 512,
        "steps": between(examples, {250: 100, 1e4: 300, 1e5: 1000, 1e7: 20_000}),
        "learning_rate": min(0.002, _RATE_WIDTH / dim),
        "average_weights": True,
    }
