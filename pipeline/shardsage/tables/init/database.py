"""A job over several tables, from what each of them is."""

from dataclasses import replace
from itertools import combinations

from shardsage.errors import JobError
from shardsage.tables.init import leaks, names
from shardsage.tables.init.edges import add_attributes, add_weight
from shardsage.tables.init.entry import Draft, Entry
from shardsage.tables.init.keys import Reference
from shardsage.tables.init.look import share_in
from shardsage.tables.init.names import is_a
from shardsage.tables.init.nodes import add_display, add_features, use_label
from shardsage.tables.init.schema import Schema

_MAX_PAIRED = 3  # of more foreign keys than these, only one is joined to the others
_SHARED = ("timestamp", "features", "kinds")  # by the relations and the questions of one table
_END_KEYS = {1: {"id": "type"}, 2: {"src": "src_type", "dst": "dst_type"}}


def guess_database(schema: Schema) -> Draft:
    return _Database(schema).draft()


class _Database:
    def __init__(self, schema: Schema) -> None:
        self._schema, self._draft = schema, Draft()
        for table in schema.tables:
            table.used |= {reference.column.name for reference in schema.references[table]}
        # A node's own label yields to a table of questions, whose answers it usually sums up.
        nodes = [table for table in schema.entities if not schema.questions or table.split()]
        self._labelled = [table for table in (*nodes, *schema.questions) if use_label(table, table.answers)]
        self._questions = [table for table in schema.questions if table in self._labelled]
        self._asked = {table: schema.ends(table)[:2] for table in self._labelled}
        self._is_dated = any(map(self._timestamp, self._labelled))

    def draft(self) -> Draft:
        schema, draft = self._schema, self._draft
        for table in self._labelled:
            table.use("split", table.split(), "train, val or test")
        # Without labels an edge has no features, so the rows of one foreign key would say nothing.
        links = [table for table in schema.links if self._labelled or len(schema.references[table]) > 1]
        for table in schema.entities:
            self._add_nodes(table)
        for table in schema.tables:
            if table in links or table in self._questions:
                self._add_rows(table, is_link=table in links)
            elif table not in schema.entities:
                why = (
                    "it has neither two foreign keys nor a label."
                    if schema.references[table]
                    else "no key joins it to another table."
                )
                draft.skipped[table.look.table.path] = " ".join([why, *table.notes])
            table.finish()
        if not draft.entries["edges"]:
            said = " ".join(f"{path}: {why}" for path, why in draft.skipped.items())
            raise JobError(
                f"These tables give no edges. {said:.800} Call a foreign key after its table, such as "
                "customer_id, or write the job file yourself."
            )
        if not self._labelled:
            self._choose_relation()
        return draft

    def _timestamp(self, table: Entry) -> str | None:
        """When the row's event happened or its node came to be. Nodes that are asked about are always there."""
        time, entity = self._schema.times[table], self._schema.entities.get(table)
        if not (time and entity):
            return time
        if any(end.entity is entity for asking in self._questions for end in self._asked[asking]):
            return None
        if table not in self._labelled:
            return time
        # Its own label is asked at that time, which for a customer's first day would be too early.
        is_event = self._schema.references[table] and not is_a(names.BEGINNINGS, time)
        return time if is_event or is_a(names.EVENT_TIMES, time) else None

    def _add_features(self, table: Entry) -> None:
        """Less what would give an answer away. Events from before a question cannot."""
        timestamp, own = table.keys.get("timestamp"), self._schema.ends(table)[:2]
        for name in table.named(names.SPLITS):
            table.reasons[name] = table.look.problems.get(name, "only labels are held out")
        if self._labelled:
            is_past = self._is_dated and timestamp and table not in self._labelled
            leaks.leave_out_by_name(
                table, [] if is_past else [asking.keys["label"] for asking in self._labelled]
            )
        if self._is_dated:
            leaks.leave_out_later_times(table, timestamp)
        for asking, asked in self._asked.items():
            is_same = [end.entity for end in own] == [end.entity for end in asked]
            if asking is table or (is_same and not (timestamp and self._timestamp(asking))):
                ours, theirs = ([end.column.name for end in ends] for ends in (own, asked))
                leaks.leave_out_answers(table, ours, asking, theirs)
        add_features(table)

    def _add_nodes(self, table: Entry) -> None:
        (own,) = self._schema.ends(table)
        table.use("id", own.column.name)
        if self._is_dated:
            table.use("timestamp", self._timestamp(table), "earlier questions do not see the node")
        if not self._labelled and (flags := table.named(names.FLAGS)):
            table.doubt(f"Features: {', '.join(map(repr, flags))}. To predict one, make it the label.")
        self._add_features(table)
        add_display(table)
        for reference in self._schema.references[table]:
            relation = table.derived(f"{table.name}_{reference.role}", ())
            if self._is_dated or not self._labelled:
                relation.put("timestamp", self._schema.times[table], "the edge is as old as its row")
                relation.put_nulls([self._schema.times[table]])
            self._add("edges", relation, [own, reference])
        table.name = own.entity.name
        self._draft.add("nodes", table)

    def _add_rows(self, table: Entry, *, is_link: bool) -> None:
        if entity := self._schema.keys.listed_by(table):
            table.reasons[entity.key.name] = "it is the row's own id, which no other table refers to"
        if self._labelled:
            table.use("timestamp", self._timestamp(table), "a question sees only what came before it")
            if table not in self._questions and "timestamp" not in table.keys:
                add_weight(table, table.named("weight|w"))
            self._add_features(table)
        else:
            add_attributes(table)
            table.reasons |= dict.fromkeys(table.free, "edges that are predicted need no features")
        entries = [self._add_questions(table)] if table in self._questions else []
        entries += self._add_links(table) if is_link else []
        entries[0].speaks_for(table)

    def _add_questions(self, table: Entry) -> Entry:
        label, title = table.keys["label"], [w for w in names.words(table.name) if not is_a(names.QUESTIONS, w)]
        name = label if table in self._schema.links and not is_a(names.LABELS, label) else "_".join(title)
        entry, ends = table.derived(name or label, ("label", "task", "split", *_SHARED)), self._asked[table]
        if (entity := self._schema.keys.listed_by(table)) and entity.key.name not in _END_KEYS[len(ends)]:
            entry.put("keep", [entity.key.name], "copied into the predictions")
            del table.reasons[entity.key.name]
        if len(self._schema.references[table]) > 2:
            table.doubt(
                f"A row is taken for a question about '{ends[0].column.name}' and '{ends[1].column.name}'."
            )
        return self._add("labels", entry, ends)

    def _add_links(self, table: Entry) -> list[Entry]:
        """A relation for each pair of foreign keys. With only one, a node's rows lead to a twin of it."""
        ends = self._schema.ends(table)
        if len(ends) == 1:
            keys, key = self._schema.keys, ends[0].column
            twin = keys.listed_by(table) or keys.add_entity(names.singular(table.name), key, listed=False)
            twin = replace(twin, key=key, is_listed=False)
            table.doubt(
                f"It has one foreign key, so all rows of a {ends[0].entity.name} lead to one {twin.name}."
            )
            ends.append(Reference(ends[0].column, twin))
        asked = {end.entity for own in self._asked.values() for end in own}
        hub = next((end for end in ends if end.entity in asked), ends[0])
        pairs = [pair for pair in combinations(ends, 2) if len(ends) <= _MAX_PAIRED or hub in pair]
        if self._is_dated and "timestamp" not in table.keys:
            dated = {entity for own, entity in self._schema.entities.items() if "timestamp" in own.keys}
            if through := [pair for pair in pairs if dated & {end.entity for end in pair}]:
                pairs = through  # a question does not see later nodes, and so not their edges
            else:
                table.doubt("It has no time, so every question sees all of it. If it grows, give it one.")
        entries: list[Entry] = []
        for pair in pairs:
            name = "_".join([table.name, *(end.role for end in pair if len(pairs) > 1)])
            kept = ("weight", *_SHARED, *["split"] * (not self._labelled))
            entries.append(self._add("edges", table.derived(name, kept), list(pair)))
        return entries

    def _add(self, section: str, entry: Entry, ends: list[Reference]) -> Entry:
        for end, (key, type_key) in zip(ends, _END_KEYS[len(ends)].items(), strict=True):
            entry.put(key, end.column.name)
            entry.put(type_key, end.entity.name)
            ours, theirs = end.column, end.entity.key
            is_checked = ours.is_whole and theirs.is_whole and share_in(ours.values, theirs.values) == 1
            if end.entity.is_listed and ours is not theirs and not is_checked:
                entry.put(
                    "unknown_nodes", "add", "some ids may be missing from the node table; or drop, or error"
                )
        if any(end.column.is_optional for end in ends):
            entry.put("unknown_nodes", "drop", "some rows have no id there")
        self._draft.add(section, entry)
        return entry

    def _choose_relation(self) -> None:
        """The largest from users to items, or else the largest between two types."""

        def merit(entry: Entry) -> tuple[int, ...]:
            src, dst = entry.keys["src_type"], entry.keys["dst_type"]
            is_link = any(entry.look is table.look for table in self._schema.links)
            return is_link, src != dst, is_a(names.USER, src) + is_a(names.ITEM, dst), entry.look.rows

        if len(edges := self._draft.entries["edges"]) > 1 and any(merit(entry)[1] for entry in edges):
            chosen = max(edges, key=merit)
            chosen.doubt("No table has a label, so these edges are predicted. For others, set train.relation.")
            self._draft.train["relation"] = chosen.name
