"""Which columns of an edge table are its ends, weight and time, and whether the ends are of one type."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.store import id_types
from shardsage.tables.formats import MATRIX_BANNER
from shardsage.tables.init import names
from shardsage.tables.init.entry import ISO_DATE, Entry
from shardsage.tables.init.look import Look, distinct, share_in
from shardsage.tables.init.names import is_a, stem
from shardsage.tables.types import is_number, is_text, share

_TOP_RATING = 10


def find_ends(edges: Entry, node_columns: list[str]) -> dict[str, pa.Array]:
    """By column, the ids of the sources and of the destinations."""
    look = edges.look
    if look.is_unnamed:
        return _ends_by_place(edges)
    src = next(iter(look.named(names.SOURCES) or look.named(names.USERS)), None)
    dst = next(iter(look.named(names.TARGETS, src) or look.named(names.ITEMS, src)), None)
    other = "|".join((names.WEIGHTS, names.TIMES, names.SPLITS, names.INDEXES, "rel|relation|predicate"))
    usable = _usable(look, [name for name in look.names if name not in (src, dst) and not is_a(other, name)])
    # The row's own id comes last, and a column that the node table has too comes first.
    own = [n for n, ids in usable.items() if stem(n) in ("", stem(edges.name)) and distinct(ids) == len(ids)]
    others = iter(sorted(usable, key=lambda name: (name in own, name not in node_columns)))
    return _two(look, [src or next(others, None), dst or next(others, None)])


def _usable(look: Look, candidates: list[str]) -> dict[str, pa.Array]:
    found = {name: ids for name in candidates[:8] if (ids := look.ids(name)) is not None}
    dated = [name for name, ids in found.items() if is_text(ids.type) and share(ids[:100], ISO_DATE) == 1]
    return {name: ids for name, ids in found.items() if name not in dated}


def _two(look: Look, chosen: Sequence[str | None]) -> dict[str, pa.Array]:
    ends = {name: ids for name in chosen if name and (ids := look.ids(name)) is not None}
    if len(ends) < 2:
        problems = "".join(f" '{name}' cannot hold them: {why}" for name, why in look.id_problems.items())
        listed = ", ".join(look.names[:20])
        raise JobError(f"{look.table.path} needs two columns of ids, but has {listed}.{problems:.500}")
    return ends


def _ends_by_place(edges: Entry) -> dict[str, pa.Array]:
    """The first two columns of ids, or the outer two of a triple. They are renamed if others lie between."""
    look, usable = edges.look, _usable(edges.look, edges.look.names)
    ends = _two(look, [*usable][:2] if look.ids("dst") is not None else ["src", "dst"])
    given = dict(zip(ends, ("src", "dst"), strict=True))
    if len(usable) == len(look.names) == 3:
        heads, between, tails = usable.values()
        few = 3 * distinct(between) < min(distinct(heads), distinct(tails))
        if few and share_in(tails, heads) > share_in(between.unique(), heads) / 2:
            edges.doubts.append("The lines are taken for triples: head, relation, tail.")
            edges.reasons["relation"] = "all edges are of one relation. For several, give each a table"
            given = dict(zip(look.names, ("head", "relation", "tail"), strict=True))
    renamed = [given.get(name, f"column{i + 1}") for i, name in enumerate(look.names)]
    if renamed != look.names:
        named = Entry.at(look.table.path, renamed)
        edges.look, edges.keys, edges.remarks = named.look, named.keys, named.remarks
    return _two(edges.look, ["head", "tail"] if "head" in renamed else ["src", "dst"])


def add_attributes(edges: Entry) -> None:
    edges.use("split", edges.split(), "val and test edges are held out")
    edges.use("timestamp", edges.time(edges.free), "where edges are predicted, the newest are held out")
    add_weight(edges, edges.free if edges.look.is_unnamed else edges.named(names.WEIGHTS))
    for name in edges.named(f"{names.LABELS}|{names.OUTCOMES}"):
        edges.reasons[name] = "it looks like a label of the edges"
    if (stars := _ratings(edges)) and stars[0] < stars[1]:
        edges.doubt(f"Even a rating of {stars[0]:g} is a positive. To predict only good ones, set min_weight.")


def add_weight(edges: Entry, candidates: list[str]) -> None:
    for name in candidates:
        weights = edges.look.values(name, "number", lambda rows, _: rows.weights(rows.named_by[0]))
        if weights is not None and pc.any(pc.greater(weights.cast(pa.float64(), safe=False), 0)).as_py():
            edges.use("weight", name, "heavier edges count more; 0 carries no message")
            break


def _ratings(edges: Entry) -> tuple[float, float] | None:
    """The lowest and the highest, if the weights look like stars."""
    name = edges.keys.get("weight", "")
    values = edges.look.values(name, "number") if name else None
    if values is None or not is_number(values.type) or not (edges.look.is_unnamed or is_a(names.RATINGS, name)):
        return None
    found = np.asarray(values.cast(pa.float64(), safe=False).unique())
    stars = not (2 * found % 1).any() and 3 <= found.max() <= _TOP_RATING
    return (found.min(), found.max()) if stars or is_a(names.RATINGS, name) else None


def has_two_types(edges: Entry, ends: dict[str, pa.Array]) -> tuple[bool, bool]:
    """The guess, and whether it is beyond doubt."""
    (src, sources), (dst, targets) = ends.items()
    first = edges.look.head[0] if edges.look.head else ""
    if declared := re.match(r"% *(bip|a?sym)\b", first):  # KONECT
        return declared[1] == "bip", True
    if re.match(MATRIX_BANNER, first):
        rows, columns = next(line for line in edges.look.head if line[:1].strip("% ")).split()[:2]
        return rows != columns, rows != columns or "general" not in first.lower()
    if id_types.is_numeric(sources.type) != id_types.is_numeric(targets.type):
        return True, True
    alike = stem(src).rstrip("_12") == stem(dst).rstrip("_12")
    if alike or (is_a(names.SOURCES, src) and not edges.look.is_unnamed):
        return False, True
    if any(is_a(names.ITEMS, end) for end in ends) or (is_a(names.USERS, src) and not stem(dst)):
        return True, True
    if not (shared := share_in(targets, sources)):
        return True, False
    if edges.look.first.adjacency:  # in a graph of one type, each neighbour has a line too
        unlisted = shared < 1 and not any(len(line.split()) == 1 for line in edges.look.head)
        return unlisted or _loops_by_chance(sources, targets), False
    rated = _ratings(edges) is not None
    return "::" in first or (rated and _loops_by_chance(sources, targets)), False


def _loops_by_chance(sources: pa.Array, targets: pa.Array) -> bool:
    """User 5 rates item 5 about as often as chance has it, while few graphs of one type have such loops."""
    spelt = [id_types.converted(ids, pa.string()) for ids in (sources, targets)]
    both = pa.concat_arrays(spelt).dictionary_encode()
    src, dst = both.indices.to_numpy().reshape(2, -1)
    counts = [np.bincount(end, minlength=len(both.dictionary)) for end in (src, dst)]
    expected = counts[0] @ counts[1] / len(src)
    return bool(expected / 4 < (src == dst).sum() < 4 * expected)
