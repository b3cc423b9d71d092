"""What each of several tables is: a list of nodes, of events or links, or of questions."""

from shardsage.tables.init import names
from shardsage.tables.init.entry import Entry
from shardsage.tables.init.keys import Entity, Reference, find_keys, only_answers
from shardsage.tables.init.names import is_a
from shardsage.tables.init.nodes import find_answers, find_lone_answer

_NO_EVENT_TIMES = f"{names.BIRTHS}|{names.ENDINGS}|{names.AFTERMATH}"


class Schema:
    def __init__(self, tables: list[Entry]) -> None:
        for table in tables:
            table.name = table.name or "table"
            table.answers = find_answers(table)
        self.tables, self.keys = tables, find_keys(tables)
        self.references = {table: self.keys.references_of(table) for table in tables}
        self.times = {table: self._time_of(table) for table in tables}
        for table in tables:
            if len(own := self.references[table]) == 1 and not (table.answers or self.keys.listed_by(table)):
                table.answers = find_lone_answer(table, own[0].column.name, self.times[table])
        self.entities = {table: entity for table in tables if (entity := self._entity_of(table))}
        others = [table for table in tables if self.references[table] and table not in self.entities]
        self.questions = [table for table in others if table.answers]
        self.links = [table for table in others if self._holds_edges(table)]

    def _time_of(self, table: Entry) -> str | None:
        taken = [*(reference.column.name for reference in self.references[table]), *table.answers]
        return table.time([name for name in table.free if not (name in taken or is_a(_NO_EVENT_TIMES, name))])

    def _entity_of(self, table: Entry) -> Entity | None:
        """A row is a node if others refer to it, or if no edge can stand for it."""
        entity, references = self.keys.listed_by(table), self.references[table]
        if entity and any(reference.entity is entity for reference in self.keys.references):
            return entity
        if entity and references and table.answers:
            is_event = len(references) == 2 and self.times[table]
            return None if is_event or only_answers(table, len(references) + 1) else entity
        if len(references) != 1 or table.answers or is_a(names.QUESTIONS, table.name):
            return None
        if all(map(names.is_id, table.look.names)):  # it translates ids, and says nothing of the nodes
            return None
        if entity:
            return None if self.times[table] else entity
        key = references[0].column  # if it is unique, the table says more about another's nodes
        return self.keys.add_entity(names.singular(table.name), key, listed=True) if key.is_unique else None

    def _holds_edges(self, table: Entry) -> bool:
        """Payments with is_fraud do too. A bare list of questions does only if nothing else joins its ends."""
        own = self.references[table]
        if not (table.answers or is_a(names.QUESTIONS, table.name)):
            return True
        if len(own) == 1 or not table.answers:
            return False
        others = (theirs for other, theirs in self.references.items() if len(theirs) > 1 and not other.answers)
        is_joined = any({end.entity for end in own} <= {end.entity for end in theirs} for theirs in others)
        return not (is_joined and only_answers(table, len(own)))

    def ends(self, table: Entry) -> list[Reference]:
        """Its node, or its foreign keys: roles first, and from sources and users to targets and items."""
        if entity := self.entities.get(table):
            return [Reference(entity.key, entity)]

        def place(end: Reference) -> tuple[int, ...]:
            is_user, is_item = (is_a(side, end.entity.name) for side in (names.USER, names.ITEM))
            is_late = is_item == (len(self.references[table]) == 2)  # an item is the second of any number
            return not end.column.is_role, is_a(names.TARGETS, end.column.name), not is_user, is_late

        return sorted(self.references[table], key=place)

    @property
    def pair(self) -> list[int] | None:
        """The places of the nodes, if any, and of the edges, where the tables are no more than that."""
        places = list(range(len(self.tables)))
        if len(places) > 2:
            return None
        if any(table.look.is_unnamed for table in self.tables) or not self.keys.references:
            return places
        if self.questions or len(self.links) != 1 or any(self.references[table] for table in self.entities):
            return None
        (edges,) = self.links
        if len(places) == 2:
            plain = "|".join((names.WEIGHTS, names.TIMES, names.SPLITS, names.INDEXES))
            has_features = sum(not is_a(plain, name) for name in edges.look.names) > 2
            has_label = any(table.answers for table in self.entities)
            if (has_features and has_label) or len(self.references[edges]) > 2:
                return None
        return sorted(places, key=lambda place: self.tables[place] is edges)
