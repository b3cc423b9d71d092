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
        drawn = "" if scores["exact"] else ", with sampled neighbours"
        shown = ", ".join(f"{name} {value:.4f}" for name, value in scores.items() if name not in _COUNTS)
        yield f"val {shown}{_sampled(scores)}{drawn}"


def _embed(entry: Entry) -> Iterator[str]:
    yield f"{entry['rows']:,} vectors of {entry['dim']} in {entry['path']}"


def _evaluate(entry: Entry) -> Iterator[str]:
    split = next((name for name in ("test", "val", "edges") if name in entry), None)
    if not split:
        yield "nothing to score: no held-out rows"
        return
    by_probe = " by linear probe" if entry.get("method") == "probe" else ""
    what = "neighbours against random nodes" if split == "edges" else f"{split} split{by_probe}"
    yield f"{what}{_sampled(entry[split])}"
    columns = {"embeddings": entry[split]}
    columns |= {
        name.replace("_", " "): entry[name][split] for name in _BASELINES if split in entry.get(name, ())
    }
    yield " " * 12 + "".join(f"{name:>15}" for name in columns)
    for metric in (name for name in entry[split] if name not in _COUNTS):
        yield f"{metric:<12}" + "".join(f"{scores[metric]:>15.4f}" for scores in columns.values())


def _sampled(scores: Entry) -> str:
    return (
        f" (a sample of {scores['nodes']:,} of {scores['of']:,} nodes)"
        if scores["nodes"] < scores["of"]
        else ""
    )


_BASELINES = ("features_only",)
_DETAILS = {"ingest": _ingest, "train": _train, "embed": _embed, "evaluate": _evaluate}
