"""The first rows of a table that no job describes yet."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from shardsage import storage
from shardsage.errors import JobError
from shardsage.job.tables import TableFile
from shardsage.tables.reading import Role, column_names, find_files, survey
from shardsage.tables.types import TEXT, is_text, plain_type

_SAMPLE_ROWS = 20_000
_MAX_IDS = 2_000_000


def words(name: str) -> list[str]:
    """movieId, movie_id and Movie ID alike."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def stem(name: str) -> str:
    """What a column or a file is about: movie for movieId, userid and movies.csv alike."""
    kept = [word for word in words(name) if word not in ("id", "ids")]
    return re.sub(r"(?<=...)(id|(?<!s)s)$", "", "_".join(kept))


@dataclass(frozen=True)
class Look:
    table: TableFile
    files: list[storage.File]
    names: list[str]

    @staticmethod
    def at(url: str) -> "Look":
        table, files = TableFile(path=url), [file for file in find_files("init", url) if file.size]
        if not (names := next(filter(None, (column_names(table, file) for file in files)), None)):
            raise JobError(f"{url} holds no table.")
        return Look(
            table,
            files,
            [name for name in names if not re.fullmatch(r"__index_level_\d+__|Unnamed: \d+", name)],
        )

    @property
    def subject(self) -> str:
        name = posixpath.basename(self.table.path).partition(".")[0]
        return name if re.fullmatch(r"[^\W_][\w-]{0,99}", name) else ""

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        return survey("init", self.table, self.files[:32], dict.fromkeys(self.names, "feature")).types

    def values(self, name: str, role: Role = "feature", limit: int = _SAMPLE_ROWS) -> pa.Array:
        """Of at least `limit` rows, if there are that many."""
        found: list[pa.Array] = []
        surveyed = survey("init", self.table, self.files, {name: role})
        for batch in (batch for piece in surveyed.pieces for batch in piece.batches()):
            found.append(batch[name].cast(pa.large_string() if role == "id" else plain_type(batch[name].type)))
            if sum(map(len, found)) > limit:
                break
        if not found:
            raise JobError(f"{self.table.path} has no rows.")
        return pa.concat_arrays([column.cast(found[0].type, safe=False) for column in found])

    def ids(self, name: str) -> pa.Array | None:
        """As text, or None if the column cannot hold ids."""
        if name not in self._ids:
            kind = survey("init", self.table, self.files[:32], {name: "id"}).types[name]
            fits = pa.types.is_integer(kind) or is_text(kind) or kind == TEXT
            found = self.values(name, "id", _MAX_IDS) if fits else None
            fractions = (
                found is not None and pc.all(pc.match_substring_regex(found[:1000], r"^-?\d*\.\d+$")).as_py()
            )
            self._ids[name] = None if found is None or found.null_count or fractions else found
        return self._ids[name]

    @cached_property
    def _ids(self) -> dict[str, pa.Array | None]:
        return {}

    def is_whole(self, name: str) -> bool:
        found = self.ids(name)
        return found is not None and len(found) <= _MAX_IDS

    def named(self, pattern: str, taken: tuple[str | None, ...] = ()) -> str | None:
        """The first column whose words, joined by _, match."""
        return next(
            (n for n in self.names if n not in taken and re.fullmatch(pattern, "_".join(words(n)))), None
        )
