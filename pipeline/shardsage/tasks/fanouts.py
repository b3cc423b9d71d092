"""Default fanouts for typed layers, where each relation has one.

A seed's neighbours grow with its relations, and so does the work for each neighbour. For time to grow no faster
than the relations, they share a budget of neighbours.
"""

from collections import defaultdict
from collections.abc import Collection

from shardsage.store.snapshot import Snapshot


def lists_by_type(snapshot: Snapshot) -> dict[str, list[tuple[float, str]]]:
    """For each list that a node type has: its mean length, and the type that it leads to."""
    lists = defaultdict(list)
    for relation in (relation for relation in snapshot.manifest.relations if relation.messages):
        ends = relation.dst_type, relation.src_type
        for own, other in (ends, ends[::-1])[: 1 if relation.directed else 2]:
            lists[own].append((relation.count / max(1, snapshot.node_type(own).count), other))
    return lists


def within_budget(snapshot: Snapshot, types: Collection[str], fanout: int, budget: int) -> int:
    """The largest up to `fanout` that gives a node of these types `budget` neighbours on average, or else 1."""
    lists = lists_by_type(snapshot)

    def fits(own: int) -> bool:
        return all(sum(min(size, own) for size, _ in lists[name]) <= budget for name in types)

    return next(filter(fits, range(fanout, 1, -1)), 1)
