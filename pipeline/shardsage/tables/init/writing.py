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
from shardsage.summary import printable
from shardsage.tables.init.entry import Entry
from shardsage.tables.init.guess import guess_job

_FIRST = ("path", "columns", "adjacency", "id", "type", "src", "dst", "src_type", "dst_type")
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


def write_job(tables: list[str], url: str, check: Callable[[Job], None]) -> dict[str, Any]:
    """Nothing is written if `check` refuses the job."""
    if storage.exists(url):
        raise JobError(f"{url} exists already. Move it away, or choose another name with --output.")
    draft, folder = guess_job(tables), posixpath.dirname(url)
    sections = {key: entries for key, entries in draft.entries.items() if entries}
    notes = {f"{key}.{entry.name}": entry.notes for key, entries in sections.items() for entry in entries}
    skipped = [printable(f"Left out {path}: {reason}") for path, reason in draft.skipped.items()]
    lines = [f"# {note}" for note in skipped]
    for key, entries in sections.items():
        lines += [f"\n{key}:", *(line for entry in entries for line in _lines(entry, folder))]
    lines += [f"\ntrain:\n  {key}: {_yaml(value)}" for key, value in draft.train.items()]
    keys = {key: {entry.name: entry.keys for entry in entries} for key, entries in sections.items()}
    check(job := load_job({"workdir": f"{folder}/out", "train": draft.train} | keys))
    storage.create(url, (_HEAD + "\n".join(lines) + "\n" + _TAIL).encode())
    notes |= {"tables": skipped} if skipped else {}
    for key, own in notes.items():
        for note in own:
            progress.say(f"{key}: {note}")
    return {
        "path": url,
        "objective": job.objective,
        "nodes": job.node_types,
        "edges": list(job.edges),
        "labels": job.label_names,
        "notes": notes,
    }


def _lines(guess: Entry, folder: str) -> Iterator[str]:
    yield f"  {_yaml(guess.name)}:"
    yield from (f"    # {note}" for note in guess.notes)
    for name, value in sorted(guess.keys.items(), key=lambda item: item[0] not in _FIRST):
        near = name == "path" and value.startswith(f"{folder}/")
        remark = guess.remarks[name] and f"  # {guess.remarks[name]}"
        yield f"    {name}: {_yaml(os.path.relpath(value, folder) if near else value)}{remark}"


def _yaml(value: Any) -> str:
    """On one line, whatever a column is called."""
    plain = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, width=1 << 30, sort_keys=False
    )[1:-2]
    return json.dumps(value) if "\n" in plain else plain
