"""A job over one table of edges and perhaps one of nodes, whose columns may have any names, or none."""

import re

import pyarrow as pa

from shardsage.errors import JobError
from shardsage.store.id_types import converted, is_numeric
from shardsage.tables.init import names
from shardsage.tables.init.edges import add_attributes, find_ends, has_two_types
from shardsage.tables.init.entry import Draft, Entry
from shardsage.tables.init.names import is_a, stem
from shardsage.tables.init.nodes import add_columns, find_id
from shardsage.tables.types import is_text

_SIDES = f"{names.USERS}|{names.ITEMS}"


def guess_pair(nodes: Entry | None, edges: Entry) -> Draft:
    src, dst = ends = find_ends(edges, nodes.look.names if nodes else [])
    edges.name = edges.name or "edges"
    edges.use("src", src)
    edges.use("dst", dst)
    add_attributes(edges)
    two_types, sure = has_two_types(edges, ends)
    entries, types, listed = {"edges": edges}, {end: _type_name(stem(end)) for end in ends}, src
    if nodes:
        entries["nodes"] = nodes
        id_column, shares = find_id(nodes.look, ends, edges.look.table.path)
        if not sure or min(shares.values()) < 0.5:  # a table that lists both ends speaks for one type
            two_types = min(shares.values()) < 0.5 or (two_types and is_a(_SIDES, nodes.name))
            sure = sure and two_types and stem(src) != stem(dst) and not is_a(names.SOURCES, src)
        listed = _listed_end(nodes, id_column, shares) if two_types else src
        if not two_types or (stem(listed) in ("title", "name") and nodes.name):
            types[listed] = _type_name(stem(nodes.name))
        for end in [listed] if two_types else ends:
            _check_matches(nodes, id_column, edges, end)
            if not (nodes.look.is_whole and edges.look.is_whole and shares[end] == 1):
                edges.put(
                    "unknown_nodes", "add", "some ids may be missing from the node table; or drop, or error"
                )
        nodes.use("id", id_column)
        add_columns(nodes, predicts_edges=two_types)
    if two_types:
        if types[src] == types[dst] or is_a(names.SOURCES, types[src]):
            types = {src: "user", dst: "item"}
            if nodes and _type_name(stem(nodes.name)) not in ("node", *types.values()):
                types[listed] = stem(nodes.name)
        types[dst] = "item" if types[dst] == "node" else types[dst]
        edges.put("src_type", types[src], "without a label, training predicts which dst each src goes with")
        edges.put("dst_type", types[dst])
    if nodes:
        nodes.name = types[listed]
    if not sure:
        edges.doubts.append(_doubt_of_types(src, dst, two_types))
    draft = Draft()
    for section, entry in entries.items():
        entry.finish()
        draft.add(section, entry)
    return draft


def _listed_end(nodes: Entry, id_column: str, shares: dict[str, float]) -> str:
    """Which of two node types the table lists: by the names, and else by the ids."""
    src, dst = shares
    hinted = {src: is_a(names.USERS, nodes.name), dst: is_a(names.ITEMS, nodes.name)}
    own = (stem(id_column), stem(nodes.name))
    return max(
        shares, key=lambda end: (bool(shares[end]), stem(end) in own, hinted[end], shares[end], end == dst)
    )


def _type_name(name: str) -> str:
    return name if re.fullmatch(r"[^\W_][\w-]{0,99}", name) else "node"


def _doubt_of_types(src: str, dst: str, two_types: bool) -> str:
    if two_types:
        return (
            f"'{src}' and '{dst}' are taken for two node types. If they are one, remove src_type and dst_type."
        )
    return (
        f"'{src}' and '{dst}' are taken for one node type, so the same id in both is one node. "
        "If they are two, such as users and items, set src_type and dst_type."
    )


def _check_matches(nodes: Entry, id_column: str, edges: Entry, end: str) -> None:
    """Text that names the same nodes as a column of numbers must be plain numbers too."""
    sides = [(nodes.look, id_column), (edges.look, end)]
    for (look, name), (other, other_name) in (sides, sides[::-1]):
        numbers, texts = look.ids(name), other.ids(other_name)
        assert numbers is not None and texts is not None
        if (
            is_numeric(numbers.type)
            and is_text(texts.type)
            and converted(texts, _widest(numbers.type)).null_count
        ):
            raise JobError(
                f"Column '{name}' of {look.table.path} holds {numbers.type}, but column '{other_name}' of "
                f"{other.table.path} holds other ids. Give the ids one type."
            )


def _widest(kind: pa.DataType) -> pa.DataType:
    return kind if pa.types.is_decimal(kind) else pa.decimal128(38, 0)
