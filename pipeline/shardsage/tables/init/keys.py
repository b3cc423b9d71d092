"""Keys and foreign keys among several tables, by their names and by the overlap of their values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardsage.features.words import MAX_VOCABULARY
from shardsage.store.id_types import converted, is_numeric
from shardsage.tables.init import names
from shardsage.tables.init.entry import ISO_DATE, Entry
from shardsage.tables.init.look import share_in
from shardsage.tables.init.names import is_a, singular
from shardsage.tables.types import is_text, share

_MAX_COLUMNS = 64  # of a table, that are tried as ids
_SAMPLE = 20_000  # of a column's distinct values
_CHANCE = 1e-6  # that integers would all lie among a key's, below which they are taken to refer to it
_MANY = 200  # integers that span all of a key's range, which no count or age does


@dataclass(eq=False)
class Ids:
    """A column that could hold ids."""

    table: Entry
    name: str
    values: pa.Array  # distinct
    is_unique: bool
    is_optional: bool  # whether some rows have none
    is_whole: bool  # whether all rows were read

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """Rising, if all are integers."""
        found = converted(self.values, pa.int64())
        return None if found.null_count else np.sort(found.to_numpy()).astype(np.float64)

    @property
    def is_role(self) -> bool:
        """Whether its name says what its nodes do here, and not what they are."""
        return is_a(names.ROLES, self.name) or is_a(names.ROLES, singular(self.name))

    @property
    def is_vague(self) -> bool:
        return self.is_role or not singular(self.name)

    @property
    def is_named_id(self) -> bool:
        return self.is_role or names.is_id(self.name) or is_a(f"{names.USER}|{names.ITEM}", self.name)

    def share_in(self, other: "Ids") -> float:
        """Of a sample of these, how many the other has."""
        return share_in(self.values[:_SAMPLE], other.values)

    def can_join(self, other: "Ids") -> bool:
        """Ingest reads text as the type of the Parquet column that it meets, but converts nothing else."""
        if is_numeric(self.values.type) == is_numeric(other.values.type):
            return True
        text = other if is_numeric(self.values.type) else self
        return bool(text.table.look.head) and text.numbers is not None


@dataclass(eq=False)
class Entity:
    """A node type."""

    name: str
    key: Ids  # for a type without a table, the first column that mentions it
    is_listed: bool
    nouns: set[str]


@dataclass(eq=False)
class Reference:
    """A foreign key."""

    column: Ids
    entity: Entity

    @property
    def role(self) -> str:
        return singular(self.column.name) or self.entity.name


@dataclass
class Keys:
    entities: list[Entity] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)

    def listed_by(self, table: Entry) -> Entity | None:
        return next((own for own in self.entities if own.is_listed and own.key.table is table), None)

    def references_of(self, table: Entry) -> list[Reference]:
        own = (reference for reference in self.references if reference.column.table is table)
        return sorted(own, key=lambda reference: table.look.names.index(reference.column.name))

    def add_entity(self, name: str, key: Ids, *, listed: bool) -> Entity:
        nouns = {singular(key.name), *[singular(key.table.name)] * listed} - {""}
        taken = {entity.name for entity in self.entities}
        self.entities.append(entity := Entity(names.unused(name, taken), key, listed, nouns))
        return entity


def find_keys(tables: list[Entry]) -> Keys:
    columns = [column for table in tables for column in _id_columns(table, len(tables))]
    keys = Keys()
    for table in sorted(tables, key=lambda table: (only_answers(table, 1), -table.look.rows, table.name)):
        if key := _key(table, columns, keys):
            own = singular(key.name)
            is_vague = singular(table.name).startswith(own) or is_a(names.CODES, key.name)
            keys.add_entity(singular(table.name if is_vague else key.name), key, listed=True)
    own_keys = [entity.key for entity in keys.entities]
    waiting = [column for column in columns if column not in own_keys and not _refer(column, columns, keys)]
    # What no table lists becomes a type of its own. Roles come last, as they may be played by such a type.
    for column in sorted((own for own in waiting if own.is_named_id), key=lambda own: own.is_role):
        if not _refer(column, columns, keys) and _is_worth_a_type(column, waiting, keys):
            name = "node" if column.is_role else singular(column.name)
            keys.references.append(Reference(column, keys.add_entity(name, column, listed=False)))
    return keys


def _id_columns(table: Entry, among: int) -> Iterator[Ids]:
    look = table.look.without_vectors(among)
    other = "|".join((names.SPLITS, names.INDEXES, names.TIMES, names.WEIGHTS, names.MEASURES))
    usable = [n for n in look.names if (names.is_id(n) or not is_a(other, n)) and n not in table.answers]
    usable = sorted(usable, key=lambda name: not names.is_id(name))[:_MAX_COLUMNS]
    for name in filter(usable.__contains__, look.names):
        found = look.ids(name, optional=True)
        if found is not None and not (is_text(found.type) and share(found[:100], ISO_DATE) == 1):
            values, is_optional = found.unique(), name in look.optional
            yield Ids(
                table, name, values, len(values) == len(found) and not is_optional, is_optional, look.is_whole
            )


def only_answers(table: Entry, ids: int) -> bool:
    """Whether it has a label, and beside its `ids` columns nothing that would describe a node."""
    rest = [name for name in table.look.names if not is_a(f"{names.SPLITS}|{names.TIMES}|{names.AS_OF}", name)]
    return bool(table.answers) and (is_a(names.QUESTIONS, table.name) or len(rest) - len(table.answers) <= ids)


def _key(table: Entry, columns: list[Ids], keys: Keys) -> Ids | None:
    """A unique column that is called after its table, or is called an id and after no other, or comes first."""
    subject, own = singular(table.name), [column for column in columns if column.table is table]
    others = {singular(column.table.name) for column in columns}.union(*(e.nouns for e in keys.entities))
    others = {other for other in others if other != subject and not is_a(names.CODES, other)}
    pointers = [c for c in columns if c.table is not table and names.is_about(c.name, subject)]
    ranked = []
    for column in (column for column in own if column.is_unique):
        thing = singular(column.name)
        is_short = subject.endswith(f"_{thing}") or (not column.is_role and subject.startswith(thing))
        is_own = thing == subject or (is_short and thing not in others)
        is_foreign = column.is_role or any(names.is_about(column.name, other) for other in others)
        is_meant = any(pointer.share_in(column) > 0.5 for pointer in pointers)
        if is_own or (
            not is_foreign and (column.is_named_id or is_meant or column.name == table.look.names[0])
        ):
            ranked.append(((is_meant, is_own, column.is_named_id), column))
    for column in own if not ranked else ():
        if names.is_id(column.name) and singular(column.name) == subject and not table.answers:
            table.doubt(f"'{column.name}' would be its key, but is empty or repeated in some rows.")
    key = max(ranked, key=lambda found: found[0])[1] if ranked else None
    if key and only_answers(table, 1) and sum(column.is_named_id for column in own) < 2:
        return None if any(key.share_in(entity.key) > 0.95 for entity in keys.entities) else key
    return key


def _refer(column: Ids, columns: list[Ids], keys: Keys) -> bool:
    """Adds the column's reference, or the reason that it has none though it should."""
    shares = {entity: column.share_in(entity.key) for entity in keys.entities}
    named = [own for own in shares if any(names.is_about(column.name, noun) for noun in own.nouns)]
    least = 0.5 if column.is_named_id else 0.95
    fitting = [own for own in named if shares[own] >= least or not (own.is_listed and own.key.is_whole)]
    entity = max(fitting, key=lambda own: (singular(column.name) in own.nouns, shares[own]), default=None)
    entity = entity or _by_values(column, columns, shares)
    if entity and column.can_join(entity.key):
        keys.references.append(Reference(column, entity))
    elif entity:
        column.table.reasons[column.name] = f"it refers to {entity.name}, whose ids have another type. Cast it"
    elif named and names.is_id(column.name):
        why = f"it is named after {named[0].name}, but {1 - shares[named[0]]:.0%} of its values are no such ids"
        if is_text(column.values.type) and share(column.values[:100], r"^\d+\.0+$") == 1:
            why += f". They are written like {column.values[0]}, so cast them to integers"
        column.table.reasons[column.name] = why
    return bool(entity) or column.name in column.table.reasons


def _by_values(column: Ids, columns: list[Ids], shares: dict[Entity, float]) -> Entity | None:
    """Any small integers lie among the ids 1 to n, so for those the names have to make it likely."""
    table, found = column.table, []
    for entity, own in shares.items():
        is_whole = entity.is_listed and entity.key.is_whole
        if own < ((0.5 if column.is_named_id else 0.95) if is_whole else 0.01):
            continue
        is_sure = len(column.values) > 2 and not _could_be_chance(column, entity.key, own)
        if (
            is_sure
            or _is_hinted(column, entity)
            or (_could_play(column, entity, columns) and own > 0.9 * is_whole)
        ):
            found.append(entity)
        elif column.is_named_id and is_whole and own > 0.95 and _span(column, entity.key) > 0.9:
            table.doubt(f"'{column.name}' has values like the ids of {entity.name}, which is taken for chance.")

    def merit(entity: Entity) -> tuple[float, ...]:
        is_other, span = entity.key.table is not table, _span(column, entity.key)
        return _is_hinted(column, entity), is_other, round(shares[entity], 2), span

    if not found:
        return None
    best, *others = sorted(found, key=merit, reverse=True)
    others = [own for own in others if _is_hinted(column, own) == _is_hinted(column, best)]
    if best.is_listed and not _is_in_title(column, best) and (others or not column.is_vague):
        rivals = f" It could also be {' or '.join(own.name for own in others)}." * bool(others)
        table.doubt(f"By its values, '{column.name}' is taken to refer to {best.name}.{rivals}")
    return best


def _is_hinted(column: Ids, entity: Entity) -> bool:
    thing, meant = singular(column.name), {**names.SYNONYMS, names.ACTORS: names.PEOPLE}
    if is_a(names.KIN, thing) and entity.is_listed and entity.key.table is column.table:
        return True
    patterns = [theirs for ours, theirs in meant.items() if is_a(ours, thing)]
    return _is_in_title(column, entity) or any(is_a(own, noun) for own in patterns for noun in entity.nouns)


def _could_play(column: Ids, entity: Entity, columns: list[Ids]) -> bool:
    """A column such as src may mean any list of nodes, but hardly the row numbers of a table of events."""
    key = entity.key
    if not entity.is_listed:
        return column.is_vague and key.is_vague
    others = [own for own in columns if own.table is key.table and own.is_named_id and own is not key]
    is_events = sum(own.is_role for own in others) > 1 or (len(others) > 1 and _span(column, key) < 0.9)
    return column.is_vague and key.table is not column.table and not is_events


def _could_be_chance(column: Ids, key: Ids, found: float) -> bool:
    ours, theirs = column.numbers, key.numbers
    if ours is None or theirs is None:
        return False
    nearby = np.searchsorted(theirs, ours[-1], side="right") - np.searchsorted(theirs, ours[0])
    density = max(nearby, 1) / (ours[-1] - ours[0] + 1)
    is_sparse = density < found / 2 and found * len(ours) * math.log(density / found) < math.log(_CHANCE)
    spans_it = found > 0.99 and len(ours) >= max(_MANY, len(theirs) / 2) and _span(column, key) > 0.98
    return not (is_sparse or (spans_it and not (column.is_unique or names.is_id(column.name))))


def _span(column: Ids, key: Ids) -> float:
    """The share of the key's values that the column reaches."""
    if column.numbers is None or key.numbers is None:
        return min(1, len(column.values) / len(key.values))
    inside = (column.numbers[0] <= key.numbers) & (key.numbers <= column.numbers[-1])
    return float(inside.mean())


def _is_in_title(column: Ids, entity: Entity) -> bool:
    """As in author-paper, whose src are authors."""
    title = [singular(word) for word in names.words(column.table.name)]
    places = {names.SOURCES: title[:1], names.TARGETS: title[1:]}
    return entity.key.table is not column.table and any(
        is_a(ends, column.name) and entity.nouns & set(own) for ends, own in places.items()
    )


def _is_worth_a_type(column: Ids, waiting: list[Ids], keys: Keys) -> bool:
    """A few codes that a relation does not need for an end, such as status_id, serve better as a category."""
    table, thing = column.table, singular(column.name)
    key = keys.listed_by(table)
    lacks_end = len(keys.references_of(table)) < 2
    is_shared = any(own.table is not table and singular(own.name) == thing for own in waiting)
    if column.is_unique and not (column.is_role or is_shared):
        return lacks_end and not key
    is_main = column.is_role or (is_a(f"{names.USER}|{names.ITEM}", thing) and not is_a(names.CODES, thing))
    is_varied = len(column.values) > MAX_VOCABULARY and (is_shared or 2 * len(column.values) < table.look.rows)
    is_described = key and any(reference.entity is key for reference in keys.references)
    return is_main or is_varied or (lacks_end and not is_described)
