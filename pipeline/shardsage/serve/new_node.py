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
from shardsage.store.csr import group_order
from shardsage.store.ids import MISSING
from shardsage.store.native import Array
from shardsage.store.reader import Reader


def batch_around(
    inference: Inference, reader: Reader, part: int, key: Array, inputs: Array, edges: Block
) -> Batch:
    """`key`, `inputs` and `edges` have one row each: the new node's. `part` is any one of its type."""
    seen = (
        _happening_now(hop.history, hop.fanout, part, edges)
        if hop.history
        else _seen(inference, reader, hop, key, edges)
        for hop in inference.hops
    )
    hops = tuple(_Joined(**vars(hop), own=own) for hop, own in zip(inference.hops, seen, strict=True))
    features = StoredFeatures(inference.inputs, np.float32)
    frontier, blocks = Sampler(hops, features, inference.model.card.architecture.linear).expand(
        reader, Frontier(np.array([MISSING]))
    )
    keys = np.append(key, reader.gather(reader.keys, frontier.nodes[1:]))
    rows = np.vstack([inputs, features.rows(reader, frontier.nodes[1:])])
    return Batch(np.zeros(1, np.int64), keys, rows, blocks, np.uint64(0))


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
    elif hop.events or hop.edges == inference.edges:
        return edges
    else:
        lists = thin(reader, key, edges, hop.edges.limit, card.train.seed)
    return Block(lists.offsets, lists.nodes, lists.weights if hop.edges.weighted else None)


@dataclass(frozen=True, kw_only=True)
class _Joined(Hop):
    """The new node stands first in every frontier."""

    own: Block

    def draw(self, reader: Reader, targets: Array, rng_key: Any = 0, times: Times | None = None) -> Block:
        stored = super().draw(reader, targets[1:], rng_key)
        columns = {
            name: np.concatenate([getattr(self.own, name), rest]) for name, rest in stored.per_edge.items()
        }
        if stored.activity is not None:
            columns["activity"] = np.concatenate([self.own.activity, stored.activity])
        return replace(stored, offsets=np.append(0, len(self.own.nodes) + stored.offsets), **columns)
