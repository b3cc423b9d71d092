"""Finding a user's table, checking its columns from each file's footer or head, and reading it in pieces."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from shardsage import storage
from shardsage.errors import JobError, suggest
from shardsage.job.tables import TableFile
from shardsage.tables import formats, parquet, values
from shardsage.tables.contents import Contents, Notes, Read, folded
from shardsage.tables.lakehouse import DataFile, live_files
from shardsage.tables.roles import Role, agreed, decimal_marks, parsed_type, text_type
from shardsage.tables.types import VECTOR, BadValue, is_text, plain, without

PIECE_BYTES = 64 << 20  # of decoded columns in one task's hands
_SAMPLE_ROWS = 20_000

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
            is_cell = name in self.decimals
            if self.roles[name] == "id":
                return pc.if_else(pc.is_in(cells, pa.array(["", "\\N"])), None, cells) if is_cell else cells
            if nulls := self.table.nulls_of(name):
                cells = without(cells, nulls)
            if not (is_cell or (is_text(cells.type) and self.types[name] == VECTOR)):
                return cells
            return values.parse(cells, self.types[name], self.table.time_format, self.decimals.get(name, "."))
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
    optional: Collection[str] = (),
) -> Survey:
    """`earlier` has the types of files that are not looked at again. An absent `optional` column is null."""
    if earlier is None and not any(file.size for file in files):
        raise JobError(f"{key}: {files[0].url} is empty. Has its export failed?")
    with ThreadPoolExecutor(16) as pool:
        filled = [file for file in files if file.size]
        found = list(pool.map(partial(_look, key, table, roles, optional, look), filled))
    # An empty part file says nothing: writers leave its columns out or give them no type.
    found = [file for file in found if file.rows]
    types = {
        name: _table_type(key, table, name, role, found, earlier[name] if earlier else None)
        for name, role in roles.items()
    }
    pieces = _typed(found, types)
    return Survey(types, sum(file.rows for file in found), sum(file.bytes for file in found), pieces)


def _table_type(
    key: str, table: TableFile, name: str, role: Role, files: list[Survey], earlier: pa.DataType | None
) -> pa.DataType:
    def unparsed(among: list[Survey]) -> pa.Array:
        return first_values(_typed(among, {name: pa.null()}), name)

    kind, cells = pa.null() if earlier is None else earlier, [name in file.pieces[0].decimals for file in files]
    strings = [file for file, text in zip(files, cells, strict=True) if is_text(file.types[name]) and not text]
    vectors = (
        role in ("feature", "number") and strings and (kind == VECTOR or values.is_vector(unparsed(strings)))
    )
    for file, guessed in zip(files, cells, strict=True):
        own = VECTOR if vectors and is_text(file.types[name]) else file.types[name]
        kind = agreed(kind, own, role, f"{key}: column '{name}' of {file.pieces[0].url}", guessed=guessed)
    if kind != pa.null() or not any(cells):
        return kind
    kind = text_type(role, first := unparsed(files), table)
    if not len(first) and earlier is None and all(name in file.pieces[0].absent for file in files):
        raise JobError(f"{key}: {table.path} has no column '{name}', or it is null in every line.")
    return kind


def first_values(pieces: Sequence[Piece], name: str) -> pa.Array:
    """Some that are not null, however far down they start."""
    batches = (batch[name].drop_null() for piece in pieces for batch in piece.batches([name], brief=True))
    return next(filter(len, batches), pa.array([], pa.string()))


def _typed(files: list[Survey], types: Mapping[str, pa.DataType]) -> list[Piece]:
    parsed = {name: parsed_type(kind) for name, kind in types.items()}
    return [replace(piece, types=parsed, notes=Notes()) for file in files for piece in file.pieces]


def _look(
    key: str,
    table: TableFile,
    roles: Mapping[str, Role],
    optional: Collection[str],
    look: Looker,
    file: storage.File,
) -> Survey:
    try:
        contents, in_path = look(file, table, list(roles)), _in_path(table, file)
    except FileNotFoundError:
        raise JobError(f"{key}: {file.url} is gone, though the table lists it.") from None
    if not (contents.rows or contents.header):
        return Survey({}, 0, 0, [])
    held, sample = contents.names, contents.sample
    in_path |= {name: "" for name in optional if folded(name) not in map(folded, [*held, *in_path])}
    absent: frozenset[str] = frozenset()
    if contents.sparse:
        known = set(map(folded, [*held, *in_path]))
        absent = frozenset(name for name, role in roles.items() if role != "id" and folded(name) not in known)
        held = [*held, *absent]
    spelt = _spellings(f"{key}: {file.url}", list(roles), held, list(in_path), guessed=contents.header)
    constants = {name: in_path[found] for name, found in spelt.items() if found not in held}
    names = {name: found for name, found in spelt.items() if name not in constants}
    types = {name: contents.types[found] for name, found in names.items() if found in contents.types}
    texts = {name: pa.array([value]) for name, value in constants.items()}
    for name in names.keys() - types.keys():
        cells = sample[names[name]] if sample and name not in absent else pa.array([], pa.string())
        texts[name] = without(cells[:_SAMPLE_ROWS], table.nulls_of(name))
    types |= {name: text_type(roles[name], cells, table) for name, cells in texts.items()}
    types |= {name: pa.int64() for name in names if roles[name] == "id" and names[name] in contents.integers}
    numbers = {
        name: cells for name, cells in texts.items() if types[name] == pa.float64() and not table.decimal
    }
    marks = dict.fromkeys(texts, str(table.decimal or ".")) | decimal_marks(
        f"{key}: {file.url}", numbers, sample
    )
    pieces = [
        Piece(file.url, names, constants, read, table, roles, marks, absent=absent, index=i)
        for i, read in enumerate(contents.parts)
    ]
    return Survey(types, contents.rows, contents.bytes, pieces)


def _spellings(
    where: str, wanted: list[str], held: list[str], in_path: list[str], *, guessed: bool
) -> dict[str, str]:
    """The file's name for each column. `guessed` names come from a line that was taken for the header."""
    known, spelt = [*held, *(other for other in in_path if other not in held)], dict[str, str]()
    for name in wanted:
        found = [other for other in known if other == name]
        found = found or [other for other in known if folded(other) == folded(name)]
        if len(found) > 1:
            raise JobError(f"{where} has two columns named '{name}'.")
        if not found:
            advice = " If it has no header, set the table's columns." * guessed
            raise JobError(f"{where} has no column '{name}'. {suggest(name, known)}{advice}")
        if (twin := spelt.setdefault(found[0], name)) != name:
            raise JobError(f"{where}: '{twin}' and '{name}' are both the column '{found[0]}'.")
    return {name: found for found, name in spelt.items()}
