"""Pin the installed versions: requirements.lock to run shardsage, .ci/constraints.txt to develop it."""

import tomllib
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def pins(lines: list[str]) -> str:
    seen, waiting = set(), [(line, "") for line in lines]
    while waiting:
        line, extra = waiting.pop()
        wanted = Requirement(line)
        if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
            for key in {(canonicalize_name(wanted.name), own) for own in ("", *wanted.extras)} - seen:
                seen.add(key)
                waiting += [(inner, key[1]) for inner in requires(key[0]) or ()]
    names = sorted({name for name, _ in seen})
    pinned = "".join(f"{name}=={version(name).partition('+')[0]}\n" for name in names)
    return f"# Written by `make lock`.\n{pinned}"


project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
needed, extras = project["dependencies"], project["optional-dependencies"]
Path("requirements.lock").write_text(pins(needed + extras["s3"]))
Path(".ci/constraints.txt").write_text(pins(needed + extras["dev"]))
