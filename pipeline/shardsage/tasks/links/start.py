"""The spectral start of a link model: id vectors and a feature encoder that rank well before any step.

A node's vector is its taste, and one last value for popularity. An item's is then lengthened by a power of its
number of edges. Any other node's taste has unit length.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter

import numpy as np
import pyarrow as pa

from shardsage.features.learned_ids import LearnedIds
from shardsage.features.spectral import Projection, Spectrum, start_length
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
from shardsage.tasks.links.scoring_rule import CONTENTS, SHARPNESSES, RuleTrial, ScoringRule, climb, lengths

# An item is short where few eigenvectors reach its corner of the graph, which says nothing against it.
_ITEM_LENGTH_POWER = 0.5
_FITTED_ROWS, _FITTED_VALUES = 20_000, 1 << 24
_PENALTY = 10  # of the regression: in rows that have a feature at its usual size, and no taste


@dataclass(frozen=True)
class _Tastes:
    """Of one node type."""

    projection: Projection
    is_item: bool

    def of(self, reader: Reader, nodes: Array) -> Array:
        return self.projection.of(reader, nodes, _ITEM_LENGTH_POWER * self.is_item)


@dataclass(frozen=True)
class LinkStart:
    store: Store
    transforms: Transforms
    item_type: str
    seed: int
    edges: Adjacency
    by_item: Adjacency  # the positive ones
    spectrum: Spectrum
    rule: ScoringRule = field(default_factory=ScoringRule)

    def tuned(self, held_out: HeldOutLinks, query_type: str) -> "LinkStart":
        """With the rule that ranks the held-out edges best."""
        store, reader = self.store, self.store.reader()
        catalogue = Connected.find(store, self.by_item, store.layout.parts_of(self.item_type))
        trial = RuleTrial.draw(reader, held_out, catalogue, self.by_item, salt(self.seed, "rule"))

        def tried(sharpness: float) -> tuple[float, ScoringRule, Array, tuple[Array, Array]]:
            queries = self._tastes(query_type, sharpness).of(reader, trial.ranking_set.queries)
            matches = trial.products(queries, self._tastes(self.item_type, sharpness).of(reader, trial.items))
            return *trial.best(ScoringRule(sharpness), matches), queries, matches

        _, rule, queries, matches = climb(tried, SHARPNESSES, self.rule.sharpness)
        if self.transforms.types[self.item_type]:
            weights = self._regression(self.item_type, rule.sharpness)
            predicted = np.concatenate([rows @ weights for rows in self._inputs(trial.items)])
            best = partial(trial.best, matches=matches, predicted=trial.products(queries, predicted))
            _, rule = max((best(replace(rule, content=content)) for content in CONTENTS), key=itemgetter(0))
        return replace(self, rule=rule)

    def refitted(self, edges: Adjacency, by_item: Adjacency) -> "LinkStart":
        """With the edges that were held out, and the same rule."""
        return replace(self, edges=edges, by_item=by_item, spectrum=self.spectrum.refined(self.store, edges))

    def given_to(self, learned: LearnedIds, dim: int) -> LearnedIds:
        """Other nodes than items take from their features only what places them if they have no id vector."""
        rule, encoder = self.rule, np.zeros((dim, self.transforms.width), np.float32)
        tastes = {name: self._tastes(name, rule.sharpness) for name in self.store.layout.types}
        for name in (name for name, columns in self.transforms.types.items() if columns):
            gain = rule.content if name == self.item_type else FALLBACK_GAIN
            encoder[:-1] += gain * start_length(dim) * self._regression(name, rule.sharpness).T
        build = partial(_vectors, tastes, rule, self.by_item, learned.chosen.column("node"))
        return replace(learned, start=self.store.cached("link-start", build).column("row"), encoder=encoder)

    def _tastes(self, node_type: str, sharpness: float) -> _Tastes:
        part, width = self.store.layout.parts_of(node_type).start, len(self.spectrum.values) - 1
        return _Tastes(
            self.spectrum.projection(self.store, part, sharpness, width), node_type == self.item_type
        )

    @property
    def _rows_at_once(self) -> int:
        return int(np.clip(_FITTED_VALUES // self.transforms.width, 1, _FITTED_ROWS))

    def _inputs(self, nodes: Array) -> Iterator[Array]:
        inputs, size = model_inputs(self.store, self.transforms, self.edges), self._rows_at_once
        for first in range(0, max(1, len(nodes)), size):
            yield self.store.reader().gather(inputs, nodes[first : first + size], np.float32)

    def _regression(self, node_type: str, sharpness: float) -> Array:
        """float32 [width, dim − 1]: the ridge regression of the type's tastes on its inputs, from a sample."""
        store, reader = self.store, self.store.reader()
        connected = Connected.find(store, self.edges, store.layout.parts_of(node_type)).nodes
        rows = connected.sample(self._rows_at_once, salt(self.seed, "regression"))
        nodes = reader.gather(connected.column("node"), rows)
        inputs = next(self._inputs(nodes)).astype(np.float64)
        tastes = self._tastes(node_type, sharpness).of(reader, nodes)
        penalty = _PENALTY * (np.square(inputs).sum() or 1) / max(1, np.count_nonzero(inputs))
        if len(inputs) < inputs.shape[1]:
            weights = inputs.T @ np.linalg.solve(inputs @ inputs.T + penalty * np.eye(len(inputs)), tastes)
        else:
            weights = np.linalg.solve(inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T @ tastes)
        return weights.astype(np.float32)


def _vectors(
    tastes: dict[str, _Tastes], rule: ScoringRule, by_item: Adjacency, wanted: Column, reader: Reader, part: int
) -> dict[str, pa.Array]:
    nodes, own = as_numpy(wanted.table.read(part)[wanted.name]), tastes[reader.layout.type_of(part)]
    rows = np.insert(found := own.of(reader, nodes), found.shape[1], rule.popularity**0.5, axis=1)
    edges = reader.degrees(by_item, nodes) if own.is_item else np.ones(len(nodes))
    rows *= start_length(rows.shape[1]) * lengths(edges, rule.exponent)[:, None]
    return {"row": vectors(rows)}
