"""What a small job with undated labels tries, since no one default suits all graphs."""

from typing import Any

from shardsage.features.encoders import MAX_QUANTILED
from shardsage.store.snapshot import LabelSet, Manifest, NodeType, Relation, Split
from shardsage.tasks.base import Task

Settings = dict[str, Any]

MIN_VALIDATED = 200  # fewer rows would choose by chance
_MAX_EXAMPLES, _MAX_NODES, _MAX_ENTRIES = 20_000, 250_000, 20_000_000  # beyond them, a second run takes long
_MAX_PENALTY, _NEIGHBOR_FACTOR = 0.005, 30
_WORDS = 256  # about as many inputs as a column of categories or text gets
_QUANTILES, _FEWEST_QUANTILES, _QUANTILED_INPUTS = 24, 4, 1536


def candidates(task: Task, *, smooth: bool) -> list[Settings]:
    """`smooth` says that labels are so few that the default has a smoothness term."""
    if not _is_worth_a_search(task):
        return [{}]
    manifest, asked = task.store.snapshot.manifest, {name for own in task.labels for name in own.types}
    if smooth:  # which can draw a small class into a large one. `gcn` has half the weights to learn
        tied = {"model.aggregator": "gcn", "model.dropout": 0.5, "train.smoothness": 0.3}
        is_plain = not (task.wants_types or task.job.model.typed or task.job.has_edge_features)
        return [{}, *[tied] * is_plain, {"train.smoothness": 0, **_penalty(task, 2)}]
    deeper = [{"model.fanouts": [10, 10, 10]}] * _has_features_three_hops_away(manifest, asked)
    typed: Settings = {"model.typed": True}  # such layers also read degrees, which a mean hides
    can_merge = task.wants_types and not (task.job.model.typed or task.job.has_edge_features)
    merged = [{"model.typed": False, "train.average_weights": True}] * can_merge  # which has far fewer weights
    if numbers := _most_numbers(manifest, asked):
        ranks = typed | {
            "model.quantiles": min(_QUANTILES, max(_FEWEST_QUANTILES, _QUANTILED_INPUTS // numbers))
        }
        # Nearly additive in a node's own numbers. Neighbours bring as many inputs again, and must earn them.
        strict = ranks | {"model.input_dropout": 0.3, "train.average_weights": True}
        strict |= _penalty(task, 20, most=2 * _MAX_PENALTY)
        strict["train.neighbor_l2"] = round(_NEIGHBOR_FACTOR * strict["train.l2"], 3)
        return [strict, ranks | {"model.dropout": 0.2}, {}, *merged, *deeper]
    widths = (
        _WORDS if name in own.forms else width
        for own in manifest.node_types
        for name, width in own.features.items()
    )
    if (inputs := sum(widths)) > MAX_QUANTILED:
        typed |= _penalty(task, 2)
        if inputs > task.count:  # so many that a few steps would learn the examples by heart
            typed |= {"model.input_dropout": 0.5, "train.learning_rate": 0.002}
        else:
            typed |= {"model.input_dropout": 0.1, "train.weight_decay": 0.5}
    return [typed, {}, *merged, *deeper]


def _penalty(task: Task, precision: float, most: float = _MAX_PENALTY) -> Settings:
    """That of a normal prior on the weights, beside a loss that is a mean over the examples."""
    return {"train.l2": round(min(most, precision / task.count), 5)}


def _is_worth_a_search(task: Task) -> bool:
    """A job that names its layer or its length gets just that."""
    model, train, snapshot = task.job.model, task.job.train, task.store.snapshot
    return (
        not (model.aggregator or model.layer or model.kind == "pinsage" or train.epochs or train.max_steps)
        and task.count <= _MAX_EXAMPLES
        and snapshot.node_count <= _MAX_NODES
        and sum(relation.entries for relation in snapshot.manifest.relations) <= _MAX_ENTRIES
        and sum(map(len, task.example_sets(Split.VAL))) >= MIN_VALIDATED
    )


def _most_numbers(manifest: Manifest, asked: set[str]) -> int:
    """The measurements in one table's row. Away from the asked nodes, a vector is likely an embedding."""
    tables: list[tuple[NodeType | Relation | LabelSet, int]] = [
        *((own, MAX_QUANTILED if own.name in asked else 1) for own in manifest.node_types),
        *((own, 1) for own in manifest.relations),
        *((own, 1) for own in manifest.labels),
    ]
    return max(
        sum(width for name, width in table.features.items() if width <= widest and name not in table.forms)
        for table, widest in tables
    )


def _has_features_three_hops_away(manifest: Manifest, asked: set[str]) -> bool:
    relations = [relation for relation in manifest.relations if relation.messages]
    ways = {(own.dst_type, own.src_type) for own in relations}
    ways |= {(own.src_type, own.dst_type) for own in relations if not own.directed}
    reached = [asked]
    for _ in range(3):
        reached.append(reached[-1] | {source for target, source in ways if target in reached[-1]})
    return any(own.features for own in manifest.node_types if own.name in reached[3] - reached[2])
