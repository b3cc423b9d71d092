"""The node table's `display` column, which the store does not keep."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardsage.job import Job
from shardsage.tables.reading import Role, find_files, survey


def displayed(job: Job, node_type: str, wanted: list[Any]) -> dict[Any, str]:
    own = {str(value): value for value in wanted if not isinstance(value, bytes)}
    names = pa.array(list(own), pa.large_string())
    return (
        {own[name]: text for name, text in _rows(job, node_type, lambda ids, _: pc.is_in(ids, names))}
        if own
        else {}
    )


def named_like(job: Job, node_type: str, text: str, limit: int) -> dict[str, str]:
    """By id, up to `limit` display names with these words, in any case. Exact matches stand alone."""
    if not any(map(str.isalpha, text)):  # a number is meant as an id
        return {}
    literal = "".join(rf"\x{{{ord(letter):x}}}" for letter in text)
    pattern = rf"(?i)(^|[^\pL\pN]){literal}($|[^\pL\pN])"
    like: dict[str, str] = {}
    exact: dict[str, str] = {}
    for name, shown in _rows(job, node_type, lambda _, texts: pc.match_substring_regex(texts, pattern)):
        if len(found := exact if shown.casefold() == text.casefold() else like) < limit:
            found[name] = shown
    return exact or like


def _rows(
    job: Job, node_type: str, chosen: Callable[[pa.Array, pa.Array], pa.Array]
) -> Iterator[tuple[str, str]]:
    table, key = job.nodes.get(node_type), f"nodes.{node_type}"
    if not (table and table.display):
        return
    roles: dict[str, Role] = {table.display: "word", table.id: "id"}
    for piece in survey(key, table, find_files(f"{key}.path", table.path), roles).pieces:
        for batch in piece.batches():
            ids, texts = (
                batch[name].cast(pa.large_string()).fill_null("") for name in (table.id, table.display)
            )
            yield from zip(
                ids.filter(keep := chosen(ids, texts)).to_pylist(), texts.filter(keep).to_pylist(), strict=True
            )
