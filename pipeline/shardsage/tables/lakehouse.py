"""Tables whose log, and not their folder, says which files and rows are in them: Delta and Iceberg."""

import io
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardsage import storage
from shardsage.errors import JobError, RunError
from shardsage.storage.records import digest

_FIELD_ID = b"PARQUET:field_id"
_METADATA = ".metadata.json"
# What a reader may ignore, or what this module sees to.
_DELTA_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_DELTA_FEATURES |= {name + stage for name in ("typeWidening", "variantType") for stage in ("", "-preview")}


@dataclass(frozen=True)
class Columns:
    """A table's columns today. A file may be older than a column, or than its name."""

    schema: pa.Schema
    ids: dict[str, int]  # where files are matched by field id
    aliases: dict[str, list[str]]  # in files without field ids

    def stored_in(self, held: pa.Schema) -> dict[str, str]:
        """A file's name for each column that it has."""
        by_id = {int(f.metadata[_FIELD_ID]): f.name for f in held if _FIELD_ID in (f.metadata or ())}
        if self.ids and by_id:
            return {name: by_id[number] for name, number in self.ids.items() if number in by_id}
        names = {name.casefold(): name for name in held.names}
        spelt = (
            (name, alias.casefold()) for name in self.schema.names for alias in self.aliases.get(name, [name])
        )
        return {name: names[alias] for name, alias in spelt if alias in names}


@dataclass(frozen=True)
class DataFile(storage.File):
    """A file of a snapshot. It never changes, so its stamp stands for how it is read."""

    columns: Columns = field(compare=False)
    partition: Mapping[str, Any] = field(compare=False)  # the values of columns that the file does not hold
    deleted: Callable[[], np.ndarray] = field(compare=False)  # rising positions

    def constant(self, name: str) -> pa.Scalar:
        return pa.scalar(self.partition.get(name), self.columns.schema.field(name).type)


def live_files(path: str) -> list[storage.File]:
    """The files at `path`. Of those in a lakehouse table, only the ones that its current snapshot lists."""
    if path.endswith(_METADATA):
        return _iceberg(posixpath.dirname(posixpath.dirname(path)), path)
    is_object = not storage.is_local(path) and (found := storage.stat(path)) and found.size
    if not is_object and (snapshot := _snapshot_at(path)):
        return snapshot()
    files = storage.table_files(path)
    with ThreadPoolExecutor(16) as pool:
        folders = _folders(path, files)
        snapshots = list(pool.map(_snapshot_at, folders))
    for root, snapshot in zip(folders, snapshots, strict=True):
        if snapshot:
            live = {file.url: file for file in snapshot()}
            files = [live.get(f.url, f) for f in files if f.url in live or not f.url.startswith(f"{root}/")]
    return files


def _folders(path: str, files: list[storage.File]) -> list[str]:
    """Where a table might start that holds some of the files: below the path, or above its partition."""
    if [file.url for file in files] == [path]:
        return []
    top = posixpath.dirname(re.split(r"[*?\[]", f"{path}/")[0])
    while re.fullmatch(r".*=.*|data", posixpath.basename(top)):
        top = posixpath.dirname(top)
    found, depth = set(), top.count("/")
    for folder in {posixpath.dirname(file.url) for file in files}:
        while folder.count("/") >= depth and folder not in found and folder.strip("/"):
            found.add(folder)
            folder = posixpath.dirname(folder)
    # Each costs requests to an object store, where partitions come in thousands.
    return sorted(f for f in found - {path} if storage.is_local(f) or "=" not in posixpath.basename(f))


def is_lakehouse(folder: str) -> bool:
    return _snapshot_at(folder) is not None


def _snapshot_at(root: str) -> Callable[[], list[storage.File]] | None:
    with suppress(PermissionError):  # to look above the path
        if storage.exists(f"{root}/_delta_log"):
            return partial(_delta, root)
        if storage.exists(f"{root}/.hoodie"):
            raise JobError(
                f"{root} is a Hudi table, whose folder holds old rows too. Export it as Parquet or Delta."
            )
        if storage.exists(f"{root}/_spark_metadata"):
            return partial(_committed, root)
        names = storage.children(f"{root}/metadata") if storage.exists(f"{root}/metadata") else []
        if versions := [name for name in names if re.match(rf"v?\d+.*{_METADATA}$", name)]:
            return partial(_iceberg, root, f"{root}/metadata/{_current(root, versions)}")
    return None


@contextmanager
def _reading(root: str, kind: str, package: str) -> Iterator[None]:
    if not find_spec(package):
        extra = f"pip install 'shardsage[{kind.lower()}]'"
        raise JobError(f"{root} is a table in the {kind} format, which needs {package}: {extra}")
    try:
        yield
    except (JobError, RunError):
        raise
    except Exception as error:  # both libraries raise many kinds, plain Exception among them
        raise JobError(f"The {kind} table {root} cannot be read: {error!s:.500}") from None


def _committed(root: str) -> list[storage.File]:
    """A folder that Spark's streaming writes. Files of failed batches stay there, but are not in its log."""
    logs = storage.table_files(f"{root}/_spark_metadata")
    compact = [file for file in logs if file.url.endswith(".compact")]
    number = lambda file: int(Path(file.url).stem)  # noqa: E731
    start = max(map(number, compact), default=0)
    lines = (
        line for log in logs if number(log) >= start for line in storage.read_bytes(log.url).splitlines()[1:]
    )
    names = {posixpath.basename(json.loads(line)["path"]) for line in lines}
    return [file for file in storage.table_files(root) if posixpath.basename(file.url) in names]


def _delta(root: str) -> list[storage.File]:
    with _reading(root, "Delta", "deltalake"), _delta_log(root) as folder:
        from deltalake import DeltaTable

        table = DeltaTable(folder)
        features = set(table.protocol().reader_features or ())
        if unknown := features - _DELTA_FEATURES:
            raise ValueError(f"it has the feature {min(unknown)}. Export it as Parquet")
        mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        mapped = {f.name: f.metadata for f in table.schema().fields if mode != "none"}
        columns = Columns(
            pa.schema(table.schema().to_arrow()),
            {name: own["delta.columnMapping.id"] for name, own in mapped.items() if mode == "id"},
            {name: [own["delta.columnMapping.physicalName"]] for name, own in mapped.items()},
        )
        masks = {}
        for batch in (
            pa.RecordBatchReader.from_stream(table.deletion_vectors()) if "deletionVectors" in features else ()
        ):
            for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                masks[_url(root, unquote(uri), Path(folder).resolve())] = np.packbits(
                    ~np.asarray(kept.values)
                ).tobytes()
        actions = pa.table(table.get_add_actions())
    files: list[storage.File] = []
    logical = {alias: name for name, (alias,) in columns.aliases.items()}
    for action in actions.select(
        [n for n in ("path", "size_bytes", "partition") if n in actions.schema.names]
    ).to_pylist():
        url = _url(root, unquote(action["path"]))
        partition = {logical.get(name, name): value for name, value in (action.get("partition") or {}).items()}
        mask = masks.pop(url, b"")
        stamp = digest(storage.hash_of(mask), columns.aliases, str(partition))
        files.append(DataFile(url, action["size_bytes"], stamp, columns, partition, partial(_set_bits, mask)))
    if masks:
        raise JobError(f"The Delta table {root} deletes rows of {min(masks)}, which is not among its files.")
    return sorted(files, key=lambda file: file.url)


def _set_bits(mask: bytes) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8)))


@contextmanager
def _delta_log(root: str) -> Iterator[str]:
    """A local folder with the log since its last checkpoint, so that deltalake needs no credentials."""
    if storage.is_local(root):
        yield root
        return
    pointer = f"{root}/_delta_log/_last_checkpoint"
    start = json.loads(storage.read_bytes(pointer))["version"] if storage.exists(pointer) else 0
    log = [
        name
        for name in storage.children(f"{root}/_delta_log")
        if name[:20].isdigit() and int(name[:20]) >= start
    ]
    others = ("_delta_log/_sidecars", "**/deletion_vector_*.bin")
    urls = [f"{root}/_delta_log/{name}" for name in log if not name.endswith(".crc")]
    urls += [file.url for pattern in others for file in storage.table_files(f"{root}/{pattern}")]
    with tempfile.TemporaryDirectory(prefix="shardsage-") as folder, ThreadPoolExecutor(16) as pool:
        below = storage.filesystem(root)[1]

        def fetch(url: str) -> None:
            copy = folder + storage.filesystem(url)[1].removeprefix(below)
            storage.write_bytes(copy, storage.read_bytes(url), flush=False)

        list(pool.map(fetch, urls))
        yield folder


def _url(root: str, path: str, written_at: str | os.PathLike[str] = "") -> str:
    """A log's path for a file, as `storage` names it. A table that was copied has its files with it."""
    path, home = (re.sub(r"^file:/+", "/", str(name)).rstrip("/") for name in (path, written_at))
    if home and path.startswith(f"{home}/"):
        path = path.removeprefix(f"{home}/")
    return path if path.startswith("/") or "://" in path else f"{root}/{path}"


def _current(root: str, versions: list[str]) -> str:
    """Without the catalog: the version that the hint names, or else the highest."""
    numbers = [int(re.findall(r"\d+", name)[0]) for name in versions]
    if storage.exists(hint := f"{root}/metadata/version-hint.text"):
        named = storage.read_bytes(hint).decode().strip().removesuffix(_METADATA)
        if not named.isdigit():
            return named + _METADATA
    # Two first versions are two tables, one of them dropped; two last ones are a commit and its loser.
    if numbers.count(max(numbers)) > 1 or numbers.count(0) > 1:
        raise JobError(
            f"Only its catalog knows the current state of the Iceberg table {root}. "
            f"Set the path to its metadata_location, such as {root}/metadata/{max(versions)}."
        )
    return versions[numbers.index(max(numbers))]


def _iceberg(root: str, location: str) -> list[storage.File]:
    with _reading(root, "Iceberg", "pyiceberg"):
        from pyiceberg.io.pyarrow import schema_to_pyarrow
        from pyiceberg.serializers import FromByteStream
        from pyiceberg.table import DataScan
        from pyiceberg.transforms import IdentityTransform

        stream = pa.input_stream(
            pa.py_buffer(data := storage.read_bytes(location)), "gzip" if data[0] == 0x1F else None
        )
        metadata = FromByteStream.table_metadata(io.BytesIO(stream.read()))
        url = partial(_url, root, written_at=metadata.location)

        def new_input(path: str) -> Any:
            return SimpleNamespace(open=lambda **_: io.BytesIO(storage.read_bytes(url(path))))

        schema = metadata.schema()
        ids = {column.name: column.field_id for column in schema.fields}
        mapping = {entry.field_id: entry.names for entry in metadata.name_mapping() or ()}
        aliases = {name: mapping[number] for name, number in ids.items() if number in mapping}
        columns = Columns(schema_to_pyarrow(schema, include_field_ids=False), ids, aliases)
        defaults = {column.name: column.initial_default for column in schema.fields}
        specs, files = metadata.specs(), list[storage.File]()
        for task in DataScan(metadata, SimpleNamespace(new_input=new_input)).plan_files():  # type: ignore[arg-type]
            if other := {file.file_format.name for file in (task.file, *task.delete_files)} - {
                "PARQUET",
                "PUFFIN",
            }:
                raise ValueError(f"it has {min(other)} files. Rewrite them as Parquet")
            partition = defaults | {
                schema.find_column_name(column.source_id) or "": task.file.partition[i]
                for i, column in enumerate(specs[task.file.spec_id].fields)
                if isinstance(column.transform, IdentityTransform)
            }
            deletes = sorted((url(file.file_path), file.file_format.name) for file in task.delete_files)
            deleted = partial(_iceberg_deletes, task.file.file_path, deletes)
            stamp = digest(deletes, ids)
            files.append(
                DataFile(
                    url(task.file.file_path), task.file.file_size_in_bytes, stamp, columns, partition, deleted
                )
            )
    return sorted(files, key=lambda file: file.url)


def _iceberg_deletes(path: str, deletes: list[tuple[str, str]]) -> np.ndarray:
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile

    found = [np.empty(0, np.int64)]
    for url, kind in deletes:
        if kind == "PUFFIN":
            vectors = deletion_vectors_from_puffin_file(PuffinFile(storage.read_bytes(url)))
            found += [
                vector.to_vector().to_numpy() for vector in vectors if vector.referenced_data_file == path
            ]
        else:
            with storage.reading(url) as stream:
                found.append(
                    pq.read_table(stream, columns=["pos"], filters=[("file_path", "=", path)])[0].to_numpy()
                )
    return np.unique(np.concatenate(found).astype(np.int64))
