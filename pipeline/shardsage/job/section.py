"""What all sections of the job file share."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from shardsage.errors import suggest

# Type and relation names become folder names.
Name = Annotated[str, Field(pattern=r"^[^\W_][\w.-]*$", max_length=100)]
Columns = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])]
Count = Annotated[
    int,
    Field(ge=1, strict=True),
    BeforeValidator(lambda v: int(v) if isinstance(v, str) and v.isdecimal() else v),
]
Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
# For a key that a release did not have. Unset, it stays out of digests, so stored work keeps its names.
Added = Field(exclude_if=lambda value: value is None)
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")  # publisher/model@revision


def modules_in(folder: str) -> list[str]:
    """The values of a key that has a module for each. None is imported, so that a job is checked quickly."""
    return sorted(path.stem for path in (Path(__file__).parent.parent / folder).glob("[a-z]*.py"))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        return {} if data is None else data
