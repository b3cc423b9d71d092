"""The key of a cached table: its builder's arguments, in order, and the version of the code.

Nobody writes a key by hand, so none can lack something that its table depends on.
"""

import dataclasses
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from pydantic import BaseModel

from shardsage import storage
from shardsage.store.files import Table


@cache
def code_version() -> str:
    """A hash of this package's source."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return storage.hash_of(b"".join(path.read_bytes() for path in sources))


def key_of(inputs: Any, roots: tuple[str, ...]) -> str:
    """Sixteen hex digits. A table counts by its path below one of `roots`, so that a workdir can move."""

    def spelt(value: Any) -> Any:
        match value:
            case Table():
                root = next((root for root in roots if value.folder.startswith(f"{root}/")), "")
                return value.folder.removeprefix(root), value.parts
            case partial():
                return spelt((value.func, value.args, value.keywords))
            case FunctionType() if not value.__closure__:
                return value.__module__, value.__qualname__
            case BaseModel():
                return type(value).__name__, value.model_dump_json()
            case dict():
                return spelt(list(value.items()))
            case list() | tuple():
                return [spelt(item) for item in value]
            case np.ndarray():
                return value.dtype, value.shape, storage.hash_of(value.tobytes())
            case None | str() | bytes() | int() | float() | range() | Enum() | np.generic():
                return value
            case _ if dataclasses.is_dataclass(value):
                fields = dataclasses.fields(value)
                return type(value).__name__, spelt([getattr(value, field.name) for field in fields])
        raise TypeError(f"A cached table cannot depend on a {type(value).__name__}.")

    return storage.hash_of(repr((code_version(), spelt(inputs))).encode())[:16]
