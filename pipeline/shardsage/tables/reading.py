"""Finding a user's table, checking its columns from each file's footer or head, and reading it in pieces."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from shardsage import storage
from shardsage.errors import JobError, suggest
from shardsage.job.tables import TableFile
from shardsage.tables import formats, parquet, values
from shardsage.tables.contents import Contents, Notes, Read, folded
from shardsage.tables.lakehouse import DataFile, live_files
from shardsage.tables.types import (
    FLOAT_TEXT,
    TAGS,
    TEXT,
    TIME,
    VECTOR,
    BadValue,
    common_type,
    is_list,
    is_text,
    plain,
    share,
    without,
)

PIECE_BYTES = 64 << 20  # of decoded columns in one task's hands
_SAMPLE_ROWS = 20_000

# What a column is for, which decides how its text is read. Parquet columns have types of their own.
Role = Literal["id", "word", "number", "time", "tags", "label", "class", "feature"]
Looker = Callable[[storage.File, TableFile, Sequence[str]], Contents]


@dataclass(frozen=True)
class Piece:
    """Some row groups of a Parquet file, or some lines of a text file: the input of one task."""

    url: str
    names: dict[str, str]  # the file's spelling of each column that it holds
    constants: dict[str, str]  # columns in the path, such as split=train/
    read: Read | None = None
    table: TableFile = field(default_factory=lambda: TableFile(path=""))
    roles: Mapping[str, Role] = field(default_factory=dict)
    decimals: Mapping[str, str] = field(default_factory=dict)  # the decimal mark of each column that is text
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # that text is parsed into
    absent: frozenset[str] = frozenset()  # keys that the first lines of JSON do not have
    index: int = 0  # among the file's pieces
    notes: Notes = field(default_factory=Notes)  # of the last read

    def batches(self, columns: Sequence[str] = (), *, brief: bool = False) -> Iterator[pa.RecordBatch]:
        """Of these columns, or of all that were surveyed. Ids in text stay text. `brief` batches are small."""
        assert self.read
        columns = list(dict.fromkeys(columns or self.roles))
        self.notes.clear()
        held = list(dict.fromkeys(self.names[name] for name in columns if name in self.names))
        for batch in filter(len, self.read(held, self.notes, brief)):
            yield pa.record_batch({name: self._column(batch, name) for name in columns})

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        cells = batch[self.names[name]] if name in self.names else pa.repeat(self.constants[name], len(batch))
        try:
            cells = plain(cells)
            if self.roles[name] == "id":
                return (
                    pc.if_else(pc.is_in(cells, pa.array(["", "\\N"])), None, cells)
                    if name in self.decimals
                    else cells
                )
            if nulls := self.table.nulls_of(name):
                cells = without(cells, nulls)
            if name in self.decimals or (is_text(cells.type) and self.types[name] == VECTOR):
                return values.parse(
                    cells, self.types[name], self.table.time_format, self.decimals.get(name, ".")
                )
            return cells
        except BadValue as error:
            row = ", ".join(str(column[min(error.row, len(batch) - 1)]) for column in batch.columns)
            message = f"{self.url}: column '{name}' has {error}. The row is: {row!r:.200}"
            raise BadCell(message, error.value) from None
        except pa.ArrowInvalid as error:
            raise JobError(f"{self.url}: column '{name}' cannot be read: {error}") from None


class BadCell(JobError):
    def __init__(self, message: str, value: object = None) -> None:
        super().__init__(message)
        self.value = value


@dataclass(frozen=True)
class Survey:
    """What the footers and heads say about a table, or about one of its files."""

    types: dict[str, pa.DataType]  # agreed over all files; TEXT for ids that are text in all
    rows: int  # estimated for text
    bytes: int  # decoded, roughly
    pieces: list[Piece]


def find_files(key: str, path: str) -> list[storage.File]:
    try:
        files = live_files(path)
    except (PermissionError, FileNotFoundError) as error:
        raise JobError(f"{key}: cannot read {path}: {error}") from None
    if not files:
        raise JobError(f"{key}: there is no data file at {path}.")
    return files


def column_names(table: TableFile, file: storage.File) -> list[str]:
    names = [name for name in contents_of(file, table, ()).names if name]
    return list(dict.fromkeys([*names, *_in_path(table, file)]))


def contents_of(file: storage.File, table: TableFile, wanted: Sequence[str]) -> Contents:
    """The header of a text file need not name the wanted columns that are in its path."""
    if parquet.is_parquet(file):
        return parquet.look(file, wanted, PIECE_BYTES)
    in_path = set(map(folded, _in_path(table, file)))
    return formats.look(file, table, [name for name in wanted if folded(name) not in in_path], PIECE_BYTES)


def _in_path(table: TableFile, file: storage.File) -> dict[str, str]:
    below = "" if isinstance(file, DataFile) else file.url.removeprefix(table.path)
    pairs = re.findall(r"/([^/=]+)=([^/]*)(?=/)", below)
    return {name: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}


def survey(
    key: str,
    table: TableFile,
    files: Sequence[storage.File],
    roles: Mapping[str, Role],
    earlier: Mapping[str, pa.DataType] | None = None,
    look: Looker = contents_of,
) -> Survey:
    """`earlier` has the types of files that are not looked at again."""
    if earlier is None and not any(file.size for file in files):
        raise JobError(f"{key}: {files[0].url} is empty. Has its export failed?")
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(partial(_look, key, table, roles, look), [file for file in files if file.size]))
    # An empty part file says nothing: writers leave its columns out or give them no type.
    found = [file for file in found if file.rows]
    types = dict(earlier or dict.fromkeys(roles, pa.null()))
    for name, role in roles.items():
        pieces = [piece for file in found for piece in file.pieces]
        strings = [
            file.pieces[0]
            for file in found
            if is_text(file.types[name]) and name not in file.pieces[0].decimals
        ]
        vectors = (
            role in ("feature", "number")
            and strings
            and (types[name] == VECTOR or _spells_vectors(strings, name))
        )
        for file in found:
            kind, piece = file.types[name], file.pieces[0]
            kind = VECTOR if vectors and is_text(kind) else kind
            where = f"{key}: column '{name}' of {piece.url}"
            types[name] = _agreed(types[name], kind, role, where, guessed=name in piece.decimals)
        if types[name] == pa.null() and any(name in piece.decimals for piece in pieces):
            types[name] = _text_type(role, first_values(_typed(pieces, types), name), table)
        if (
            types[name] == pa.null()
            and pieces
            and not earlier
            and all(name in piece.absent for piece in pieces)
        ):
            raise JobError(f"{key}: {table.path} has no column '{name}', or it is null in every line.")
    pieces = _typed([piece for file in found for piece in file.pieces], types)
    return Survey(types, sum(file.rows for file in found), sum(file.bytes for file in found), pieces)


def first_values(pieces: Sequence[Piece], name: str) -> pa.Array:
    """Some that are not null, however far down they start."""
    batches = (batch[name].drop_null() for piece in pieces for batch in piece.batches([name], brief=True))
    return next(filter(len, batches), pa.array([], pa.string()))


def _spells_vectors(pieces: list[Piece], name: str) -> bool:
    return values.is_vector(first_values(_typed(pieces, {name: pa.null()}), name))


def _agreed(so_far: pa.DataType, kind: pa.DataType, role: Role, where: str, *, guessed: bool) -> pa.DataType:
    """Text that is words in one file is words in all, unless it is a label with fractions: a quantity."""
    if guessed and pa.large_string() in (so_far, kind) and role != "id":
        return pa.float64() if role == "label" and pa.float64() in (so_far, kind) else pa.large_string()
    return kind if kind == so_far else common_type(so_far, kind, where)


def _typed(pieces: list[Piece], types: Mapping[str, pa.DataType]) -> list[Piece]:
    """Text is parsed into the nearest type to that of the table, where Parquet files have a say too."""

    def nearest(kind: pa.DataType) -> pa.DataType:
        if is_list(kind):
            return TAGS if is_text(kind.value_type) else VECTOR
        if pa.types.is_temporal(kind):
            return TIME
        if pa.types.is_integer(kind):
            return pa.int64()
        return pa.large_string() if is_text(kind) else kind if kind in (pa.bool_(), pa.null()) else pa.float64()

    parsed = {name: nearest(kind) for name, kind in types.items()}
    return [replace(piece, types=parsed, notes=Notes()) for piece in pieces]


def _look(key: str, table: TableFile, roles: Mapping[str, Role], look: Looker, file: storage.File) -> Survey:
    try:
        contents, in_path = look(file, table, list(roles)), _in_path(table, file)
    except FileNotFoundError:
        raise JobError(f"{key}: {file.url} is gone, though the table lists it.") from None
    if not (contents.rows or contents.header):
        return Survey({}, 0, 0, [])
    held, sample = contents.names, contents.sample
    absent: frozenset[str] = frozenset()
    if contents.sparse:
        known = set(map(folded, [*held, *in_path]))
        absent = frozenset(name for name, role in roles.items() if role != "id" and folded(name) not in known)
        held = [*held, *absent]
    spelt = {name: _spelling(key, file.url, name, held, list(in_path)) for name in roles}
    for name, found in spelt.items() if len(set(spelt.values())) < len(spelt) else ():
        if twin := next((other for other in spelt if other != name and spelt[other] == found), None):
            raise JobError(f"{key}: '{name}' and '{twin}' are both the column '{found}' of {file.url}.")
    constants = {name: in_path[found] for name, found in spelt.items() if found not in held}
    names = {name: found for name, found in spelt.items() if name not in constants}
    types = {name: contents.types[found] for name, found in names.items() if found in contents.types}
    texts = {name: pa.array([value]) for name, value in constants.items()}
    for name in names.keys() - types.keys():
        cells = (
            sample[names[name]] if sample and names[name] in sample.schema.names else pa.array([], pa.string())
        )
        texts[name] = without(cells[:_SAMPLE_ROWS], table.nulls_of(name))
    types |= {name: _text_type(roles[name], cells, table) for name, cells in texts.items()}
    types |= {name: pa.int64() for name in names if roles[name] == "id" and names[name] in contents.integers}
    marks: dict[str, str] = dict.fromkeys(texts, table.decimal or ".")
    numbers = [name for name in texts if types[name] == pa.float64() and not table.decimal]
    others = [cells[:100] for cells in sample.columns if is_text(cells.type)] if sample and numbers else []
    commas = any(share(cells, values.COMMA) > 0.5 for cells in others)
    for name in numbers:
        marks[name] = _decimal_mark(f"{key}: column '{name}' of {file.url}", texts[name], commas)
    pieces = [
        Piece(file.url, names, constants, read, table, roles, marks, absent=absent, index=i)
        for i, read in enumerate(contents.parts)
    ]
    return Survey(types, contents.rows, contents.bytes, pieces)


def _spelling(key: str, url: str, name: str, held: Sequence[str], in_path: Sequence[str]) -> str:
    known = [*held, *(other for other in in_path if other not in held)]
    found = [other for other in known if other == name]
    found = found or [other for other in known if folded(other) == folded(name)]
    if len(found) > 1:
        raise JobError(f"{key}: {url} has two columns named '{name}'.")
    if not found:
        advice = (
            ""
            if parquet.is_parquet(storage.File(url, 0, ""))
            else " If it has no header, set the table's columns."
        )
        raise JobError(f"{key}: {url} has no column '{name}'. {suggest(name, known)}{advice}")
    return found[0]


def _decimal_mark(where: str, cells: pa.Array, commas: bool) -> str:
    """A column's own values decide. `commas` says that most cells of some column have a decimal comma."""
    if share(cells, r"^[+-]?(0\.\d+|\d{4,}\.\d+|\d+\.(\d{1,2}|\d{4,}))$"):
        return "."
    if share(cells, values.COMMA):
        return ","
    if not commas:
        return "."
    if len(doubtful := cells.filter(pc.match_substring_regex(cells, r"^[+-]?\d+\.\d{3}$"))):
        raise JobError(f"{where} has {doubtful[0]}, but others have decimal commas. Set decimal to '.' or ','.")
    return ","


def _text_type(role: Role, sample: pa.Array, table: TableFile) -> pa.DataType:
    if role == "id":
        return FLOAT_TEXT if share(sample[:100], r"^-?\d+\.0$") == 1 else TEXT
    if role == "word":
        return pa.large_string()
    fractions = role == "label" and share(sample, r"^[+-]?\d*[.,]\d+$")
    kind = values.guess_type(sample, 0.6 if role == "feature" or fractions else 1)
    if kind == pa.null():
        return kind
    if role == "time":
        return pa.float64() if kind in (pa.int64(), pa.float64()) and not table.time_format else TIME
    if role == "tags":
        return VECTOR if share(sample, r"^\[") and kind == VECTOR else TAGS
    if role in ("label", "class"):
        listed = role == "label" and share(without(sample, values.NULLS), r"^\[.*\]$") == 1
        return (
            TAGS
            if listed and kind != VECTOR
            else pa.large_string()
            if kind in (TIME, VECTOR) and not listed
            else kind
        )
    return (
        pa.float64() if kind == pa.int64() or (role == "number" and kind not in (VECTOR, pa.bool_())) else kind
    )
