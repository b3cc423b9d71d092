"""Which columns of a table are its id, label and features."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardsage.errors import JobError
from shardsage.features.words import MAX_VOCABULARY, guess_kind
from shardsage.tables import columns
from shardsage.tables.columns import Rows
from shardsage.tables.init import leaks, names
from shardsage.tables.init.entry import Entry
from shardsage.tables.init.look import Look, distinct, share_in
from shardsage.tables.init.names import is_a, stem
from shardsage.tables.types import TAGS, is_list, is_text

_SAMPLE_ROWS = 20_000
_FEW_CLASSES = 50
_ROWS_A_DATE = 50  # or more, where nodes are asked about on fixed dates
_UNLABELLED = ("unknown", "unlabeled", "unlabelled")


def find_id(nodes: Look, ends: dict[str, pa.Array], edges_path: str) -> tuple[str, dict[str, float]]:
    """The column that the edges refer to, and the share of each end's values that it has."""
    likely = sorted(nodes.names, key=lambda name: (name not in ends, stem(name) not in ("", *map(stem, ends))))
    best: tuple[str, dict[str, float]] | None = None
    for name in likely[:8]:
        if (own := nodes.ids(name)) is not None and distinct(own) == len(own):
            if not nodes.is_whole:
                return name, dict.fromkeys(ends, 1.0)
            shares = {end: share_in(ids, own) for end, ids in ends.items()}
            if not best or max(shares.values()) > max(best[1].values()) + 0.2:
                best = name, shares
    if not best or not max(best[1].values()):
        raise JobError(
            f"No column of {nodes.table.path} has distinct, non-empty values that {' or '.join(ends)} of "
            f"{edges_path} refer to. List each node once, and give the node table first."
        )
    return best


def add_columns(nodes: Entry, *, predicts_edges: bool) -> None:
    nodes.use("split", nodes.split(), "train, val or test")
    display = None
    for name in nodes.named(names.LABELS):
        if (values := nodes.look.values(name, "word")) is not None and _are_names(values):
            display, nodes.reasons[name] = display or name, "it names each node, so it is no label"
    if not predicts_edges or ("split" in nodes.keys and nodes.named(names.LABELS)):
        _add_label(nodes)
    else:
        nodes.reasons |= dict.fromkeys(nodes.named(names.LABELS), "a job that predicts edges takes no label")
    if "label" in nodes.keys and "split" not in nodes.keys:
        nodes.use("timestamp", nodes.time(nodes.named(names.EVENT_TIMES)), "the newest nodes are held out")
    if "label" in nodes.keys:
        leaks.leave_out_by_name(nodes, [nodes.keys["label"]])
        leaks.leave_out_answers(nodes, [], nodes, [])
    add_features(nodes)
    add_display(nodes, display)


def add_features(table: Entry) -> None:
    kinds = {name: kind for name in table.free if (kind := _feature_kind(table, name))}
    table.use("features", list(kinds))
    words = {name: kind for name, kind in kinds.items() if kind in ("category", "tags", "text")}
    table.put("kinds", words, "each is one of: number, time, category, tags, text")


def add_display(nodes: Entry, otherwise: str | None = None) -> None:
    display = next(iter(nodes.look.named(names.DISPLAYS)), otherwise)
    if display and (shown := nodes.look.values(display, "word")) is not None and is_text(shown.type):
        nodes.use("display", display, "shown beside ids")
        nodes.reasons.pop(display, None)


def find_answers(table: Entry) -> list[str]:
    """Among several tables, where a `class` or a flag is far more often a feature than the label."""
    has_split, has_source = bool(table.split()), bool(table.named(names.SOURCES))
    found = []
    for name in table.named(f"{names.ANSWERS}|{names.LABELS}" if has_split else names.ANSWERS):
        is_end = names.is_id(name) or (has_source and is_a(names.TARGETS, name))
        is_place = is_a("y", name) and table.named("x") and not (has_split or _classes(table, name))
        if is_end or is_place or is_a(names.PAST, name) or table.time([name]):
            continue
        if is_a(names.OUTCOMES, name) and _classes(table, name) != 2 and not is_a("outcome", name):
            continue  # such as fraud_score
        if (values := table.look.values(name, "word")) is not None and not _are_names(values):
            found.append(name)
    asks = is_a(names.QUESTIONS, table.name) or table.named(names.AS_OF)
    if not found and (asks or has_split):
        other = "|".join(
            (names.SPLITS, names.AS_OF, names.TIMES, names.INDEXES, names.ROLES, names.USER, names.ITEM)
        )
        rest = [name for name in table.free if not (names.is_id(name) or is_a(other, name))]
        flags = [name for name in rest if is_a(names.FLAGS, name)]
        found = [name for name in rest if is_a(names.AFTERMATH, name)] or flags * (len(flags) == 1)
        found = found or rest[-1:] * bool(
            is_a(names.QUESTIONS, table.name)
            or (asks and len(rest) == 1)
            or (
                len(rest) == 1
                and not is_a(f"{names.WEIGHTS}|{names.MEASURES}", rest[0])
                and _classes(table, rest[0])
            )
        )
    return sorted(found, key=lambda name: (not is_a(names.LABELS, name), len(names.words(name))))


def find_lone_answer(table: Entry, key: str, time: str | None) -> list[str]:
    """Beside a foreign key and a time, one column: a flag, a future value, or yes or no on a few dates."""
    if len(rest := [name for name in table.free if name not in (key, time)]) != 1:
        return []
    times = table.seconds(time) if time else None
    is_polled = times is not None and _ROWS_A_DATE * len(np.unique(times)) <= len(times)
    is_flag = (is_polled or (not time and is_a(names.FLAGS, rest[0]))) and _classes(table, rest[0]) == 2
    return rest if is_flag or is_a(names.FUTURE, rest[0]) else []


def _are_names(values: pa.Array) -> bool:
    present = values.drop_null()
    words = (
        is_text(values.type) and not pc.all(pc.match_substring_regex(present, r"^[-+\d.,eE]*$|[|\[]")).as_py()
    )
    return words and distinct(present) > max(2, 0.8 * len(present))


def _as_labels(rows: Rows, kind: pa.DataType) -> object:
    (name,) = rows.named_by
    return rows.labels(name, columns.label_type(kind, f"column '{name}'"))


def _classes(nodes: Entry, name: str) -> int:
    """How many, if the values repeat as classes do; else zero."""
    values = nodes.look.values(name, "label")
    if values is None or not (
        is_text(values.type) or values.type == pa.bool_() or pa.types.is_integer(values.type)
    ):
        return 0
    return count if 2 <= (count := distinct(values)) <= min(_FEW_CLASSES, len(values) // 2) else 0


def _add_label(nodes: Entry) -> None:
    """By its name; or else a lone flag; or else, where a split or no header hints at one, the last classes."""
    named = sorted(nodes.named(names.LABELS), key=lambda name: len(names.words(name))) + nodes.named(
        names.OUTCOMES
    )
    flags = [name for name in nodes.named(names.FLAGS) if _classes(nodes, name) == 2]
    last = [
        name
        for name in nodes.free[-1:]
        if ("split" in nodes.keys or nodes.look.is_unnamed) and _classes(nodes, name)
    ]
    if not use_label(nodes, named or flags * (len(flags) == 1) or last) and flags:
        nodes.doubts.append(f"{', '.join(map(repr, flags))} are features. Is one of them the label?")


def use_label(nodes: Entry, candidates: list[str]) -> bool:
    """The first that ingest would take, if any."""
    for name in candidates:
        values = nodes.look.values(name, "label", _as_labels)
        if values is None or (not is_list(values.type) and distinct(values) < 2):
            nodes.reasons[name] = nodes.look.problems.get(name, "it has one value throughout")
            continue
        nodes.use("label", name, "the column to predict")
        if not is_a(names.LABELS, name):
            nodes.doubts.append(f"'{name}' is taken for the label. If it is an input, move it to features.")
        if is_text(values.type):
            nodes.look.nulls[name] += [
                word for word in values.unique().to_pylist() if str(word).lower() in _UNLABELLED
            ]
            nodes.put("task", "multilabel" * (guess_kind(values) == "tags"))
        elif (count := columns.unlabelled_as_minus_one(values)) and (
            2 * count > len(values) or pc.max(values).as_py() > 1
        ):
            nodes.look.nulls[name] += [-1]
        nodes.reasons |= {other: "it looks like another label" for other in candidates if other in nodes.free}
        return True
    return False


def _as_features(widths: set[int], rows: Rows, kind: pa.DataType) -> object:
    (name,) = rows.named_by
    form = columns.feature_form(kind, None, f"column '{name}'")
    if not (form.width or widths) and len(present := rows.batch[name].drop_null()):
        widths.add(columns.checked_width(len(present[0]), f"column '{name}'"))
    return rows.features(name, replace(form, width=form.width or min(widths, default=1)))


def _feature_kind(nodes: Entry, name: str) -> str | None:
    """None for what would only add noise, or what ingest would refuse."""
    codes = nodes.look.ids(name, optional=True) if names.is_id(name) else None
    if codes and distinct(codes) <= min(MAX_VOCABULARY, len(codes) // 2):
        return "category"
    if is_a(f"{names.IDS}|{names.INDEXES}", name):
        problem = nodes.look.id_problems.get(name) if codes is None else None
        nodes.reasons[name] = problem or "it looks like another id"
        return None
    if (values := nodes.look.values(name, "feature", partial(_as_features, set()))) is None:
        return None
    if not (is_text(values.type) or (is_list(values.type) and is_text(values.type.value_type))):
        return "number"
    sample = values[:_SAMPLE_ROWS].cast(TAGS if is_list(values.type) else pa.large_string())
    if (kind := guess_kind(sample)) == "category" and 50 < distinct(sample) > 0.9 * len(sample):
        nodes.reasons[name] = "nearly every row has a value of its own"
        return None
    return kind
