"""The spectral start of a link model: id vectors and a feature encoder that rank well before any step.

A node's vector is its taste, of unit length, and one last value for popularity. An item's is then lengthened
by a power of its number of edges.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product, starmap
from operator import itemgetter

import numpy as np
import pyarrow as pa

from shardsage.features.learned_ids import LearnedIds
from shardsage.features.spectral import ROUNDS, Covariance, Positions, start_length
from shardsage.features.transforms import Transforms, model_inputs
from shardsage.nn.architecture import FALLBACK_GAIN
from shardsage.sampling.walks import Connected
from shardsage.store.cache import Store
from shardsage.store.files import as_numpy, vectors
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.tasks.links.ranking import HeldOutLinks
from shardsage.tasks.links.scoring_rule import CONTENTS, SMOOTHINGS, RuleTrial, ScoringRule, lengths

_SMALL = 500_000  # edges, below which trying twice the rounds takes about a second
_FITTED_ROWS, _FITTED_VALUES = 20_000, 1 << 24
_PENALTY = 10  # of the regression: in rows that have a feature at its usual size, and no taste


@dataclass(frozen=True)
class LinkStart:
    store: Store
    transforms: Transforms
    item_type: str
    seed: int
    by_item: Adjacency  # the positive edges
    positions: Positions
    covariance: Covariance
    rule: ScoringRule = field(default_factory=ScoringRule)

    def tuned(self, held_out: HeldOutLinks, query_type: str) -> "LinkStart":
        """With the rule, and on a small graph the number of rounds, that rank the held-out edges best."""
        store, reader = self.store, self.store.reader()
        catalogue = Connected.find(store, self.by_item, self.positions.items)
        trial = RuleTrial.draw(reader, held_out, catalogue, self.by_item, salt(self.seed, "rule"))
        starts = (
            [self, self.refined(self.positions.edges, ROUNDS)] if store.snapshot.edge_count < _SMALL else [self]
        )

        def tried(start: LinkStart, smoothing: float) -> tuple[float, LinkStart, Array, tuple[Array, Array]]:
            mixing = start._mixing(smoothing)
            queries = start._tastes(query_type, trial.ranking_set.queries, mixing)
            cosines = trial.products(queries, start._tastes(self.item_type, trial.items, mixing))
            recall, rule = trial.best(ScoringRule(smoothing), cosines)
            return recall, replace(start, rule=rule), queries, cosines

        _, best, queries, cosines = max(starmap(tried, product(starts, SMOOTHINGS)), key=itemgetter(0))
        if not self.transforms.types[self.item_type]:
            return best
        weights = best._regression(self.item_type, best._mixing(best.rule.smoothing))
        predicted = trial.products(
            queries, np.concatenate([rows @ weights for rows in best._inputs(trial.items)])
        )
        rules = (trial.best(replace(best.rule, content=content), cosines, predicted) for content in CONTENTS)
        return replace(best, rule=max(rules, key=itemgetter(0))[1])

    def refined(self, edges: Adjacency, rounds: int) -> "LinkStart":
        positions = self.positions.refined(self.store, edges, rounds)
        return replace(self, positions=positions, covariance=positions.covariance(self.store))

    def given_to(self, learned: LearnedIds) -> LearnedIds:
        mixing, dim = self._mixing(self.rule.smoothing), self.positions.dim
        build = partial(
            _vectors, self.positions, mixing, self.rule, self.by_item, learned.chosen.column("node")
        )
        encoder = np.zeros((dim, self.transforms.width), np.float32)
        for name in (name for name, columns in self.transforms.types.items() if columns):
            gain = self.rule.content if name == self.item_type else FALLBACK_GAIN
            encoder[:-1] += gain * start_length(dim) * self._regression(name, mixing).T
        return replace(learned, start=self.store.cached("link-start", build).column("row"), encoder=encoder)

    def _mixing(self, smoothing: float) -> Array:
        """[dim, dim − 1], which leaves room for the last value."""
        return self.covariance.power(smoothing)[:, :-1]

    def _tastes(self, node_type: str, nodes: Array, mixing: Array) -> Array:
        part = self.store.layout.parts_of(node_type).start
        return self.positions.mixed(self.store.reader(), part, nodes, mixing)

    def _inputs(self, nodes: Array) -> Iterator[Array]:
        inputs, size = model_inputs(self.store, self.transforms, self.positions.edges), self._rows_at_once
        for first in range(0, max(1, len(nodes)), size):
            yield self.store.reader().gather(inputs, nodes[first : first + size], np.float32)

    @property
    def _rows_at_once(self) -> int:
        return int(np.clip(_FITTED_VALUES // self.transforms.width, 1, _FITTED_ROWS))

    def _regression(self, node_type: str, mixing: Array) -> Array:
        """float32 [width, dim − 1]: the ridge regression of the type's tastes on its inputs, from a sample."""
        store = self.store
        connected = Connected.find(store, self.positions.edges, store.layout.parts_of(node_type)).nodes
        rows = connected.sample(self._rows_at_once, salt(self.seed, "regression"))
        nodes = store.reader().gather(connected.column("node"), rows)
        inputs, tastes = next(self._inputs(nodes)).astype(np.float64), self._tastes(node_type, nodes, mixing)
        penalty = _PENALTY * (np.square(inputs).sum() or 1) / max(1, np.count_nonzero(inputs))
        if len(inputs) < inputs.shape[1]:
            weights = inputs.T @ np.linalg.solve(inputs @ inputs.T + penalty * np.eye(len(inputs)), tastes)
        else:
            weights = np.linalg.solve(inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T @ tastes)
        return weights.astype(np.float32)


def _vectors(
    positions: Positions,
    mixing: Array,
    rule: ScoringRule,
    by_item: Adjacency,
    wanted: Column,
    reader: Reader,
    part: int,
) -> dict[str, pa.Array]:
    nodes = as_numpy(wanted.table.read(part)[wanted.name])
    edges = reader.degrees(by_item, nodes) if part in positions.items else np.ones(len(nodes))
    out = np.empty((len(nodes), positions.dim), np.float32)
    out[:, :-1], out[:, -1] = positions.mixed(reader, part, nodes, mixing), rule.popularity**0.5
    out *= start_length(positions.dim) * lengths(edges, rule.exponent)[:, None]
    return {"row": vectors(out)}
