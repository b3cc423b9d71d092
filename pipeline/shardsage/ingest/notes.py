"""What the tasks that read a table have to tell the user, such as how many lines they skipped."""

import json
from collections import Counter, defaultdict
from typing import Any

from shardsage import progress, storage
from shardsage.storage.records import digest
from shardsage.store.sending import Scatter
from shardsage.tables.reading import Piece


def noting(folder: str, scatter: Scatter[Piece], prefix: str, piece: Piece) -> Any:
    """Run the task, and leave its notes in `folder`. A piece that is read twice counts once."""
    done = scatter(prefix, piece)
    if notes := +piece.notes:
        name = digest(piece.table, piece.url, piece.index)
        storage.write_bytes(f"{folder}/{name}", json.dumps([piece.table.path, notes]).encode(), flush=False)
    return done


def say(folder: str) -> None:
    tables: dict[str, Counter[str]] = defaultdict(Counter)
    for file in storage.table_files(folder):
        path, notes = json.loads(storage.read_bytes(file.url))
        tables[path] += notes
    for path, notes in sorted(tables.items()):
        for note, count in notes.items():
            progress.say(f"{path}: {note.replace('{count}', f'{count:,}')}")
