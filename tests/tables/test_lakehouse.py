"""Delta and Iceberg tables give the rows of their current snapshot."""

import json
import shutil
import struct
import uuid
import zlib
from datetime import date
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardsage
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog import load_catalog
from pyroaring import BitMap64
from shardsage import JobError
from shardsage.tables import lakehouse, reading
from shardsage.tables.reading import Piece

from tests.graphs import write
from tests.tables.helpers import read


def edges(start, stop, day="a b/c"):
    return pa.table(
        {"src": range(start, stop), "dst": range(start + 1, stop + 1), "day": [day] * (stop - start)}
    )


def sources(path, column="src"):
    return sorted(read(path, {column: "id"})[column])


def uploaded(folder):
    """The same table on a store that is not the local disk."""
    fsspec.filesystem("memory").put(str(folder), f"{folder}-copy", recursive=True)
    return f"memory://{folder}-copy"


@pytest.fixture
def delta(tmp_path):
    folder = tmp_path / "lake/edges"
    write_deltalake(folder, edges(0, 10), partition_by=["day"])
    write_deltalake(folder, edges(10, 20, "z"), mode="append")
    DeltaTable(folder).delete("src % 10 < 7")
    return folder


def test_a_delta_tables_deleted_rows_stay_deleted(delta):
    DeltaTable(delta).create_checkpoint()
    write_deltalake(delta, edges(20, 21, None), mode="append")
    for path in (delta, uploaded(delta), delta.parent, f"{delta}/*/*.parquet"):
        found = read(path, {"src": "id", "day": "word"})
        assert dict(zip(found["src"], found["day"], strict=True)) == {
            **dict.fromkeys([7, 8, 9], "a b/c"),
            **dict.fromkeys([17, 18, 19], "z"),
            20: None,
        }
    assert sources(delta / "day=z") == [17, 18, 19]


def test_a_column_that_was_added_later_is_null_before(delta):
    write_deltalake(delta, edges(20, 21).append_column("w", [[2.5]]), mode="append", schema_mode="merge")
    assert sorted(read(delta, {"w": "number"})["w"], key=bool) == [None] * 6 + [2.5]


def commit(folder, version, *actions):
    (folder / "_delta_log").mkdir(exist_ok=True)
    (folder / f"_delta_log/{version:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def mapped_delta(folder, features):
    """As Databricks writes by default, and deltalake cannot: renamed columns, and a file of deleted rows."""
    names = {"src": "col-1", "dst": "col-2", "day": "col-3"}
    folder.mkdir()
    pq.write_table(
        edges(0, 10).drop_columns("day").rename_columns(["col-1", "col-2"]), folder / "a b.parquet", 3
    )
    mapping = [
        {"delta.columnMapping.id": int(own[-1]), "delta.columnMapping.physicalName": own}
        for own in names.values()
    ]
    fields = [
        {"name": name, "type": kind, "nullable": True, "metadata": own}
        for name, kind, own in zip(names, ["long", "long", "date"], mapping, strict=True)
    ]
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": features,
        "writerFeatures": features,
    }
    table = {
        "id": "t",
        "format": {"provider": "parquet", "options": {}},
        "partitionColumns": ["day"],
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "configuration": {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "3"},
    }
    file = {
        "path": "a%20b.parquet",
        "partitionValues": {"col-3": "2024-02-01"},
        "modificationTime": 1,
        "dataChange": True,
        "size": (folder / "a b.parquet").stat().st_size,
        "stats": '{"numRecords": 10}',
    }
    commit(folder, 0, {"protocol": protocol}, {"metaData": table}, {"add": file})
    return file


def test_deletion_vectors_and_renamed_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 100)
    file = mapped_delta(folder := tmp_path / "my edges", ["columnMapping", "deletionVectors"])
    job = {"workdir": str(tmp_path / "out"), "edges": {"e": {"path": str(folder)}}}
    assert shardsage.ingest(job)["ingest"]["edges"] == 10
    bitmap = struct.pack("<i", 1681511377) + BitMap64([0, 4, 8]).serialize()
    stored = b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (folder / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(stored)
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "0" * 20,
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": 3,
    }
    commit(folder, 1, {"remove": file}, {"add": file | {"deletionVector": vector}})
    assert sources(folder) == sources(uploaded(folder)) == [1, 2, 3, 5, 6, 7, 9]
    assert set(read(folder, {"day": "time"})["day"]) == {date(2024, 2, 1)}
    assert shardsage.ingest(job)["ingest"]["edges"] == 7


@pytest.fixture
def iceberg(tmp_path):
    catalog = load_catalog("test", type="in-memory", warehouse=f"file://{tmp_path}/lake")
    catalog.create_namespace("db")
    table = catalog.create_table("db.edges", edges(0, 1).schema)
    with table.update_spec() as spec:
        spec.add_identity("day")
    table.append(edges(0, 10)), table.append(edges(10, 20, "z"))
    table.delete("src < 7 or (src >= 10 and src < 17)")
    return table


def folder_of(table):
    return Path(table.location().removeprefix("file://"))


def test_an_iceberg_table_is_read_by_its_snapshot_and_field_ids(iceberg, tmp_path):
    folder, before = folder_of(iceberg), iceberg.metadata_location.removeprefix("file://")
    with iceberg.update_schema() as schema:
        schema.rename_column("src", "payer")
    assert sources(before) == [7, 8, 9, 17, 18, 19]
    assert sources(f"{folder}/data/day=z", "payer") == [17, 18, 19]
    remote, moved = uploaded(folder), shutil.move(folder, tmp_path / "moved")
    assert sources(remote, "payer") == sources(moved, "payer") == [7, 8, 9, 17, 18, 19]


def add_deletes(table, content, rows):
    """As Spark does for merge-on-read. pyiceberg itself writes no delete files."""
    from pyiceberg import manifest as m

    class Deletes(m.ManifestWriterV2):
        def content(self):
            return m.ManifestContent.DELETES

    snapshot, folder = table.current_snapshot(), folder_of(table)
    (task,) = table.scan("day == 'z'").plan_files()
    path = write(folder / "data/deletes.parquet", {"file_path": [task.file.file_path] * len(rows), "pos": rows})
    file = m.DataFile.from_args(
        content=content,
        file_path=path,
        file_format=m.FileFormat.PARQUET,
        partition=task.file.partition,
        record_count=len(rows),
        file_size_in_bytes=1,
        equality_ids=[1],
    )
    entry = m.ManifestEntry.from_args(
        status=m.ManifestEntryStatus.ADDED, snapshot_id=snapshot.snapshot_id, data_file=file
    )
    output = table.io.new_output(f"{folder}/metadata/deletes.avro")
    with Deletes(table.spec(), table.schema(), output, snapshot.snapshot_id, "deflate") as writer:
        writer.add(entry)
    manifests = [*snapshot.manifests(table.io), writer.to_manifest_file()]
    listed = table.io.new_output(f"{folder}/metadata/with-deletes.avro")
    with m.write_manifest_list(
        2, listed, snapshot.snapshot_id, None, snapshot.sequence_number, "deflate"
    ) as out:
        out.add_manifests(manifests)
    metadata = Path(table.metadata_location.removeprefix("file://"))
    metadata.write_text(metadata.read_text().replace(snapshot.manifest_list, listed.location))


def test_position_deletes_apply(iceberg):
    add_deletes(iceberg, 1, [0, 2])
    assert sources(folder_of(iceberg)) == [7, 8, 9, 18]


def test_equality_deletes_are_refused(iceberg):
    add_deletes(iceberg, 2, [0])
    with pytest.raises(JobError, match=r"Iceberg table .* equality deletes"):
        sources(folder_of(iceberg))


def test_two_last_versions_are_not_chosen_between(iceberg):
    last = Path(iceberg.metadata_location.removeprefix("file://"))
    shutil.copy(last, last.with_name(f"{last.name[:5]}-other.metadata.json"))
    with pytest.raises(JobError, match="metadata_location"):
        sources(folder_of(iceberg))


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_an_appended_night_reads_only_its_files_while_others_commit(kind, request, tmp_path, monkeypatch):
    table = request.getfixturevalue(kind)
    append = table.append if kind == "iceberg" else lambda rows: write_deltalake(table, rows, mode="append")
    path = table if kind == "delta" else folder_of(table)
    job = {"workdir": str(tmp_path / "out"), "edges": {"e": {"path": str(path)}}}
    assert shardsage.ingest(job)["ingest"]["edges"] == 6
    append(edges(30, 32, "new"))
    urls, batches = set(), Piece.batches

    def watched(piece, *columns):
        urls.add(piece.url), append(edges(40, 41, "late"))
        return batches(piece, *columns)

    monkeypatch.setattr(Piece, "batches", watched)
    assert shardsage.ingest(job)["ingest"]["edges"] == 8
    assert [Path(url).parent.name for url in urls] == ["day=new"]


def test_what_cannot_be_honoured_is_refused_by_name(delta, tmp_path, monkeypatch):
    write(tmp_path / "hudi/day=1/a.parquet", edges(0, 1)), (tmp_path / "hudi/.hoodie").mkdir()
    for path in ("hudi", "hudi/day=1", "hudi/*/*.parquet"):
        with pytest.raises(JobError, match="hudi is a Hudi table"):
            sources(tmp_path / path)
    mapped_delta(tmp_path / "future", ["columnMapping", "timeMachines"])
    with pytest.raises(JobError, match=r"Delta table .*timeMachines"):
        sources(tmp_path / "future")
    shutil.rmtree(delta / "day=z")
    with pytest.raises(JobError, match="is gone"):
        sources(delta)
    monkeypatch.setattr(lakehouse, "find_spec", lambda _: None)
    with pytest.raises(JobError, match=r"pip install 'shardsage\[delta\]'"):
        sources(delta)


def test_a_streams_failed_batch_is_not_read(tmp_path):
    for i in range(3):
        write(tmp_path / f"part-{i}.parquet", edges(i, i + 1))
    (tmp_path / "_spark_metadata").mkdir()
    for name, part in (("9.compact", 0), ("10", 2)):
        entry = {"path": f"file://{tmp_path}/part-{part}.parquet", "action": "add"}
        (tmp_path / "_spark_metadata" / name).write_text(f"v1\n{json.dumps(entry)}")
    assert sources(tmp_path) == [0, 2]
