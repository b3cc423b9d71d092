"""The spectral start of a link model: id vectors and a feature encoder that rank well before any step.

A node's vector is its taste, and one last value for popularity. A user's taste is their place in the spectrum,
at unit length. An item's is the mean of its users', so an inner product adds up the cosines between the query
and those who chose the item. Its vector is then lengthened by a power of its number of edges.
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
from shardsage.store.csr import offsets_of, row_chunks
from shardsage.store.files import as_numpy, vectors
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.tasks.links.ranking import HeldOutLinks
from shardsage.tasks.links.scoring_rule import CONTENTS, SHARPNESSES, RuleTrial, ScoringRule, lengths

_VOTE_POWER = -0.3  # of a user's number of edges: the more they choose, the less each choice says
_CLEARLY = 1.01  # a smaller gain is the sample's noise
_SIZED_ITEMS, _CHUNK_NODES, _CHUNK_EDGES = 1024, 1 << 12, 1 << 20
_FITTED_ROWS, _FITTED_VALUES = 20_000, 1 << 24
_PENALTY = 10  # of the regression: in rows that have a feature at its usual size, and no taste


@dataclass(frozen=True)
class _Tastes:
    """They have `dim` values, of which the last is zero."""

    votes: Column  # the taste of each node that items may link to, times its weight
    edges: Adjacency
    items: range  # their parts
    item_size: float = 1  # what leaves the items a mean squared length of 1

    def of(self, reader: Reader, nodes: Array, part: int) -> Array:
        """For nodes of the part's type."""
        if part not in self.items:
            rows = reader.gather(self.votes, nodes)
            return rows / _lengths(rows)
        degrees = reader.degrees(self.edges, nodes)
        runs = list(row_chunks(offsets_of(degrees), _CHUNK_NODES, _CHUNK_EDGES)) or [slice(0)]
        rows = np.vstack(
            [reader.reduce(self.votes, reader.sample(self.edges, nodes[run]), "mean") for run in runs]
        )
        # A mean is short where the item's users differ, which is held against it only in part.
        rows *= (degrees[:, None] ** 0.5 / _lengths(rows)).astype(np.float32) ** 0.5 / self.item_size
        return rows


@dataclass(frozen=True)
class _Vectors:
    tastes: _Tastes
    rule: ScoringRule
    by_item: Adjacency
    item_scale: float = 1

    def of(self, reader: Reader, nodes: Array, part: int) -> Array:
        rows = self.tastes.of(reader, nodes, part)
        rows[:, -1], scales = self.rule.popularity**0.5, np.float32(start_length(rows.shape[1]))
        if part in self.tastes.items:
            scales *= (
                self.item_scale * lengths(reader.degrees(self.by_item, nodes), self.rule.exponent)[:, None]
            )
        return np.multiply(rows, scales, out=rows)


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
        store, reader, queried = self.store, self.store.reader(), self.store.layout.parts_of(query_type).start
        catalogue = Connected.find(store, self.by_item, items := store.layout.parts_of(self.item_type))
        trial = RuleTrial.draw(reader, held_out, catalogue, self.by_item, salt(self.seed, "rule"))

        def tried(sharpness: float) -> tuple[float, ScoringRule, _Tastes, Array, tuple[Array, Array]]:
            queries = (tastes := self._tastes(sharpness)).of(reader, trial.ranking_set.queries, queried)
            matches = trial.products(queries, tastes.of(reader, trial.items, items.start))
            return *trial.best(ScoringRule(sharpness), matches), tastes, queries, matches

        best, *sharper = tried(SHARPNESSES[0]), *SHARPNESSES[1:]
        for found in map(tried, sharper):
            best, worse = (found, best) if found[0] > _CLEARLY * best[0] else (best, found)
            store.discard_if_alone(worse[2].votes.table)
            if worse is found:
                break
        _, rule, _, queries, matches = best
        if self.transforms.types[self.item_type]:
            weights = self._regression(self.item_type, self._tastes(rule.sharpness))
            predicted = np.concatenate([rows @ weights for rows in self._inputs(trial.items)])
            scored = partial(trial.best, matches=matches, predicted=trial.products(queries, predicted))
            _, rule = max((scored(replace(rule, content=content)) for content in CONTENTS), key=itemgetter(0))
        return replace(self, rule=rule)

    def refitted(self, edges: Adjacency, by_item: Adjacency) -> "LinkStart":
        """With the edges that were held out, and the same rule."""
        return replace(self, edges=edges, by_item=by_item, spectrum=self.spectrum.refined(self.store, edges))

    def given_to(self, learned: LearnedIds, dim: int) -> LearnedIds:
        """Other nodes than items take from their features only what places them if they have no id vector.

        The item of a usual edge is made as long as a user, whom the layer's share of it would blur otherwise.
        """
        store, rule, tastes = self.store, self.rule, self._tastes(self.rule.sharpness)
        encoders = {
            name: start_length(dim) * self._regression(name, tastes)
            for name, columns in self.transforms.types.items()
            if columns
        }
        encoder = rule.content * encoders.pop(
            self.item_type, np.zeros((self.transforms.width, dim), np.float32)
        )
        usual = Connected.find(store, self.by_item, tastes.items).draw(
            store.reader(), _SIZED_ITEMS, salt(self.seed, "usual")
        )
        unscaled = _Vectors(tastes, rule, self.by_item)
        rows = unscaled.of(store.reader(), usual, tastes.items.start)
        rows += np.concatenate([inputs @ encoder for inputs in self._inputs(usual)])
        scale = start_length(dim) / _usual_length(rows)
        build = partial(_stored, replace(unscaled, item_scale=scale), learned.chosen.column("node"))
        start = store.cached("link-start", build).column("row")
        store.discard_if_alone(tastes.votes.table)
        return replace(
            learned, start=start, encoder=(scale * encoder + FALLBACK_GAIN * sum(encoders.values())).T
        )

    def _tastes(self, sharpness: float) -> _Tastes:
        store, spectrum, parts = self.store, self.spectrum, self.spectrum.image.table.parts
        projection = spectrum.projection(store, parts.start, sharpness, len(spectrum.values) - 1)
        votes = store.cached("link-votes", partial(_votes, projection, self.edges), parts).column("row")
        tastes = _Tastes(votes, self.edges, store.layout.parts_of(self.item_type))
        rows = tastes.of(store.reader(), self._some(self.item_type, _SIZED_ITEMS), tastes.items.start)
        return replace(tastes, item_size=_usual_length(rows))

    def _some(self, node_type: str, count: int) -> Array:
        """Of the nodes with an edge."""
        connected = Connected.find(self.store, self.edges, self.store.layout.parts_of(node_type)).nodes
        return self.store.reader().gather(
            connected.column("node"), connected.sample(count, salt(self.seed, "some"))
        )

    @property
    def _rows_at_once(self) -> int:
        return int(np.clip(_FITTED_VALUES // self.transforms.width, 1, _FITTED_ROWS))

    def _inputs(self, nodes: Array) -> Iterator[Array]:
        inputs, size = model_inputs(self.store, self.transforms, self.edges), self._rows_at_once
        for first in range(0, max(1, len(nodes)), size):
            yield self.store.reader().gather(inputs, nodes[first : first + size], np.float32)

    def _regression(self, node_type: str, of: _Tastes) -> Array:
        """float32 [width, dim]: the ridge regression of the type's tastes on its inputs, from a sample."""
        nodes = self._some(node_type, self._rows_at_once)
        inputs = next(self._inputs(nodes)).astype(np.float64)
        tastes = of.of(self.store.reader(), nodes, self.store.layout.parts_of(node_type).start)
        penalty = _PENALTY * (np.square(inputs).sum() or 1) / max(1, int(np.count_nonzero(inputs)))
        if len(inputs) < inputs.shape[1]:
            weights = inputs.T @ np.linalg.solve(inputs @ inputs.T + penalty * np.eye(len(inputs)), tastes)
        else:
            weights = np.linalg.solve(inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T @ tastes)
        return weights.astype(np.float32)


def _lengths(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None].clip(1e-20)


def _usual_length(rows: Array) -> float:
    return float(np.sqrt(np.square(_lengths(rows), dtype=np.float64).mean()))


def _votes(projection: Projection, edges: Adjacency, reader: Reader, part: int) -> dict[str, pa.Array]:
    nodes = reader.layout.numbers(part)
    rows = np.zeros((len(nodes), len(projection.mixing)), np.float32)
    weights = lengths(reader.degrees(edges, nodes), _VOTE_POWER)
    np.multiply(projection.of(reader, nodes), weights[:, None], out=rows[:, :-1])
    return {"row": vectors(rows)}


def _stored(found: _Vectors, wanted: Column, reader: Reader, part: int) -> dict[str, pa.Array]:
    return {"row": vectors(found.of(reader, as_numpy(wanted.table.read(part)[wanted.name]), part))}
