"""How high the embeddings rank held-out items, beside popularity and content alone."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardsage import storage
from shardsage.evaluate.published import published_rows
from shardsage.features.transforms import model_inputs
from shardsage.infer.passes import Inference
from shardsage.infer.writing import Writer, whole_part, write_parts
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.publish.manifest import RunManifest, part_path
from shardsage.publish.reading import read_embeddings, unit_length
from shardsage.sampling.links import find_links, link_lists, seen_before
from shardsage.sampling.views import GraphView, Withheld
from shardsage.store.cache import Store
from shardsage.store.hashing import salt
from shardsage.store.native import Array
from shardsage.store.reader import Reader
from shardsage.store.shard import Adjacency, Column
from shardsage.store.snapshot import Split
from shardsage.tasks.ranking import HeldOutLinks, RankingSet, ranking_scores

MAX_QUERIES = 50_000
MIN_QUERIES = 1_000
_MAX_SCORES = 4e9  # queries × catalogue
_MAX_VALUES = 1 << 25  # of the held-out items' vectors


@dataclass(frozen=True)
class _Rankers:
    """Each method as vectors whose inner products are its scores."""

    folder: str  # of the embeddings
    popularity: Adjacency
    content: Column | None
    seen: Adjacency
    seen_by: Adjacency  # an item that nobody has seen is cold

    def items(self, reader: Reader, nodes: Array, embeddings: Array) -> dict[str, Array]:
        vectors = {"embeddings": embeddings, "popularity": reader.degrees(self.popularity, nodes)[:, None]}
        if self.content:
            vectors["content_only"] = unit_length(reader.gather(self.content, nodes, np.float32))
        return {name: values.astype(np.float32) for name, values in vectors.items()}

    def queries(
        self, reader: Reader, ranking_set: RankingSet, embeddings: Array, *, are_items: bool
    ) -> dict[str, Array]:
        ones = np.ones((len(embeddings), 1), np.float32)
        vectors = {"embeddings": embeddings, "popularity": ones}
        if self.content and are_items:
            vectors["content_only"] = reader.gather(self.content, ranking_set.queries, np.float32)
        elif self.content:  # a user is the average of what they have seen
            vectors["content_only"] = reader.reduce(
                self.content, reader.sample(self.seen, ranking_set.queries), "mean"
            )
        return vectors


def score_links(job: Job, store: Store, run: RunManifest, model: Model) -> dict[str, Any]:
    assert job.target_relation
    links, card = find_links(store, job.target_relation, job.seed), model.card
    relation, folder = links.relation, store.workdir.runs.entry(run.run)
    withheld = Withheld(links, Split.TEST if links.holdout else Split.VAL)
    edges = GraphView(card.architecture.weighted, withheld=withheld).neighbors(store)
    unpublished = store.folder("unpublished", (run.inputs, links))
    # Where the published rows have used what is held out, scoring needs embeddings that have not.
    if again := edges != GraphView(card.architecture.weighted).neighbors(store):
        inference, folder = Inference(job, store, model, withheld), unpublished
        write_parts(inference, partial(whole_part, Writer.of(inference, folder)), f"{folder}/receipts")
    has_content = bool(store.snapshot.node_type(relation.dst_type).features)
    content = model_inputs(store, card.transforms, edges) if has_content else None
    popularity = link_lists(store, links, [Split.TRAIN], positive=True, by_item=True)
    catalogue = store.snapshot.node_type(relation.dst_type).count
    limit = int(np.clip(_MAX_SCORES // catalogue, MIN_QUERIES, MAX_QUERIES))

    result: dict[str, Any] = {
        "task": "link",
        "method": "recomputed" if again else "published",
        "items": catalogue,
    }
    for split in (Split.TEST,) if links.holdout else (Split.VAL, Split.TEST):
        if questions := HeldOutLinks.find(store, links, split):
            rankers = _Rankers(
                folder, popularity, content, questions.seen, seen_before(store, links, split, by_item=True)
            )
            max_items = _MAX_VALUES // max(run.dim, card.transforms.width)
            ranking_set = questions.draw(store.reader(), limit, salt(job.seed, "val"), max_items)
            ranked = _rank(
                store, rankers, ranking_set, run.dim, relation.dst_type, relation.src_type == relation.dst_type
            )
            for (method, cold), scores in ranked.items():
                name = f"{split.name.lower()}{'_cold' * cold}"
                of = {"of": scores["nodes"] if cold else len(questions.queries)}
                (result if method == "embeddings" else result.setdefault(method, {}))[name] = scores | of
    storage.remove(unpublished)
    return result


def _rank(
    store: Store, rankers: _Rankers, ranking_set: RankingSet, dim: int, item_type: str, are_items: bool
) -> dict[tuple[str, bool], dict[str, Any]]:
    """Scores by (method, whether cold items were ranked among themselves)."""
    reader = store.reader()
    embeddings = published_rows(
        store, rankers.folder, dim, np.concatenate([ranking_set.queries, ranking_set.truth.nodes])
    )
    queries = rankers.queries(reader, ranking_set, embeddings[: len(ranking_set.queries)], are_items=are_items)
    truths = rankers.items(reader, ranking_set.truth.nodes, embeddings[len(ranking_set.queries) :])
    scores = {method: ranking_set.tie_bands(queries[method], truths[method]) for method in queries}
    rounds = {False: (ranking_set, scores)}
    if (cold := reader.degrees(rankers.seen_by, ranking_set.truth.nodes) == 0).any():
        rounds[True] = (
            ranking_set.where(cold),
            {method: s[cold] for method, s in scores.items()},
        )
    sizes = store.snapshot.node_type(item_type).rows
    parts = [part for part, rows in zip(store.layout.parts_of(item_type), sizes, strict=True) if rows]
    totals: dict[tuple[str, bool], Any] = {}
    for start in range(0, len(parts), 64):  # so that the driver holds few parts' counts
        task = partial(_count_part, rankers, queries, rounds)
        for counts in store.cluster.map_parts("ranking", task, store.layout, parts[start : start + 64]):
            totals = {key: totals.get(key, 0) + above for key, above in counts.items()}
    return {
        (method, cold): ranking_scores(truth := rounds[cold][0].truth, rounds[cold][0].ranks(above))
        | {"nodes": int((truth.counts > 0).sum())}
        for (method, cold), above in totals.items()
    }


def _count_part(
    rankers: _Rankers,
    queries: dict[str, Array],
    rounds: dict[bool, tuple[RankingSet, dict[str, Array]]],
    reader: Reader,
    part: int,
) -> dict[tuple[str, bool], Array]:
    nodes = reader.layout.numbers(part)
    items = rankers.items(reader, nodes, read_embeddings(f"{rankers.folder}/{part_path(reader.layout, part)}"))
    counts = {}
    for cold, (ranking_set, scores) in rounds.items():
        rivals = reader.degrees(rankers.seen_by, nodes) == 0 if cold else slice(None)
        for method, vectors in items.items():
            counts[method, cold] = ranking_set.count_rivals(
                queries[method], scores[method], vectors[rivals], nodes[rivals]
            )
    return counts
