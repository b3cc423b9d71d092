"""The link loss on a dated log: from the graph as it stood at some time, predict the edges that came next.

All pairs of a step share that time, so an item has one trend in a step, and the pairs can share negatives.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shardsage.nn.card import TrainConfig
from shardsage.sampling.batch import IdVectors
from shardsage.sampling.block import Hop
from shardsage.sampling.links import Links, distinct_pairs, splits_of
from shardsage.store import ids
from shardsage.store.cache import Artifact, Store
from shardsage.store.csr import group_order, offsets_of
from shardsage.store.edges import StoredEdges
from shardsage.store.files import Table, as_numpy
from shardsage.store.hashing import salt, uniform
from shardsage.store.native import Array
from shardsage.store.pairs import Packing
from shardsage.store.reader import Reader
from shardsage.store.snapshot import Split
from shardsage.tasks.examples import Draw, StepIndex

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network

HORIZON = 0.1  # the share of the log that a step predicts
PLACED_AT = (1 / 3, 2 / 3)  # how far into the log the id vectors that steps read were computed
_LIMITS = 256  # times that a step can start from
_REPEATS = 0.2  # for each first edge of a pair, at most. More would crowd out what is new to a query
_SEEN = 512  # of a query's newest events, whose items are no negatives for it
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over the log, however few the steps


@dataclass(frozen=True)
class Timeline:
    """The positive training events, in one order for any shards: by period, item and time."""

    table: Artifact
    limits: Array  # float64 [periods]: when each begins
    starts: Array  # int64 [periods · parts + 1]: where each part's share of each period begins in that order
    rows: Array  # int64 [periods · parts]: the number of that share's first row

    @staticmethod
    def of(store: Store, links: Links, ticks: Array, pairs: int) -> "Timeline":
        """`ticks` are a sample of the times, and `pairs` counts the distinct training pairs."""
        relation, parts = links.relation, store.layout.parts_of(links.relation.dst_type)
        limits = np.append(-np.inf, np.unique(ticks[:: -(-len(ticks) // _LIMITS) or 1])[1:])
        stored = StoredEdges.of(store.snapshot, relation.name), distinct_pairs(store, relation)
        rate = _REPEATS * pairs / max(1, relation.count - pairs)
        table = store.cached(
            "timeline", partial(_events, *stored, links, limits, rate, store.snapshot.packing), parts
        )
        count = partial(_period_sizes, table.table, len(limits))
        sizes = np.stack(store.map_parts("times", count, parts), axis=1)
        rows = ids.numbers(np.array(parts), np.cumsum(sizes, axis=0) - sizes)
        return Timeline(table, limits, offsets_of(sizes.ravel()), rows.ravel())

    def limit_at(self, share: float) -> float:
        """A time about that far into the log, with events before and after it if there is such a time."""
        return float(self.limits[self._period_at(share)])

    def _period_at(self, share: float) -> int:
        total, periods = len(self.table), self.starts[:: len(self.table.rows)]
        places = [0, int(share * (1 - HORIZON / 4) * total), total - 1]
        first, period, last = np.searchsorted(periods, places, side="right") - 1
        return int(min(max(period, first + 1), last))

    def after(self, share: float, draws: Array) -> tuple[float, Array]:
        """`limit_at` that share, and for each draw in [0, 1) the row of an event that follows."""
        total, periods, period = len(self.table), self.starts[:: len(self.table.rows)], self._period_at(share)
        stop = min(total, max(periods[period] + int(HORIZON * total), periods[period + 1]))
        positions = periods[period] + (draws * (stop - periods[period])).astype(np.int64)
        shares = np.searchsorted(self.starts, positions, side="right") - 1
        return float(self.limits[period]), self.rows[shares] + positions - self.starts[shares]


def _events(
    stored: StoredEdges,
    distinct: StoredEdges,
    links: Links,
    limits: Array,
    repeat_rate: float,
    packing: Packing,
    reader: Reader,
    part: int,
) -> dict[str, pa.Array]:
    events, pairs = stored.read(reader, part), distinct.read(reader, part)
    listed, wanted = (packing.pack(edges.lists.targets, edges.lists.nodes) for edges in (pairs, events))
    repeats = events.times > pairs.times[np.searchsorted(listed, wanted)]
    chosen = splits_of(events, links.holdout) == Split.TRAIN
    chosen &= events.weighs(links.relation.min_weight) & ~np.isnan(events.times)
    chosen &= ~repeats | (uniform(events.keys + events.times.view(np.uint64), salt("repeats")) < repeat_rate)
    events = events.where(chosen)
    periods = np.searchsorted(limits, events.times, side="right") - 1
    columns = {
        "query": events.lists.nodes,
        "item": ids.numbers(part, events.lists.targets),
        "repeat": repeats[chosen].astype(np.uint8),
        "period": periods.astype(np.int16),
    }
    order, _ = group_order(periods, len(limits))
    return {name: pa.array(values[order]) for name, values in columns.items()}


def _period_sizes(table: Table, periods: int, _: Reader, part: int) -> Array:
    return np.bincount(as_numpy(table.read(part)["period"]), minlength=periods)


@dataclass(frozen=True)
class Choices:
    """A trainer's pairs. The seeds are its distinct queries, then the shared items, then its pairs' items."""

    queries: Array  # int64 [pairs]: positions among the distinct queries
    weights: Array  # float32 [pairs]
    repeats: Array  # bool [pairs]: whether the query had the item before
    is_shared: Array  # bool [pairs]: whether the item is among the shared ones
    log_rates: Array  # float32 [shared]: the log of each one's chance to be there
    seen: Array  # bool [distinct queries, shared]


@dataclass(frozen=True)
class UpcomingTerm:
    config: TrainConfig
    timeline: Timeline
    catalogue: Artifact  # the items that have a positive training edge
    hop: Hop  # reads histories
    relation: int | None  # the predicted one's number at a query, if it carries messages
    places: dict[float, IdVectors]  # by the time up to which they have seen the log

    def draw(self, reader: Reader, at: StepIndex) -> Draw:
        config, table, mine = self.config, self.timeline.table, at.mine - at.everyone[0]
        draws = uniform(np.arange(len(at.everyone)), salt(config.seed, "order", at.step))
        limit, rows = self.timeline.after(self._share(at.step), draws)
        queries, items, repeats = (
            reader.gather(table.column(own), rows) for own in ("query", "item", "repeat")
        )
        _, owners, counts = np.unique(queries, return_inverse=True, return_counts=True)
        weights = 1 / counts[owners]  # metrics count each query once, however busy it is
        shared, log_rates = self._shared_items(reader, items[: config.negatives], at.step)
        distinct, positions = np.unique(queries[mine], return_inverse=True)
        choices = Choices(
            queries=positions,
            weights=(weights / weights.mean())[mine].astype(np.float32),
            repeats=repeats[mine] > 0,
            is_shared=np.isin(items[mine], shared),
            log_rates=log_rates,
            seen=self._seen(reader, distinct, shared, limit),
        )
        seeds = np.concatenate([distinct, shared, items[mine]])
        known = [time for time in self.places if time <= limit]
        return Draw(seeds, choices, limit=limit, id_vectors=self.places[max(known)] if known else None)

    def _share(self, step: int) -> float:
        """How far into the log a step's limit lies. Over the whole log, the odds rise √recency times."""
        even = (step * _GOLDEN + float(uniform(np.zeros(1, np.int64), salt(self.config.seed, "limit"))[0])) % 1
        span = 1 - PLACED_AT[0]
        ratio = self.config.recency ** (span / 2)
        return PLACED_AT[0] + span * (
            float(np.log1p(even * (ratio - 1)) / np.log(ratio)) if ratio > 1 else even
        )

    def _shared_items(self, reader: Reader, chosen: Array, step: int) -> tuple[Array, Array]:
        """Items that the step's queries chose, and a uniform sample that stands for all others."""
        catalogue, config = self.catalogue, self.config
        picked = catalogue.sample(config.negatives, salt(config.seed, "negatives", step))
        shared = np.union1d(chosen, reader.gather(catalogue.column("node"), picked))
        return shared, np.where(np.isin(shared, chosen), 0, np.log(len(picked) / len(catalogue))).astype("f4")

    def _seen(self, reader: Reader, queries: Array, shared: Array, limit: float) -> Array:
        past = replace(self.hop, fanout=_SEEN).before(limit).draw(reader, queries)
        columns = np.minimum(np.searchsorted(shared, past.nodes), len(shared) - 1)
        found = (shared[columns] == past.nodes) & (past.relations == self.relation)
        seen = np.zeros((len(queries), len(shared)), bool)
        seen[past.targets[found], columns[found]] = True
        return seen

    def loss(self, network: "Network", embeddings: "Tensor", extra: Choices) -> "Tensor":
        """Cross-entropy. As in a list, an item that is new to a query competes only with others that are."""
        import torch

        from shardsage.nn.tensors import beside

        queries, shared, items = embeddings.split([*extra.seen.shape, len(extra.queries)])
        queries, own = queries / self.config.temperature, beside(extra.queries, items)
        positive = (queries.index_select(0, own) * items).sum(dim=1)
        scores = torch.addmm(-beside(extra.log_rates, items), queries, shared.T)
        totals = scores.masked_fill(beside(extra.seen, items), -1e30).logsumexp(dim=1).index_select(0, own)
        again = beside(np.flatnonzero(extra.repeats), items)
        totals = totals.index_copy(0, again, scores.index_select(0, own[again]).logsumexp(dim=1))
        totals = totals.where(beside(extra.is_shared, items), totals.logaddexp(positive))
        return (totals - positive) @ beside(extra.weights, items)
