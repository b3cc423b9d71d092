"""Do films that training never saw get useful embeddings? On MovieTweetings in data/, cut by time.

The model is trained on the first 80% of the ratings. Tonight's tables hold the first 90%, and all films.
Each rating of a new film in the last 10% is then ranked among the new films that its user has not rated.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas
import pyarrow.parquet as pq
import shardsage

from benchmarks import measure

DATA = Path(__file__).parent.parent / "data/movietweetings-100k"
CUTOFF = 20


def job_of(workdir: Path, films: pandas.DataFrame, ratings: pandas.DataFrame, seed: int) -> dict:
    edges = {"src": "user", "dst": "item", "src_type": "user", "dst_type": "film", "weight": "weight"}
    return {
        "workdir": workdir,
        "seed": seed,
        "nodes": {"film": {"path": films, "features": ["features"]}},
        "edges": {"rated": {"path": ratings, "timestamp": "timestamp", **edges}},
    }


def vectors(folder: str, node_type: str) -> pandas.DataFrame:
    table = pq.read_table(Path(folder, node_type))
    return pandas.DataFrame(np.stack(table["embedding"].to_numpy()), table["id"].to_pylist())


def unit(rows: pandas.DataFrame) -> pandas.DataFrame:
    return rows.div(np.linalg.norm(rows, axis=1).clip(1e-9), axis=0)


def hit_rate(
    users: pandas.DataFrame, films: pandas.DataFrame, seen: pandas.DataFrame, later: pandas.DataFrame
) -> float:
    """Ties are decided by lot."""
    later = later[later.item.isin(films.index)]
    scores = users.loc[later.user].to_numpy(float) @ films.to_numpy(float).T
    scores += 1e-7 * np.random.default_rng(0).random(scores.shape)
    rated = seen[seen.item.isin(films.index)].groupby("user").item.agg(list)
    for row, user in enumerate(later.user):
        scores[row, films.index.get_indexer(rated.get(user, []))] = -np.inf
    own = scores[np.arange(len(later)), films.index.get_indexer(later.item)]
    return float(np.mean((scores > own[:, None]).sum(axis=1) < CUTOFF))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    films = pandas.read_parquet(DATA / "items.parquet")
    ratings = pandas.read_parquet(DATA / "interactions.parquet").sort_values("timestamp", ignore_index=True)
    past, tonight = (ratings[: len(ratings) * percent // 100] for percent in (80, 90))
    later = ratings[len(tonight) :][lambda rows: rows.user.isin(tonight.user)]
    new = films.id[~films.id.isin(past.item)]
    groups = {"all new films": new, "those rated by tonight": new[new.isin(tonight.item)]}
    groups["those not yet rated"] = new[~new.isin(tonight.item)]

    content = pandas.DataFrame(np.stack(films.features), films.id)
    tastes = content.loc[tonight.item].groupby(tonight.user.to_numpy()).mean()
    counts = tonight.item.value_counts().reindex(films.id, fill_value=0).to_frame()
    rankers = {"embeddings": [], "content alone": [(unit(tastes), unit(content))]}
    rankers["popularity tonight"] = [(pandas.DataFrame(1, tastes.index, [0]), counts)]
    with shardsage.connect():
        for seed in range(arguments.seeds):
            shutil.rmtree(workdir := measure.SCRATCH / "new-films", ignore_errors=True)
            shardsage.train(job_of(workdir, films[films.id.isin(past.item)], past, seed))
            folder = shardsage.embed(job_of(workdir, films, tonight, seed))["embed"]["path"]
            rankers["embeddings"].append((vectors(folder, "user"), vectors(folder, "film")))
    measure.print_header(f"hit rate@{CUTOFF} among", "films", "ratings", *rankers)
    for name, ids in groups.items():
        scores = [
            [hit_rate(users, items.loc[ids], tonight, later) for users, items in runs]
            for runs in rankers.values()
        ]
        shown = [f"{np.mean(s):.3f}" + f" ({min(s):.3f}–{max(s):.3f})" * (len(s) > 1) for s in scores]
        measure.print_row(name, len(ids), later.item.isin(ids).sum(), *shown)


if __name__ == "__main__":
    main()
