"""A verb's result as a few lines for a person."""

from collections.abc import Iterator
from typing import Any

Entry = dict[str, Any]

_COUNTS = ("nodes", "of", "exact", "loss")


def lines(result: dict[str, Entry]) -> Iterator[str]:
    if not result:
        yield "Everything is up to date. `shardsage status JOB` shows what the workdir holds."
    for stage, entry in result.items():
        state = entry.get("state") or ("up to date" if entry.get("skipped") else f"{entry['seconds']:.1f} s")
        details = list(_DETAILS[stage](entry)) if state != "missing" else []
        yield f"{stage:<9}{state:>10}  {details[0] if details else ''}".rstrip()
        yield from (" " * 21 + line for line in details[1:])


def _ingest(entry: Entry) -> Iterator[str]:
    yield f"{entry['nodes']:,} nodes and {entry['edges']:,} edges in {entry['shards']:,} shards"


def _train(entry: Entry) -> Iterator[str]:
    rate = f", {entry['examples_per_second']:,.0f} examples/s" if entry["examples"] else ""
    yield f"{entry['objective']}, kept epoch {entry['best_epoch']} of {entry['epochs']}{rate}"
    if scores := entry["validation"]:
        drawn = "" if scores["exact"] else ", estimated on part of the graph"
        shown = ", ".join(f"{name} {value:.4f}" for name, value in scores.items() if name not in _COUNTS)
        yield f"val {shown}{_sampled(scores)}{drawn}"


def _embed(entry: Entry) -> Iterator[str]:
    yield f"{entry['rows']:,} vectors of {entry['dim']} in {entry['path']}"


def _evaluate(entry: Entry) -> Iterator[str]:
    split = next((name for name in ("test", "val", "edges") if name in entry), None)
    if not split:
        yield "nothing to score: no held-out rows"
        return
    what = "neighbours against random nodes" if split == "edges" else f"{split} split"
    yield f"{what}{_METHODS.get(entry.get('method'), '')}{_sampled(entry[split])}"
    yield from _table(entry, split)
    if cold := entry.get(f"{split}_cold"):
        yield f"cold items, ranked among themselves ({cold['nodes']:,} queries)"
        yield from _table(entry, f"{split}_cold")


def _table(entry: Entry, split: str) -> Iterator[str]:
    columns = {"embeddings": entry[split]}
    columns |= {
        name.replace("_", " "): entry[name][split] for name in _BASELINES if split in entry.get(name, ())
    }
    yield " " * 12 + "".join(f"{name:>15}" for name in columns)
    for metric in (name for name in entry[split] if name not in _COUNTS):
        yield f"{metric:<12}" + "".join(f"{scores[metric]:>15.4f}" for scores in columns.values())


def _similar(entry: Entry) -> Iterator[str]:
    yield _printable(f"nearest to {entry['type']} {entry['id']}  {entry.get('display', '')}{_search(entry)}")
    width = max((len(str(neighbor["id"])) for neighbor in entry["neighbors"]), default=0)
    for neighbor in entry["neighbors"]:
        yield _printable(
            f"{neighbor['score']:6.3f}  {neighbor['id']!s:<{width}}  {neighbor.get('display', '')}"
        )


def _printable(line: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in line).rstrip()


def _recommend(entry: Entry) -> Iterator[str]:
    yield f"the top {entry['k']} for each {entry['query_type']}: {entry['rows']:,} rows{_search(entry)}"
    yield entry["path"]


def _search(entry: Entry) -> str:
    return f" (approximate, measured recall {entry['recall']:.3f})" if "recall" in entry else ""


def _sampled(scores: Entry) -> str:
    return (
        f" (a sample of {scores['nodes']:,} of {scores['of']:,} nodes)"
        if scores["nodes"] < scores["of"]
        else ""
    )


_BASELINES = ("features_only", "popularity", "content_only")
_DETAILS = {
    "ingest": _ingest,
    "train": _train,
    "embed": _embed,
    "evaluate": _evaluate,
    "similar": _similar,
    "recommend": _recommend,
}
_METHODS: dict[str | None, str] = {
    "probe": " by linear probe",
    "recomputed": ", on embeddings computed without it",
}
