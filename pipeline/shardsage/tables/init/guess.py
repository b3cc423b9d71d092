"""Which column plays which part, by names and values."""

import re
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.features.encoders import guess_kind
from shardsage.tables.columns import SPLITS, feature_form
from shardsage.tables.init.look import Look, stem
from shardsage.tables.types import TAGS, is_number

_SOURCES = r"(src|source|from|u|head|start)(_node)?(_?id)?|node_?1"
_TARGETS = r"(dst|dest|destination|target|to|v|tail|end)(_node)?(_?id)?|node_?2"
_USERS = r"(user|customer|member|visitor|account|buyer|viewer|reviewer|listener|player|session|uid).*"
_ITEMS = (
    r"(item|movie|film|product|song|track|book|place|venue|business|article|game|artist|video|"
    r"isbn|sku|asin|title|iid).*"
)
_WEIGHTS = r"weight|rating|stars|score|count|plays|quantity|w"
_TIMES = r"time|timestamp|date|datetime|ts|.*_(at|time|date)"
_LABELS = r"label|labels|class|target|y|topic"
_SPLITS = r"split|set|subset|fold"


@dataclass
class Guess:
    """One table's entry in the job file: each key's value, and a remark on some."""

    name: str
    keys: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)

    def put(self, key: str, value: Any, remark: str = "") -> None:
        if value:
            self.keys[key], self.remarks[key] = value, remark


def guess_job(nodes: Look | None, edges: Look) -> tuple[Guess | None, Guess]:
    src, dst = _ends(edges)
    id_column, shares = _id_column(nodes, edges, (src, dst)) if nodes else (None, {})
    two_kinds = stem(src) != stem(dst) and any(re.fullmatch(_ITEMS, stem(end)) for end in (src, dst))
    bipartite = two_kinds or bool(shares and min(shares.values()) < 0.5)
    listed = [src, dst]
    if nodes and id_column and bipartite:
        listed = [
            max(listed, key=lambda e: (stem(e) in (stem(id_column), stem(nodes.subject)), shares[e], e == dst))
        ]
    types = {
        end: _type_name(stem(end) if bipartite else stem(nodes.subject) if nodes else "") for end in (src, dst)
    }
    if bipartite and nodes and stem(listed[0]) in ("title", "name") and nodes.subject:
        types[listed[0]] = _type_name(stem(nodes.subject))
    if bipartite and (types[src] == types[dst] or re.fullmatch(_SOURCES, types[src])):
        types = {src: "user", dst: "item"}

    relation = Guess(edges.subject or "edges")
    relation.put("path", edges.table.path)
    relation.put("src", src, "the users: training predicts which dst each goes with" if bipartite else "")
    relation.put("dst", dst)
    for key, end in (("src_type", src), ("dst_type", dst)) if bipartite else ():
        relation.put(key, types[end])
    relation.put("weight", _weight(edges, (src, dst)), "heavier edges count more; 0 carries no message")
    relation.put("timestamp", _time(edges, (src, dst)), "the newest edges are held out" if bipartite else "")
    relation.put("split", _split(edges), "val and test edges are held out")
    if not (nodes and id_column):
        return None, relation
    if not (nodes.is_whole(id_column) and all(edges.is_whole(end) and shares[end] == 1 for end in listed)):
        relation.put("unknown_nodes", "add", "some ids may be missing from the node table; or drop, or error")
    return _node_table(nodes, types[listed[0]], id_column, labelled=not bipartite), relation


def _type_name(name: str) -> str:
    return name if re.fullmatch(r"[^\W_][\w-]{0,99}", name) else "node"


def _ends(edges: Look) -> tuple[str, str]:
    src = edges.named(_SOURCES) or edges.named(_USERS)
    dst = edges.named(_TARGETS, (src,)) or edges.named(_ITEMS, (src,))
    others = (
        name
        for name in edges.names
        if name not in (src, dst)
        and not re.fullmatch(f"{_WEIGHTS}|{_TIMES}|{_SPLITS}|(edge|row|index)?", stem(name))
        and edges.ids(name) is not None
    )
    src, dst = src or next(others, None), dst or next(others, None)
    if not (src and dst):
        raise JobError(f"{edges.table.path} needs two columns of ids, but has {', '.join(edges.names[:20])}.")
    for end in (src, dst):
        if edges.ids(end) is None:
            raise JobError(
                f"{edges.table.path}: column '{end}' cannot hold ids: it has empty cells or fractions."
            )
    return src, dst


def _id_column(nodes: Look, edges: Look, ends: tuple[str, str]) -> tuple[str, dict[str, float]]:
    """The column that the edges refer to, and the share of each end's values that it has."""
    likely = sorted(nodes.names, key=lambda name: (name not in ends, stem(name) not in ("", *map(stem, ends))))
    best: tuple[str, dict[str, float]] | None = None
    for name in likely[:8]:
        if (own := nodes.ids(name)) is not None and len(own.unique()) == len(own):
            shares = {end: pc.mean(pc.is_in(edges.ids(end), own)).as_py() for end in ends}
            if not nodes.is_whole(name):
                return name, dict.fromkeys(ends, 1.0)
            if not best or max(shares.values()) > max(best[1].values()) + 0.2:
                best = name, shares
    if not best or not max(best[1].values()):
        raise JobError(
            f"No column of {nodes.table.path} has distinct, non-empty values that {ends[0]} or {ends[1]} of "
            f"{edges.table.path} refer to. List each node once, and give the node table first."
        )
    return best


def _weight(edges: Look, taken: tuple[str, str]) -> str | None:
    if not ((name := edges.named(_WEIGHTS, taken)) and is_number(edges.types[name])):
        return None
    weights = edges.values(name).cast(pa.float64(), safe=False)
    return name if not weights.null_count and pc.min(weights).as_py() >= 0 else None


def _time(table: Look, taken: tuple[str, ...]) -> str | None:
    name = table.named(_TIMES, taken)
    return name if name and (is_number(table.types[name]) or pa.types.is_temporal(table.types[name])) else None


def _split(table: Look) -> str | None:
    if not (name := table.named(_SPLITS)):
        return None
    found = table.values(name, "word").drop_null().unique().to_pylist()
    return name if all(str(value).strip().lower() in SPLITS for value in found) else None


def _node_table(nodes: Look, name: str, id_column: str, *, labelled: bool) -> Guess:
    label, split = nodes.named(_LABELS, (id_column,)), _split(nodes)
    features, left_out = [], []
    kinds: dict[str, str] = {}
    for column in (c for c in nodes.names if c not in (id_column, label, split)):
        if kind := _feature_kind(nodes, column):
            features.append(column)
            kinds |= {column: kind} if kind in ("category", "tags", "text") else {}
        else:
            left_out.append(column)
    guess = Guess(name)
    guess.put("path", nodes.table.path)
    guess.put("id", id_column)
    guess.put("features", features, f"left out: {', '.join(map(repr, left_out))}" if left_out else "")
    guess.put("kinds", kinds, "each is one of: number, time, category, tags, text")
    guess.put("label", labelled and label, "the column to predict")
    if (
        labelled
        and label
        and nodes.types[label] == pa.large_string()
        and guess_kind(nodes.values(label)) == "tags"
    ):
        guess.put("task", "multilabel")
    guess.put("split", split, "train, val or test")
    guess.put("display", nodes.named(r"(.*_)?(title|name)"), "shown beside ids")
    return guess


def _feature_kind(nodes: Look, column: str) -> str | None:
    """None for what would only add noise: other ids, links, and columns that are empty or of no known type."""
    if re.fullmatch(r"(.*[\W_])?(id|ID|Id|url|URL|uuid)|.*[a-z](Id|ID)", column):
        return None
    try:
        form = feature_form(nodes.types[column], None, column)
    except JobError:
        return None
    if form.holds != "words":
        return form.holds
    sample = nodes.values(column).cast(form.type)
    kind = guess_kind(sample)
    return (
        None
        if kind == "category" and form.type != TAGS and 50 < len(sample.unique()) > 0.9 * len(sample)
        else kind
    )
