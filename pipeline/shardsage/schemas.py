"""Generates schemas/ and the job-file reference from the code. A test holds the files to it."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from shardsage.job import schema, tables
from shardsage.nn.card import ModelCard
from shardsage.publish.manifest import RunManifest
from shardsage.report.evaluation import Evaluation
from shardsage.serve.recommend import Recommendations
from shardsage.store.snapshot import Manifest
from shardsage.train.promotion import Verdict

_DOCUMENTS: dict[str, type[BaseModel]] = {
    "job": schema.Job,
    "graph-manifest": Manifest,
    "model": ModelCard,
    "run-manifest": RunManifest,
    "evaluation": Evaluation,
    "verdict": Verdict,
    "recommendations": Recommendations,
}
_SECTIONS: dict[str, type[BaseModel]] = {
    "Top level": schema.Job,
    "`nodes.<type>`": tables.NodeTable,
    "`edges.<relation>`": tables.EdgeTable,
    "`labels.<name>`": tables.LabelTable,
    "`graph`": schema.GraphSettings,
    "`cluster`": schema.ClusterSettings,
    "`model`": schema.ModelSettings,
    "`train`": schema.TrainSettings,
    "`embed`": schema.EmbedSettings,
    "`publish`": schema.PublishSettings,
}


def generated_files() -> dict[str, str]:
    """Contents by path below the repository's root."""
    files = {
        f"schemas/{name}.schema.json": json.dumps(model.model_json_schema(), indent=1, ensure_ascii=False)
        + "\n"
        for name, model in _DOCUMENTS.items()
    }
    return files | {"docs/job-file.md": "\n".join(_reference()) + "\n"}


def _reference() -> Iterator[str]:
    yield "# Job file\n"
    yield "<!-- Generated from pipeline/shardsage/job/schema.py by `make schemas`. -->\n"
    yield "A job is one YAML file. Only `workdir` and `edges` are required, and an unknown key is an error."
    yield "`--set key=value` overrides a dotted key. [Training](training.md#defaults) says how the defaults"
    yield "marked *auto* follow the data."
    for title, section in _SECTIONS.items():
        yield f"\n## {title}\n\n| key | values | default | meaning |\n| --- | --- | --- | --- |"
        for key, entry in section.model_json_schema()["properties"].items():
            if "description" in entry:
                field = section.model_fields[key]
                unset = (
                    "*auto*" if "Default:" in entry["description"] or "default" in entry["description"] else ""
                )
                default = (
                    unset if field.default is None else f"`{json.dumps(entry.get('default')).strip(chr(34))}`"
                )
                shown = "required" if field.is_required() else default
                yield f"| `{key}` | {_values(entry)} | {shown} | {' '.join(entry['description'].split())} |"


def _values(entry: dict[str, Any]) -> str:
    if "anyOf" in entry:
        return ", ".join(_values(choice) for choice in entry["anyOf"] if choice.get("type") != "null")
    if choices := entry.get("enum") or ("const" in entry and [entry["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    limit = f" ≤ {entry['maximum']:,}" if "maximum" in entry else ""
    return {"array": "list", "object": "mapping"}.get(kind := entry.get("type", "object"), kind) + limit


if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(sys.argv[1], path).write_text(text)
