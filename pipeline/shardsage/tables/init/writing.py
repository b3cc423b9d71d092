"""The commented job file."""

import json
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.job import Job, load_job
from shardsage.tables.init.entry import Entry
from shardsage.tables.init.guess import guess_job

_HEAD = """\
# Written by `shardsage init` from a look at the tables. Check its guesses, then: shardsage run <this file>
workdir: out  # the graph store, models, embeddings and reports go here
"""
_TAIL = """
# What is left out gets a default that follows the data. The keys most often changed:
# model: {dim: 128, fanouts: [10, 25]}
# train: {epochs: 10}
# embed: {neighbors: sampled}
"""


def write_job(nodes_url: str | None, edges_url: str, url: str, check: Callable[[Job], None]) -> dict[str, Any]:
    """Nothing is written if `check` refuses the job."""
    if storage.exists(url):
        raise JobError(f"{url} exists already. Move it away, or choose another name with --output.")
    entries, folder = guess_job(nodes_url, edges_url), posixpath.dirname(url)
    lines = [line for key, entry in entries.items() for line in _section(key, entry, folder)]
    text = _HEAD + "\n".join(lines) + "\n" + _TAIL
    check(job := load_job({"workdir": f"{folder}/out"} | {key: {e.name: e.keys} for key, e in entries.items()}))
    storage.create(url, text.encode())
    notes = {f"{key}.{entry.name}": _notes(entry) for key, entry in entries.items()}
    for key, own in notes.items():
        for note in own:
            progress.say(f"{key}: {note}")
    return {
        "path": url,
        "objective": job.objective,
        "nodes": job.node_types,
        "edges": list(job.edges),
        "notes": notes,
    }


def _notes(entry: Entry) -> list[str]:
    """The doubts, and the columns that were left out. Each is one line, whatever a column is called."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in entry.reasons.items():
        by_reason.setdefault(reason.rstrip("."), []).append(repr(name))
    left_out = [f"Left out {', '.join(names)}: {reason}." for reason, names in by_reason.items()]
    return ["".join(c if c.isprintable() else " " for c in note) for note in (*entry.doubts, *left_out)]


def _section(key: str, guess: Entry, folder: str) -> Iterator[str]:
    yield f"\n{key}:\n  {_yaml(guess.name)}:"
    yield from (f"    # {note}" for note in _notes(guess))
    for name, value in guess.keys.items():
        near = name == "path" and value.startswith(f"{folder}/")
        remark = guess.remarks[name] and f"  # {guess.remarks[name]}"
        yield f"    {name}: {_yaml(os.path.relpath(value, folder) if near else value)}{remark}"


def _yaml(value: Any) -> str:
    """On one line, whatever a column is called."""
    plain = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, width=1 << 30, sort_keys=False
    )[1:-2]
    return json.dumps(value) if "\n" in plain else plain
