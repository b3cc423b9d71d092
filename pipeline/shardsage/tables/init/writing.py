"""The commented job file."""

import json
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import yaml

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job import load_job
from shardsage.tables.init.guess import Guess, guess_job
from shardsage.tables.init.look import Look

_HEAD = """\
# Written by `shardsage init` from a look at the tables. Check its guesses, then: shardsage run <this file>
workdir: out  # the graph store, models, embeddings and reports go here
"""
_TAIL = """
# What is left out gets a default that follows the data. The keys most often changed:
# model: {dim: 128, fanouts: [10, 25]}
# train: {epochs: 10}
# embed: {neighbors: sampled, dtype: float16}
"""


def write_job(nodes_url: str | None, edges_url: str, url: str) -> dict[str, Any]:
    if storage.exists(url):
        raise JobError(f"{url} exists already. Move it away, or choose another name with --output.")
    nodes, edges = guess_job(Look.at(nodes_url) if nodes_url else None, Look.at(edges_url))
    folder = posixpath.dirname(url)
    lines = [*(_section("nodes", nodes, folder) if nodes else ()), *_section("edges", edges, folder)]
    text = _HEAD + "\n".join(lines) + "\n" + _TAIL
    job = load_job(yaml.safe_load(text))
    storage.create(url, text.encode())
    return {"path": url, "objective": job.objective, "nodes": job.node_types, "edges": list(job.edges)}


def _section(key: str, guess: Guess, folder: str) -> Iterator[str]:
    yield f"\n{key}:\n  {_yaml(guess.name)}:"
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
