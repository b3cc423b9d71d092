"""From the paths that the user gives to a draft of a job."""

from shardsage import progress
from shardsage.errors import JobError
from shardsage.tables.init import names
from shardsage.tables.init.database import guess_database
from shardsage.tables.init.entry import Draft, Entry
from shardsage.tables.init.folders import tables_in
from shardsage.tables.init.look import distinct
from shardsage.tables.init.names import is_a
from shardsage.tables.init.pair import guess_pair
from shardsage.tables.init.schema import Schema

MAX_TABLES = 200


def guess_job(urls: list[str]) -> Draft:
    found = list(dict.fromkeys(table for url in urls for table in tables_in(url)))
    if not 0 < len(found) <= MAX_TABLES:
        raise JobError(
            f"init takes 1 to {MAX_TABLES} tables, not {len(found):,}. Give the parts of a table as one "
            "folder, or as a glob in quotes."
        )
    tables, skipped = [], {}
    for url in found:
        try:
            tables.append(_entry(url, found) if found == urls and len(found) < 3 else _by_contents(url, found))
        except JobError as error:
            if url in urls:
                raise
            skipped[url] = str(error)
    if not tables:
        raise JobError(next(iter(skipped.values())))
    if len(tables) > 2:
        progress.say(f"Looking for keys among {len(tables)} tables")
    try:
        draft = _draft(tables)
    except JobError as error:  # perhaps for lack of a table that could not be read
        raise JobError(
            " ".join([str(error), *(f"Not read: {why}" for why in [*skipped.values()][:3])])
        ) from None
    draft.skipped |= skipped
    return draft


def _draft(tables: list[Entry]) -> Draft:
    schema = Schema([table.copy() for table in tables])
    if places := schema.pair:
        return guess_pair(tables[places[0]] if len(places) == 2 else None, tables[places[-1]])
    return guess_database(schema)


def _entry(url: str, urls: list[str]) -> Entry:
    """Without a header, the last of one or two tables is the edges."""
    return Entry.at(url, ["src", "dst"] if url == urls[-1] else ["id"])


def _by_contents(url: str, urls: list[str]) -> Entry:
    """Without a header, a table lists nodes if its first column is unique."""
    table = Entry.at(url, ["src", "dst"], among=len(urls))
    first = table.look.ids("src") if table.look.is_unnamed and not is_a(names.LINKS, table.name) else None
    return Entry.at(url, ["id"], among=len(urls)) if first and distinct(first) == len(first) else table
