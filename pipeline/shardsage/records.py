"""The base of every JSON document in a workdir, and the digest that names things after their inputs."""

import hashlib
import json
import os
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_jsonable_python

from shardsage import storage
from shardsage.errors import RunError


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, protected_namespaces=())

    @classmethod
    def read(cls, url: str) -> Self:
        try:
            return cls.model_validate_json(storage.read_bytes(url))
        except ValidationError as error:
            if any(problem["loc"] == ("version",) for problem in error.errors()):
                raise RunError(f"{url} was written by a newer shardsage. Upgrade to open it.") from None
            raise RunError(f"{url} is damaged: {error.errors()[0]['msg']}") from None

    @classmethod
    def find(cls, url: str) -> Self | None:
        return cls.read(url) if storage.exists(url) else None

    def write(self, url: str) -> None:
        storage.write_bytes(url, self.model_dump_json(indent=1).encode())


class Receipt(Record):
    """Proof that a file was written whole."""

    rows: int
    bytes: int
    checksum: str
    """`<algorithm>:<hex digest>` of the file's bytes."""

    @staticmethod
    def of(path: str, rows: int, algorithm: str = "xxh3") -> "Receipt":
        return Receipt(rows=rows, bytes=os.path.getsize(path), checksum=storage.checksum(path, algorithm))


def digest(*inputs: Any) -> str:
    """Sixteen hex digits that change whenever any of the inputs does."""
    text = json.dumps(to_jsonable_python(inputs), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
