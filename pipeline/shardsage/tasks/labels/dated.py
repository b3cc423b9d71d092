"""Defaults for a model that reads each relation's past."""

from collections.abc import Collection
from typing import Any

from shardsage.store.snapshot import Snapshot
from shardsage.tasks.base import between, input_dropout
from shardsage.tasks.fanouts import lists_by_type, within_budget

_WIDE, _NARROW = 16, 8  # fanouts. Strata let even the narrow one cover a whole past
_LISTS = 64  # that the outer hop reads for one node of a question, as questions of two times share no row
_RATE_WIDTH = 0.128  # the learning rate times the layers' width


def model_defaults(snapshot: Snapshot, asked: Collection[str], examples: int, features: int) -> dict[str, Any]:
    """The more lists the outer hop reads for a question, the narrower the fanouts, the outer one first."""
    lists = lists_by_type(snapshot)
    # Nodes that are asked about are the more active ones, so their lists are taken as twice the mean.
    outer_lists = max(
        sum(min(2 * size, _WIDE) * len(lists[other]) for size, other in lists[name]) for name in asked
    )
    # A node's columns can tell which one it is, so all questions about it count as one example of them.
    nodes = sum(snapshot.node_type(name).count for name in asked)
    inner = within_budget(snapshot, asked, _WIDE if outer_lists <= _LISTS else _NARROW, 2 * _WIDE)
    return {
        "fanouts": [inner, _WIDE if outer_lists <= _WIDE else _NARROW],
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
