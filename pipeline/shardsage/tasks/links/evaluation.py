"""How high the embeddings rank held-out items, beside what a user would do without them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardsage.features.transforms import model_inputs
from shardsage.publish.reading import unit_length
from shardsage.sampling.batch import EdgeSet
from shardsage.sampling.links import seen_before
from shardsage.store.csr import CSR, offsets_of
from shardsage.store.hashing import salt
from shardsage.store.ids import MISSING
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Split
from shardsage.tasks.links.lists import Lists, among
from shardsage.tasks.links.ranking import CUTOFFS, MAIN_METRIC, HeldOutLinks, RankingSet, query_scores
from shardsage.tasks.scoring import Embeddings, Published, cut_short, is_clear, shortfall

if TYPE_CHECKING:
    from shardsage.tasks.links.task import LinkTask

MAX_QUERIES = 50_000
MIN_QUERIES = 1_000
COVERAGE_QUERIES = 2_000
_MAX_SCORES = 4e9  # queries × catalogue
_MAX_VALUES = 1 << 25  # of the held-out items' vectors
_PARTS_AT_ONCE = 64  # whose counts the driver holds
_MANY = 0.3  # the share of cold queries or items that is taken to explain a loss
_FEW_EDGES = 5
_COLD_ITEMS, _COLD_USERS = "_cold", "_cold_users"  # after a split's name

_Each = dict[str, dict[str, dict[str, Array]]]  # each query's score, by the suffix above, method and metric


@dataclass(frozen=True)
class _Rankers:
    """The methods whose scores are inner products of vectors."""

    embeddings: Embeddings
    popularity: Column
    counts: dict[str, int]  # by method, its place in `popularity`
    content: Column | None
    seen: Adjacency
    seen_by: Adjacency  # an item that nobody has seen is cold

    def items(self, reader: Reader, nodes: Array, embeddings: Array) -> dict[str, Array]:
        counts = reader.gather(self.popularity, nodes)
        vectors = {"embeddings": embeddings} | {name: counts[:, [place]] for name, place in self.counts.items()}
        if self.content:
            vectors["content_only"] = unit_length(reader.gather(self.content, nodes, np.float32))
        return vectors

    def queries(self, reader: Reader, nodes: Array, embeddings: Array, *, are_items: bool) -> dict[str, Array]:
        vectors = {"embeddings": embeddings} | dict.fromkeys(self.counts, np.ones((len(nodes), 1), np.float32))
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


def evaluate(task: "LinkTask", published: Published) -> dict[str, Any]:
    """Each split is ranked from the graph as it stood before it, which published rows may have outgrown."""
    from shardsage.tasks.links.baselines import Baselines, chosen_settings  # loads SciPy

    assert task.model
    store, links, card, reader = task.store, task.links, task.model.card, task.store.reader()
    items = store.snapshot.node_type(task.item_type)
    limit = int(np.clip(_MAX_SCORES // max(1, items.count), MIN_QUERIES, MAX_QUERIES))
    max_items = _MAX_VALUES // max(card.architecture.dim, card.transforms.width)
    result: dict[str, Any] = {"task": "link", "method": "published", "items": items.count}
    notes: list[str] = []
    settings = chosen_settings(task)
    for split in (Split.TEST,) if links.holdout else (Split.VAL, Split.TEST):
        held_out, view = HeldOutLinks.find(store, links, split, task.rosters), task.view(split)
        ranking_set = held_out and held_out.draw(reader, limit, salt(task.job.seed, "val"), max_items)
        if not (held_out and ranking_set and len(ranking_set.queries)):
            continue
        baselines, name = Baselines.before(task, held_out, ranking_set.queries), split.name.lower()
        content = model_inputs(store, card.transforms, view.neighbors(store)) if items.features else None
        seen_by = seen_before(store, links, split, by_item=True)
        with published.seeing(view) as embeddings:
            counts = baselines.counts(settings)
            rankers = _Rankers(embeddings, baselines.popularity, counts, content, held_out.seen, seen_by)
            each, lists = _rank(task, rankers, ranking_set, baselines.problem.seen)
        if embeddings is not published.embeddings:
            result["method"] = "recomputed"
        lists["item_to_item"] = baselines.item_to_item(settings)
        each[""]["item_to_item"] = _scores_of(lists["item_to_item"], ranking_set, items.count)
        if (cold := reader.degrees(held_out.seen, ranking_set.queries) == 0).any():
            each[_COLD_USERS] = {
                method: {metric: values[cold] for metric, values in own.items()}
                for method, own in each[""].items()
            }
        _record(result, name, each, lists, len(held_out.queries))
        for method, own in baselines.described(settings).items():
            result[method]["settings"] = own
        notes = _notes(task, result, name, each, rankers, ranking_set)
    return result | ({"notes": notes} if notes else {})


def _record(result: dict[str, Any], split: str, each: _Each, lists: dict[str, Lists], queries: int) -> None:
    for suffix, methods in each.items():
        for method, metrics in methods.items():
            scores = {metric: float(values.mean()) for metric, values in metrics.items()}
            if not suffix:
                listed = np.setdiff1d(lists[method].items[:COVERAGE_QUERIES, : max(CUTOFFS)], MISSING)
                scores[f"coverage@{max(CUTOFFS)}"] = len(listed) / result["items"]
            count = len(metrics[MAIN_METRIC])
            own = result if method == "embeddings" else result.setdefault(method, {})
            own[split + suffix] = scores | {"nodes": count, "of": count if suffix else queries}


def _rank(
    task: "LinkTask", rankers: _Rankers, ranking_set: RankingSet, seen: CSR
) -> tuple[_Each, dict[str, Lists]]:
    """With each method's lists for the first of the queries."""
    store, reader, relation = task.store, task.store.reader(), task.links.relation
    nodes, truth = ranking_set.queries, ranking_set.truth.nodes
    own, theirs = np.split(rankers.embeddings.of_nodes(store, np.append(nodes, truth)), [len(nodes)])
    queries = rankers.queries(reader, nodes, own, are_items=relation.src_type == relation.dst_type)
    truths = rankers.items(reader, truth, theirs)
    bands = {method: ranking_set.tie_bands(queries[method], truths[method]) for method in queries}
    rounds = {"": _Round(ranking_set, bands)}
    if (cold := rankers.are_cold(reader, truth)).any():
        rounds[_COLD_ITEMS] = _Round(ranking_set.where(cold), {method: b[cold] for method, b in bands.items()})
    firsts = seen.offsets[: COVERAGE_QUERIES + 1]
    seen = seen.take(firsts, slice(firsts[-1]))

    parts = [part for part in store.layout.parts_of(task.item_type) if part in rankers.embeddings.parts]
    totals: dict[tuple[str, str], Any] = {}
    lists = dict.fromkeys(queries, Lists.empty(len(seen), max(CUTOFFS)))
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        some = parts[start : start + _PARTS_AT_ONCE]
        narrowed = replace(rankers, embeddings=rankers.embeddings.only(some))
        for counts, best in store.map_parts(
            "ranking", partial(_rank_part, narrowed, queries, rounds, seen), some
        ):
            totals = {key: totals.get(key, 0) + own for key, own in counts.items()}
            lists = {method: own.joined(best[method]) for method, own in lists.items()}
    each: _Each = {suffix: {} for suffix in rounds}
    for (suffix, method), counts in totals.items():
        asked = rounds[suffix].ranking_set
        each[suffix][method] = query_scores(asked.truth, asked.ranks(counts))
    return each, lists


def _rank_part(
    rankers: _Rankers,
    queries: dict[str, Array],
    rounds: dict[str, _Round],
    seen: CSR,
    reader: Reader,
    part: int,
) -> tuple[dict[tuple[str, str], Array], dict[str, Lists]]:
    nodes = reader.layout.numbers(part)
    items, counts, barred = (
        rankers.items(reader, nodes, rankers.embeddings.of_part(part)),
        {},
        among(seen, nodes),
    )
    for suffix, own in rounds.items():
        rivals = rankers.are_cold(reader, nodes) if suffix else slice(None)
        for method, vectors in items.items():
            counts[suffix, method] = own.ranking_set.count_rivals(
                queries[method], own.bands[method], vectors[rivals], nodes[rivals]
            )
    return counts, {
        method: Lists.of_vectors(queries[method][: len(seen)], vectors, barred, max(CUTOFFS)).named(nodes)
        for method, vectors in items.items()
    }


def _scores_of(lists: Lists, ranking_set: RankingSet, catalogue: int) -> dict[str, Array]:
    """Of a method that gives lists. All other items tie, behind those."""
    truth, listed, excluded = ranking_set.truth, lists.as_csr(), ranking_set.excluded
    rivals = ~EdgeSet(excluded.targets, excluded.nodes, directed=True).has(listed.targets, listed.nodes)
    passed, (rows, places) = offsets_of(rivals), np.nonzero(lists.items[truth.targets] == truth.nodes[:, None])
    above = np.diff(passed[listed.offsets])
    counts = np.stack([above, np.maximum(catalogue - excluded.counts - above, 0)], axis=1)[truth.targets]
    firsts = listed.offsets[truth.targets[rows]]
    counts[rows, 0], counts[rows, 1] = passed[firsts + places] - passed[firsts], 0
    return query_scores(truth, ranking_set.ranks(counts))


def _notes(
    task: "LinkTask",
    scores: dict[str, Any],
    split: str,
    each: _Each,
    rankers: _Rankers,
    ranking_set: RankingSet,
) -> list[str]:
    """Where a baseline wins: a sentence, with the likeliest cause if the gap is more than noise."""

    def is_clear_win(suffix: str, method: str) -> bool:
        return is_clear(each[suffix][method][MAIN_METRIC] - each[suffix]["embeddings"][MAIN_METRIC])

    notes = []
    if (lost := shortfall(scores, split, MAIN_METRIC)) and is_clear_win("", lost[0]):
        notes.append(
            f"{lost[1]}, most likely because {_cause(task, scores, split, lost[0], rankers, ranking_set)}."
        )
    elif lost:
        notes.append(f"{lost[1]}, by no more than the noise of {len(ranking_set.queries):,} queries.")
    lost = shortfall(scores, split + _COLD_USERS, MAIN_METRIC) if _COLD_USERS in each else None
    if lost and is_clear_win(_COLD_USERS, lost[0]):
        notes.append(f"{lost[1]} for cold users.")
    return notes


def _cause(
    task: "LinkTask",
    scores: dict[str, Any],
    split: str,
    winner: str,
    rankers: _Rankers,
    ranking_set: RankingSet,
) -> str:
    assert task.model
    reader, best = task.store.reader(), scores[winner][split][MAIN_METRIC]
    history = reader.degrees(rankers.seen, ranking_set.queries)
    new_queries, new_items = np.mean(history == 0), rankers.are_cold(reader, ranking_set.truth.nodes).mean()
    chance = max(CUTOFFS) / scores["items"]
    if best < 1.5 * chance < 1:
        return f"the edges hold no pattern that either finds: a random order scores about {chance:.4f}"
    if short := cut_short(task.model.card, task.count):
        return short
    if new_queries > max(_MANY, new_items):
        return f"{new_queries:.0%} of the {split} queries have no earlier edge to go by"
    if new_items > _MANY:
        return f"{new_items:.0%} of the {split} edges lead to items that have no earlier edge"
    if np.median(history) < _FEW_EDGES:
        return f"half of the {split} queries have at most {np.median(history):.0f} earlier edges to go by"
    if max(scores[name][split][MAIN_METRIC] for name in rankers.counts) > 0.95 * best:
        return "queries choose much the same popular items, whatever they chose before"
    if winner == "item_to_item":
        dim = task.model.card.architecture.dim
        return f"it keeps weights for pairs of items, of which vectors of {dim} values (model.dim) keep less"
    return f"queries follow the items' features more closely than {task.count:,} training edges can teach"
