"""Ids as a caller in Python hands them over."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from shardsage.errors import JobError
from shardsage.tables.columns import id_family
from shardsage.tables.types import plain


def id_array(values: Any, name: str) -> pa.Array:
    """From any collection of ids."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise JobError(f"{name} takes a list of ids, such as [{values!r}].")
    if not hasattr(values, "__array__"):
        values = list(values)
        if not all(isinstance(own, int) and abs(own) < 2**63 for own in values):  # as text, they fit any list
            values = [str(own) if isinstance(own, int | np.integer) else own for own in values]
    try:
        listed = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
        listed = plain(pa.chunked_array([listed]).combine_chunks())
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise JobError(f"{name} holds something that is no id: {error}") from None
    if listed.null_count:
        raise JobError(f"{name} holds a missing value, which is no id.")
    if len(listed):
        id_family(listed.type, name)
    return listed if len(listed) else pa.array([], pa.string())
