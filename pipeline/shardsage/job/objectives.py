"""The registry of objectives. It holds names, not classes, so that checking a job imports no task."""

from typing import Annotated

from pydantic import AfterValidator, WithJsonSchema

from shardsage.errors import suggest

OBJECTIVES = {
    "supervised": "shardsage.tasks.labels:LabelTask",
    "unsupervised": "shardsage.tasks.walks:WalkTask",
    "joint": "shardsage.tasks.joint:JointTask",
    "link": "shardsage.tasks.links:LinkTask",
}


def _registered(name: str) -> str:
    if name not in OBJECTIVES:
        raise ValueError(f"there is no objective '{name}'. {suggest(name, OBJECTIVES)}")
    return name


Objective = Annotated[
    str, AfterValidator(_registered), WithJsonSchema({"enum": list(OBJECTIVES), "type": "string"})
]
