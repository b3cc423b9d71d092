"""The batch around a node that is in no store. Its edges lead to it, so no stored list has to change."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardsage.infer.passes import Inference
from shardsage.nn.hops import walks_of
from shardsage.sampling.batch import Batch, Sampler, StoredFeatures
from shardsage.sampling.block import Block, Hop
from shardsage.sampling.history import History
from shardsage.sampling.neighborhoods import most_visited_from
from shardsage.sampling.thinning import thin
from shardsage.sampling.times import Frontier, Times
from shardsage.store import draws, runs
from shardsage.store.csr import CSR, group_order, offsets_of, running_sums
from shardsage.store.ids import MISSING, numbers
from shardsage.store.native import Array
from shardsage.store.reader import Reader


def batch_around(
    inference: Inference, reader: Reader, part: int, key: Array, inputs: tuple[Array, CSR | None], edges: Block
) -> Batch:
    """`key`, `inputs` (rows and codes) and `edges` are the new node's alone. `part` is any one of its type."""
    seen = (
        _happening_now(hop.history, hop.fanout, part, edges)
        if hop.history
        else _seen(inference, reader, hop, key, edges)
        for hop in inference.hops
    )
    hops = tuple(
        _Joined(**vars(hop), own=own, part=part) for hop, own in zip(inference.hops, seen, strict=True)
    )
    features = StoredFeatures(inference.inputs, np.float32)
    frontier, blocks = Sampler(hops, features, inference.model.card.architecture.linear).expand(
        reader, Frontier(np.array([MISSING]))
    )
    keys = np.append(key, reader.gather(reader.keys, frontier.nodes[1:]))
    (row, codes), stored = inputs, frontier.nodes[1:]
    if codes is not None and (rest := features.codes(reader, stored)) is not None:
        codes = CSR(np.append(0, len(codes.nodes) + rest.offsets), np.append(codes.nodes, rest.nodes))
    types = schema.types_of(_placed(part, frontier.nodes)) if (schema := hops[0].schema) else None
    rows = np.vstack([row, features.rows(reader, stored)])
    return Batch(np.zeros(1, np.int64), keys, rows, blocks, np.uint64(0), types, codes)


def _placed(part: int, nodes: Array) -> Array:
    """With some number of its type in the new node's place."""
    return np.append(numbers(part, np.zeros(1)), nodes[1:])


def _happening_now(history: History, fanout: int, part: int, edges: Block) -> Block:
    """The new node's history. Its events are the newest of all, so each lies in every window."""
    assert edges.relations is not None
    order, offsets = group_order(edges.relations // 2, history.numbers.shape[1])
    parts, places = np.array([part]), np.stack([offsets[:-1], offsets[1:]], axis=1)[None]
    lists, activity = history.newest(parts, places, fanout), history.activity(parts, np.diff(places))
    return replace(edges.take(lists.offsets, order[lists.nodes]), activity=activity)


def _seen(inference: Inference, reader: Reader, hop: Hop, key: Array, edges: Block) -> Block:
    """The new node's list as the hop reads it."""
    card = inference.model.card
    if card.architecture.kind == "pinsage":
        walks, counted = walks_of(card, reader.layout)
        lists = most_visited_from(
            reader, inference.edges, key, edges, walks, counted, card.architecture.neighborhood
        )
    elif hop.past:
        assert edges.relations is not None
        order, ones = np.argsort(edges.relations, kind="stable"), np.ones(len(edges.nodes), np.float32)
        weights = ones if edges.weights is None else edges.weights
        return replace(edges, weights=weights, strata=ones).take(edges.offsets, order)
    elif hop.edges.most_runs:
        return _drawn_by_relation(reader, hop, key, edges)
    elif hop.edges == inference.edges:
        return edges
    else:
        lists = thin(reader, key, edges, hop.edges.limit, card.train.seed)
    return Block(lists.offsets, lists.nodes, lists.weights if hop.edges.weighted else None)


def _drawn_by_relation(reader: Reader, hop: Hop, key: Array, edges: Block) -> Block:
    """The draw that the node's owner would make, from lists in the store's order."""
    assert edges.relations is not None
    order = np.lexsort((reader.gather(reader.keys, edges.nodes), edges.relations))
    found, owner = runs.find(edges.offsets, edges.relations[order]), np.zeros(1, np.int64)
    lengths, weights = runs.lengths_of(found), edges.kernel_weights
    sums = running_sums(offsets_of(lengths), weights[order]) if hop.edges.weighted else weights
    places, sum_bases = np.array([[order.ctypes.data], [sums.ctypes.data]])
    offsets = offsets_of(draws.counts(lengths, hop.fanout, False))
    nodes, keys, starts = runs.as_lists(found.offsets, found.nodes, owner, key, owner)
    sum_bases = sum_bases[: int(hop.edges.weighted)]
    drawn, weights = draws.sample(places, sum_bases, nodes, keys, starts, lengths, offsets, False, np.uint64(0))
    block = edges.take(offsets[found.offsets], drawn)
    return replace(
        block, weights=weights if hop.edges.weighted else None, strata=hop.from_runs(block, found).strata
    )


@dataclass(frozen=True, kw_only=True)
class _Joined(Hop):
    """The new node stands first in every frontier."""

    own: Block
    part: int

    def typed(self, block: Block, targets: Array) -> Block:
        return super().typed(block, _placed(self.part, targets))

    def draw(self, reader: Reader, targets: Array, rng_key: Any = 0, times: Times | None = None) -> Block:
        stored = super().draw(reader, targets[1:], rng_key)
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(self.own, name), rest]) for name, rest in stored.per_edge.items()
        }
        if stored.activity is not None:
            columns["activity"] = np.concatenate([self.own.activity, stored.activity])
        return replace(stored, offsets=np.append(0, len(self.own.nodes) + stored.offsets), **columns)
