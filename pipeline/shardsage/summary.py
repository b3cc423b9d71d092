"""A verb's result as a few lines for a person."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
        if "report" in entry:
            yield f"{'report':<21}{entry['report']}"


def next_command(result: dict[str, Entry], job: str) -> str | None:
    stage, entry = next(reversed(result.items()), ("", {}))
    if stage == "evaluate" and isinstance(example := entry.get("example"), int | str):
        return printable(
            shlex.join(["shardsage", "similar", job, *["--"] * str(example).startswith("-"), str(example)])
        )
    verb = {
        "init": "run",
        "ingest": "train",
        "train": entry.get("current") and "embed",
        "embed": entry.get("latest") and "evaluate",
    }.get(stage)
    return shlex.join(["shardsage", verb, job]) if verb else None


def _init(entry: Entry) -> Iterator[str]:
    *others, last = entry["nodes"]
    types = f"{', '.join(others)} and {last}" if others else last
    yield f"wrote {entry['path']}: {entry['objective']} training on {types} nodes"


def _ingest(entry: Entry) -> Iterator[str]:
    yield f"{entry['nodes']:,} nodes and {entry['edges']:,} edges in {entry['shards']:,} shards"


def _train(entry: Entry) -> Iterator[str]:
    rate = f", {entry['examples_per_second']:,.0f} examples/s" if entry["examples"] else ""
    kept = f"epoch {entry['best_epoch']} of {entry['epochs']}" if entry["best_epoch"] else "the spectral start"
    yield f"{entry['objective']}, kept {kept}{rate}"
    if chosen := entry["chosen"]:
        yield f"validation chose {' '.join(f'{key}={json.dumps(value)}' for key, value in chosen.items())}"
    if scores := entry["validation"]:
        drawn = "" if scores["exact"] else ", estimated on part of the graph"
        metrics = ", ".join(f"{name} {shown(value)}" for name, value in scores.items() if name not in _COUNTS)
        yield f"val {metrics}{_sampled(scores)}{drawn}"
    if not entry["current"]:
        yield f"not made CURRENT. {entry['reason']}"


def _tune(entry: Entry) -> Iterator[str]:
    metrics = entry["metrics"]
    widths = [2 + max(8, len(name)) for name in metrics]
    yield printable("".join(map(str.ljust, metrics, widths)) + "on validation, the best first")
    for own in entry["candidates"]:
        cells = "".join(map(str.ljust, (shown(own["validation"][name]) for name in metrics), widths))
        yield printable(cells + " ".join(own["set"]) + _sampled(own["validation"]))
    for own in entry["failed"]:
        yield printable("failed".ljust(sum(widths)) + " ".join(own["set"]))


def _embed(entry: Entry) -> Iterator[str]:
    yield f"{entry['rows']:,} vectors of {entry['dim']} in {entry['path']}"
    for name, rows in entry.get("predicted", {}).items():
        yield f"{rows:,} predictions in {entry['predictions']}/{name}"
    if "changes" in entry:
        yield f"{entry['computed']:,} computed; {entry['changed']:,} changes in {entry['changes']}"
    if entry["space_changed"]:
        yield "a new model: rebuild any index of earlier vectors"
    if not entry["latest"]:
        yield "LATEST names another run"


@dataclass(frozen=True)
class ScoreTable:
    title: str
    columns: list[str]
    rows: dict[str, list[float]]


def score_tables(entry: Entry) -> Iterator[ScoreTable]:
    """An evaluation's metrics beside their baselines."""
    if "labels" in entry:
        for name, own in entry["labels"].items():
            yield from (replace(table, title=f"{name}: {table.title}") for table in score_tables(own))
    elif split := next((name for name in ("test", "val", "edges") if name in entry), None):
        what = "held-out neighbours, against random nodes" if split == "edges" else f"{split} split"
        yield _table(f"{what}{_METHODS.get(entry.get('method'), '')}{_sampled(entry[split])}", entry, split)
        for suffix, title in _APART.items():
            if apart := entry.get(split + suffix):
                yield _table(f"{title} ({apart['nodes']:,} queries)", entry, split + suffix)


def _table(title: str, entry: Entry, split: str) -> ScoreTable:
    columns = {"embeddings": entry[split]}
    baselines = {name: own for name, own in entry.items() if isinstance(own, dict) and split in own}
    columns |= {name.replace("_", " "): own[split] for name, own in baselines.items()}
    metrics = [name for name in entry[split] if name not in _COUNTS]
    return ScoreTable(title, list(columns), {name: [own[name] for own in columns.values()] for name in metrics})


def _evaluate(entry: Entry) -> Iterator[str]:
    if not (tables := list(score_tables(entry))):
        yield "nothing to score: no held-out rows"
    for table in tables:
        yield table.title
        width = 2 + max(10, *map(len, table.rows))
        widths = [2 + max(10, len(name)) for name in table.columns]
        for label, cells in {
            "": table.columns,
            **{m: list(map(shown, own)) for m, own in table.rows.items()},
        }.items():
            yield label.ljust(width) + "".join(map(str.rjust, cells, widths))
    yield from map(printable, entry.get("notes", ()))


def _verify(entry: Entry) -> Iterator[str]:
    yield f"the {entry['files']:,} files of the run {entry['run']} match their checksums"


def _rollback(entry: Entry) -> Iterator[str]:
    yield f"LATEST moved from {entry['from']} to {entry['run']}"
    if entry["model"] != entry["current_model"]:
        yield "the next run will have another model than this one; --with-model goes back to its model too"


def _prune(entry: Entry) -> Iterator[str]:
    yield f"deleted {len(entry['runs'])} runs and {len(entry['models'])} models, and kept {len(entry['kept'])}"
    yield f"cleared {len(entry['unfinished'])} unfinished runs"


def _similar(entry: Entry) -> Iterator[str]:
    yield printable(f"nearest to {entry['type']} {entry['id']}  {entry.get('display', '')}{_search(entry)}")
    width = max((len(str(neighbor["id"])) for neighbor in entry["neighbors"]), default=0)
    for neighbor in entry["neighbors"]:
        yield printable(f"{neighbor['score']:6.3f}  {neighbor['id']!s:<{width}}  {neighbor.get('display', '')}")


def shown(score: float) -> str:
    """An error in the label's unit can be of any size."""
    return f"{score:.4f}" if score == 0 or 1e-4 <= abs(score) < 1e9 else f"{score:.4g}"


def printable(line: str) -> str:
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


_DETAILS = {
    "init": _init,
    "verify": _verify,
    "rollback": _rollback,
    "prune": _prune,
    "ingest": _ingest,
    "train": _train,
    "tune": _tune,
    "embed": _embed,
    "evaluate": _evaluate,
    "similar": _similar,
    "recommend": _recommend,
}
_APART = {"_cold": "cold items, ranked among themselves", "_cold_users": "cold users, with no earlier edge"}
_METHODS: dict[str | None, str] = {
    "probe": " by linear probe",
    "recomputed": ", on embeddings computed without it",
}
