"""The node table's `display` column, which the store does not keep."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardsage.job import Job
from shardsage.store.id_types import as_stored, converted
from shardsage.tables.reading import Role, find_files, survey


def displayed(job: Job, node_type: str, wanted: list[Any]) -> dict[Any, str]:
    if not wanted:
        return {}
    ids = pa.array(wanted)
    listed = as_stored(ids)
    rows = _rows(job, node_type, lambda own, _: pc.is_in(converted(own, ids.type), listed))
    return {
        wanted[place]: text
        for own, texts in rows
        for place, text in zip(pc.index_in(converted(own, ids.type), listed).to_pylist(), texts, strict=True)
    }


def named_like(job: Job, node_type: str, text: str, limit: int) -> dict[str, str]:
    """By id, up to `limit` display names with these words, in any case. Exact matches stand alone."""
    if not any(map(str.isalpha, text)):  # a number is meant as an id
        return {}
    literal = "".join(rf"\x{{{ord(letter):x}}}" for letter in text)
    pattern = rf"(?i)(^|[^\pL\pN]){literal}($|[^\pL\pN])"
    like: dict[str, str] = {}
    exact: dict[str, str] = {}
    for ids, texts in _rows(job, node_type, lambda _, texts: pc.match_substring_regex(texts, pattern)):
        for name, shown in zip(ids.to_pylist(), texts, strict=True):
            if len(found := exact if shown.casefold() == text.casefold() else like) < limit:
                found[name.decode(errors="replace") if isinstance(name, bytes) else str(name)] = shown
    return exact or like


def _rows(
    job: Job, node_type: str, chosen: Callable[[pa.Array, pa.Array], pa.Array]
) -> Iterator[tuple[pa.Array, list[str]]]:
    """The ids and display names of the chosen rows, batch by batch."""
    table, key = job.nodes.get(node_type), f"nodes.{node_type}"
    if not (table and table.display):
        return
    roles: dict[str, Role] = {table.display: "word", table.id: "id"}
    for piece in survey(key, table, find_files(f"{key}.path", table.path), roles).pieces:
        for batch in piece.batches():
            ids, texts = batch[table.id], batch[table.display].cast(pa.large_string()).fill_null("")
            yield ids.filter(keep := chosen(ids, texts)), texts.filter(keep).to_pylist()
