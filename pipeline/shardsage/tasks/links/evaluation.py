"""How high the embeddings rank held-out items, beside popularity and content alone."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsage.features.transforms import model_inputs
from shardsage.publish.reading import unit_length
from shardsage.sampling.links import seen_before
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Split
from shardsage.tasks.links.ranking import CUTOFFS, MAIN_METRIC, HeldOutLinks, RankingSet, query_scores
from shardsage.tasks.scoring import Embeddings, Published, cut_short, shortfall

if TYPE_CHECKING:
    from shardsage.tasks.links.task import LinkTask

MAX_QUERIES = 50_000
MIN_QUERIES = 1_000
_MAX_SCORES = 4e9  # queries × catalogue
_MAX_VALUES = 1 << 25  # of the held-out items' vectors
_PARTS_AT_ONCE = 64  # whose counts the driver holds
_MANY = 0.3  # the share of cold queries or items that is taken to explain a loss
_FEW_EDGES = 5


@dataclass(frozen=True)
class _Rankers:
    """Each method as vectors whose inner products are its scores."""

    embeddings: Embeddings
    popularity: Adjacency
    content: Column | None
    seen: Adjacency
    seen_by: Adjacency  # an item that nobody has seen is cold

    def items(self, reader: Reader, nodes: Array, embeddings: Array) -> dict[str, Array]:
        vectors = {"embeddings": embeddings, "popularity": reader.degrees(self.popularity, nodes)[:, None]}
        if self.content:
            vectors["content_only"] = unit_length(reader.gather(self.content, nodes, np.float32))
        return {name: values.astype(np.float32) for name, values in vectors.items()}

    def queries(self, reader: Reader, nodes: Array, embeddings: Array, *, are_items: bool) -> dict[str, Array]:
        vectors = {"embeddings": embeddings, "popularity": np.ones((len(nodes), 1), np.float32)}
        if self.content and are_items:
            vectors["content_only"] = reader.gather(self.content, nodes, np.float32)
        elif self.content:  # a user is the average of what they have seen
            vectors["content_only"] = reader.reduce(self.content, reader.sample(self.seen, nodes), "mean")
        return vectors

    def are_cold(self, reader: Reader, items: Array) -> Array:
        return reader.degrees(self.seen_by, items) == 0


@dataclass(frozen=True)
class _Round:
    """Held-out items against the whole catalogue, or the cold ones against each other."""

    ranking_set: RankingSet
    bands: dict[str, Array]  # by method
    cold: bool


def evaluate(task: "LinkTask", published: Published) -> dict[str, Any]:
    """Each split is ranked from the graph as it stood before it, which published rows may have outgrown."""
    assert task.model
    store, links, card, reader = task.store, task.links, task.model.card, task.store.reader()
    items = store.snapshot.node_type(task.item_type)
    limit = int(np.clip(_MAX_SCORES // max(1, items.count), MIN_QUERIES, MAX_QUERIES))
    max_items = _MAX_VALUES // max(card.architecture.dim, card.transforms.width)
    result: dict[str, Any] = {"task": "link", "method": "published", "items": items.count}
    notes: list[str] = []
    for split in (Split.TEST,) if links.holdout else (Split.VAL, Split.TEST):
        held_out, view = HeldOutLinks.find(store, links, split, task.rosters), task.view(split)
        ranking_set = held_out and held_out.draw(reader, limit, salt(task.job.seed, "val"), max_items)
        if not (held_out and ranking_set and len(ranking_set.queries)):
            continue
        content = model_inputs(store, card.transforms, view.neighbors(store)) if items.features else None
        seen_by = seen_before(store, links, split, by_item=True)
        with published.seeing(view) as embeddings:
            rankers = _Rankers(embeddings, task.positives(by_item=True), content, held_out.seen, seen_by)
            ranked = _rank(task, rankers, ranking_set)
        if embeddings is not published.embeddings:
            result["method"] = "recomputed"
        for (method, cold), scores in ranked.items():
            own = result if method == "embeddings" else result.setdefault(method, {})
            own[split.name.lower() + "_cold" * cold] = scores | {
                "of": scores["nodes"] if cold else len(held_out.queries)
            }
        notes = _notes(task, result, split.name.lower(), rankers, ranking_set)
    return result | ({"notes": notes} if notes else {})


def _rank(
    task: "LinkTask", rankers: _Rankers, ranking_set: RankingSet
) -> dict[tuple[str, bool], dict[str, Any]]:
    """Scores by (method, whether cold items were ranked among themselves)."""
    store, reader, relation = task.store, task.store.reader(), task.links.relation
    nodes, truth = ranking_set.queries, ranking_set.truth.nodes
    own, theirs = np.split(rankers.embeddings.of_nodes(store, np.append(nodes, truth)), [len(nodes)])
    queries = rankers.queries(reader, nodes, own, are_items=relation.src_type == relation.dst_type)
    truths = rankers.items(reader, truth, theirs)
    bands = {method: ranking_set.tie_bands(queries[method], truths[method]) for method in queries}
    rounds = [_Round(ranking_set, bands, False)]
    if (cold := rankers.are_cold(reader, truth)).any():
        rounds.append(_Round(ranking_set.where(cold), {method: b[cold] for method, b in bands.items()}, True))

    parts = [part for part in store.layout.parts_of(task.item_type) if part in rankers.embeddings.parts]
    totals: dict[tuple[str, bool], Any] = {}
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        some = parts[start : start + _PARTS_AT_ONCE]
        count = partial(
            _count_part, replace(rankers, embeddings=rankers.embeddings.only(some)), queries, rounds
        )
        for counts in store.map_parts("ranking", count, some):
            totals = {key: totals.get(key, 0) + own for key, own in counts.items()}
    scores = {}
    for (method, is_cold), counts in totals.items():
        asked = rounds[is_cold].ranking_set
        each = query_scores(asked.truth, asked.ranks(counts))
        scores[method, is_cold] = {name: float(values.mean()) for name, values in each.items()} | {
            "nodes": len(each[MAIN_METRIC])
        }
    return scores


def _count_part(
    rankers: _Rankers, queries: dict[str, Array], rounds: list[_Round], reader: Reader, part: int
) -> dict[tuple[str, bool], Array]:
    nodes = reader.layout.numbers(part)
    items, counts = rankers.items(reader, nodes, rankers.embeddings.of_part(part)), {}
    for own in rounds:
        rivals = rankers.are_cold(reader, nodes) if own.cold else slice(None)
        for method, vectors in items.items():
            counts[method, own.cold] = own.ranking_set.count_rivals(
                queries[method], own.bands[method], vectors[rivals], nodes[rivals]
            )
    return counts


def _notes(
    task: "LinkTask", scores: dict[str, Any], split: str, rankers: _Rankers, ranking_set: RankingSet
) -> list[str]:
    """If a baseline wins, a sentence with the likeliest cause."""
    assert task.model
    if not (lost := shortfall(scores, split, MAIN_METRIC)):
        return []
    reader, (winner, sentence) = task.store.reader(), lost
    history = reader.degrees(rankers.seen, ranking_set.queries)
    new_queries, new_items = np.mean(history == 0), rankers.are_cold(reader, ranking_set.truth.nodes).mean()
    chance = max(CUTOFFS) / scores["items"]
    if scores[winner][split][MAIN_METRIC] < 1.5 * chance < 1:
        cause = f"the edges hold no pattern that either finds: a random order scores about {chance:.4f}"
    elif short := cut_short(task.model.card, task.count):
        cause = short
    elif new_queries > max(_MANY, new_items):
        cause = f"{new_queries:.0%} of the {split} queries have no earlier edge to go by"
    elif new_items > _MANY:
        cause = f"{new_items:.0%} of the {split} edges lead to items that have no earlier edge"
    elif np.median(history) < _FEW_EDGES:
        cause = f"half of the {split} queries have at most {np.median(history):.0f} earlier edges to go by"
    elif winner == "popularity":
        cause = "queries choose much the same popular items, whatever they chose before"
    else:
        cause = f"queries follow the items' features more closely than {task.count:,} training edges can teach"
    return [f"{sentence}, most likely because {cause}."]
