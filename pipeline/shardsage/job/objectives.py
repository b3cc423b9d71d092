"""The values of `train.objective`, and where each one's Task is."""

from typing import Annotated

from pydantic import AfterValidator, WithJsonSchema

from shardsage.errors import suggest
from shardsage.job.section import modules_in

OBJECTIVES = {name: f"shardsage.tasks.objectives.{name}:Objective" for name in modules_in("tasks/objectives")}


def _registered(name: str) -> str:
    if name not in OBJECTIVES:
        raise ValueError(f"there is no objective '{name}'. {suggest(name, OBJECTIVES)}")
    return name


Objective = Annotated[
    str, AfterValidator(_registered), WithJsonSchema({"enum": list(OBJECTIVES), "type": "string"})
]
