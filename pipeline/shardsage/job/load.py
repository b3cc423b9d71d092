"""From a YAML file and `--set` overrides to a checked Job with absolute paths."""

import os
import posixpath
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from pydantic import ValidationError

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job.schema import Job
from shardsage.job.section import HUB_NAME

JobLike = str | os.PathLike[str] | Mapping[str, Any] | Job
Overrides = Mapping[str, Any] | Iterable[str]

MAX_JOB_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which plain YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_job(job: JobLike, overrides: Overrides = ()) -> Job:
    """Read and check a job. `overrides` is `{"train.epochs": 5}` or `["train.epochs=5"]`."""
    base, where = os.getcwd(), "job"
    if isinstance(job, Job):
        data = job.model_dump(exclude_unset=True)
    elif isinstance(job, Mapping):
        data = dict(job)
    else:
        where = os.fspath(job)
        url = storage.absolute(where, base)
        data, base = _read(url, where), posixpath.dirname(url)
    for key, value in parsed(overrides):
        _assign(data, key, value)
    frames: dict[str, Any] = {}
    try:
        loaded = _anchored(Job.model_validate(_without_objects(data, frames)), base)
    except ValidationError as error:
        raise JobError(f"{where}: {_explain(error)}") from None
    if loaded.model.layer:  # its module may lie beside the job file, or in the working directory
        sys.path += [
            folder
            for folder in {base: 0, os.getcwd(): 0}
            if storage.is_local(folder) and folder not in sys.path
        ]
    if not frames:
        return loaded
    from shardsage.job.frames import saved

    return loaded.with_paths(lambda path: saved(frames[path], loaded.workdir) if path in frames else path)


def _without_objects(value: Any, frames: dict[str, Any], keys: tuple[str, ...] = ()) -> Any:
    """Paths as strings, and each table in memory as a stand-in URL under which `frames` gets it."""
    if hasattr(value, "__arrow_c_stream__"):
        frames[url := f"frame://{len(frames)}"] = value
        return url if keys[-1] == "path" else {"path": url}
    if isinstance(value, Mapping) and len(keys) < 3:
        return {key: _without_objects(inner, frames, (*keys, key)) for key, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read(url: str, where: str) -> dict[str, Any]:
    if not (file := storage.stat(url)) or os.path.isdir(url):
        raise JobError(f"There is no job file at {url}.")
    if file.size > MAX_JOB_BYTES:
        raise JobError(f"{where} is larger than 1 MB, so it is no job file.")
    data = _yaml(storage.read_bytes(url), where)
    if not isinstance(data, dict):
        raise JobError(f"{where} must be a YAML mapping with at least the keys workdir and edges.")
    return data


def _yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{where}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise JobError(f"{where} is not YAML text in UTF-8: {str(error).splitlines()[0]}.") from None


def parsed(overrides: Overrides, option: str = "--set") -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return list(overrides.items())
    return [_parse(override, option) for override in overrides]


def _parse(override: str, option: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals or not key.strip():
        example = "5" if option == "--set" else "[5,10]"
        raise JobError(f"{option} {override}: write key=value, such as train.epochs={example}.")
    return key.strip(), _yaml(value, f"{option} {key}")


def _assign(data: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for name in parents:
        section = data.get(name) or {}
        if not isinstance(section, dict):
            raise JobError(f"--set {key}: '{name}' holds a value, not keys.")
        data[name] = dict(section)  # a copy, as YAML anchors may share one mapping between tables
        data = data[name]
    data[last] = value


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    # Pydantic adds the branch of a union to the location; users wrote no such key.
    keys = [
        str(key)
        for key in problem["loc"]
        if not str(key).startswith(("[", "constrained-", "function-", "literal["))
    ]
    if problem["type"] == "missing":
        text = "this key is required"
    elif problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    elif problem["type"] == "string_pattern_mismatch":
        text = "a name starts with a letter or digit, and may go on with those, '_', '-' and '.'"
    elif problem["type"] == "model_type":
        text = f"expected keys and values, such as {{path: ...}} for a table, but got {problem['input']!r:.80}"
    else:
        text = f"{problem['msg'][0].lower()}{problem['msg'][1:]}, but got {problem['input']!r:.80}"
    return ": ".join(filter(None, (".".join(keys), text))) + ("" if text[-1] in ".?" else ".")


def _anchored(job: Job, base: str) -> Job:
    workdir = storage.absolute(job.workdir, base)
    if "/runtime_resources/working_dir_files/" in workdir:
        raise JobError(
            f"The workdir {workdir} is inside the working directory that Ray uploaded, which Ray deletes. "
            "Give an absolute path or a URL, such as --set workdir=s3://bucket/graph."
        )
    anchored = {"workdir": workdir}
    if name := job.text_encoder:
        folder = storage.absolute(name, base)
        anchored["text_encoder"] = name if HUB_NAME.fullmatch(name) and not storage.children(folder) else folder
    return job.model_copy(update=anchored).with_paths(lambda path: storage.absolute(path, base))
