"""Tables as people and warehouses save them."""

import gzip
import re
import subprocess
import sys
from datetime import UTC, datetime

import duckdb
import numpy as np
import pandas
import polars
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.job.tables import TableFile
from shardsage.tables import blocks, duck, reading

from tests.graphs import make_job, node_numbers, open_store, published
from tests.tables.helpers import read

NODES = "id,size,born,sold,label\n007,1.5,2024-01-13,true,1\n7,,2024-02-01,false,0\n8,1200.25,,true,\n"
EDGES = "src,dst,weight\n007,7,2\n7,8,0.5\n"


def csv_job(folder, nodes=NODES, edges=EDGES, name="csv", **keys):
    folder.mkdir(exist_ok=True)
    for table, content in (("nodes", nodes), ("edges", edges)):
        data = content.encode() if isinstance(content, str) else content
        (folder / f"{table}.{name}").write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    nodes = {
        "path": str(folder / f"nodes.{name}"),
        "features": ["size", "born", "sold"],
        "label": "label",
        **keys,
    }
    edges = {"path": str(folder / f"edges.{name}"), "weight": "weight"}
    return {"workdir": str(folder / "out"), "nodes": {"node": nodes}, "edges": {"link": edges}}


def graph_id(job):
    return shardsage.ingest(job)["ingest"]["graph"]


SPELLINGS = {
    "tabs": lambda s: s.replace(",", "\t"),
    "semicolons and decimal commas": lambda s: s.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "windows": lambda s: "\ufeff" + s.replace("\n", "\r\n"),
    "a title": lambda s: f'Export of 2 January,,\n\n"# by Zoë"\n{s}',
    "empty rows": lambda s: s.replace("\n", "\n\n") + "," * s.partition("\n")[0].count(",") + "\n  \n",
    "spaces": lambda s: s.replace(",", " , "),
    "capitals": str.upper,
    "quotes": lambda s: "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in s.splitlines()),
    "joined files": lambda s: s + s.partition("\n")[0],
    "missing as NA": lambda s: s.replace(",,", ",NA,"),
    "european dates": lambda s: s.replace("2024-01-13", "13.01.2024").replace("2024-02-01", "01.02.2024"),
    "american dates": lambda s: s.replace("2024-01-13", "1/13/24").replace("2024-02-01", "2/1/24 12:00 AM"),
    "zones": lambda s: s.replace("2024-01-13", "2024-01-13 01:00:00+01:00"),
    "full-width digits": lambda s: s.replace("1.5", "１．５"),
    "thousands": lambda s: s.replace("1200.25", '"1,200.25"'),
}


@pytest.mark.parametrize("respell", SPELLINGS.values(), ids=SPELLINGS)
def test_an_ordinary_spelling_gives_the_clean_files_store(tmp_path, respell):
    assert graph_id(csv_job(tmp_path / "b", respell(NODES), respell(EDGES))) == graph_id(
        csv_job(tmp_path / "a")
    )


def test_compression_and_another_encoding(tmp_path):
    clean = graph_id(csv_job(tmp_path / "a"))
    assert graph_id(csv_job(tmp_path / "b", name="csv.gz")) == clean
    assert graph_id(csv_job(tmp_path / "c", NODES.encode("utf-16"), encoding="utf-16")) == clean


def test_a_file_longer_than_its_head(tmp_path, monkeypatch):
    nodes = NODES + "".join(f'"a\nb{i}",{i},,,\n' for i in range(300))
    clean = graph_id(csv_job(tmp_path / "a", nodes))
    monkeypatch.setattr(blocks, "HEAD_BYTES", 203), monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)
    assert graph_id(csv_job(tmp_path / "b", nodes)) == clean


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            NODES.replace("2024-01-13", "03/01/2024").replace("2024-02-01", "02/01/2024"),
            "'03/01/2024'.*time_format",
        ),
        (NODES.replace("1200.25", "$12"), r"column 'size' has '\$12', which is no plain number.*8, \$12"),
        (NODES.replace("1200.25", '"1,200"'), "'1,200', which is no plain number"),
        (NODES.replace("1200.25", "about 5") + "9,1,,,\n", "'about 5', which is no plain number"),
        (NODES + "Total,1201.75,,,\n", "a row of totals"),
        ("", "is empty. Has its export failed"),
        (NODES + "9,1\n", "line 5: '9,1'. Expected Number of Columns: 5 Found: 2"),
        (NODES + ",1,,,\n", "a null id"),
        ("id,size,born,sold,label\n7.0,1,2024-01-13,true,1\n", "ids such as 5 where others have 5.0"),
        (NODES.replace("size", "sise"), "no column 'size'. Did you mean 'sise'"),
        (NODES.replace("007", "é").encode("cp1252"), "neither Parquet nor utf-8 text.*encoding"),
        (b"PK\3\4\0\0", "neither Parquet nor"),
        (NODES.partition("\n")[0], "no rows"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, nodes, message):
    with pytest.raises(JobError, match=message):
        shardsage.ingest(csv_job(tmp_path, nodes))


def test_a_time_format_settles_day_and_month(tmp_path):
    iso = NODES.replace("2024-01-13", "2024-01-03")
    nodes = iso.replace("2024-01-03", "03/01/2024").replace("2024-02-01", "01/02/2024")
    assert graph_id(csv_job(tmp_path / "b", nodes, time_format="%d/%m/%Y")) == graph_id(
        csv_job(tmp_path / "a", iso)
    )


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("# Directed graph: web.txt\n# FromNodeId\tToNodeId\n01\t2\n2\t9007199254740993\n", {}),
        ("% konect\n 01   2  5\n\n# a note\n2\t9007199254740993 7", {}),
        ("The web graph\n01\t2\n2\t9007199254740993\n", {}),
        ("01,2\n2,9007199254740993\n", {}),
        ("2 01\n9007199254740993 2\n", {"columns": ["dst", "src"]}),
        ("# FromNodeId\tToNodeId\nsrc dst\n01 2\n2 9007199254740993\n", {}),
    ],
)
def test_edge_lists_keep_every_digit(tmp_path, content, keys):
    (tmp_path / "web.txt").write_text(content)
    store = open_store(
        {"workdir": str(tmp_path / "out"), "edges": {"e": {"path": str(tmp_path / "web.txt"), **keys}}}
    )
    assert (list(node_numbers(store)), store.snapshot.edge_count) == (["01", "2", "9007199254740993"], 2)


def test_a_header_with_other_names_is_never_taken_for_an_edge(tmp_path):
    with pytest.raises(JobError, match="no column 'src'"):
        shardsage.ingest(csv_job(tmp_path, edges=EDGES.replace("src,dst", "a,b")))


def test_text_ids_take_the_type_of_a_parquet_table(tmp_path):
    job = make_job(tmp_path, {"id": pa.array([7, 8], pa.int32())}, {"src": [7], "dst": [8]})
    clean = graph_id(job)
    job["edges"]["link"]["path"] = path = tmp_path / "edges.csv"
    path.write_text("src,dst\n7,8\n")
    assert graph_id(job) == clean
    path.write_text("src,dst\n007,8\n")
    with pytest.raises(JobError, match="'007', but these ids are int32"):
        shardsage.ingest(job)


@pytest.mark.parametrize("writer", ["duckdb", "polars", "pandas"])
def test_hive_folders_from_other_writers(job, tables, tmp_path, writer):
    nodes, folder = pa.table(tables[0]), tmp_path / "hive"
    if writer == "duckdb":
        duckdb.from_arrow(nodes).write_parquet(str(folder), partition_by=["split"])
    elif writer == "polars":
        polars.from_arrow(nodes).write_parquet(folder, partition_by=["split"])
    else:
        nodes.to_pandas().astype({"split": "category"}).to_parquet(folder, partition_cols=["split", "label"])
    clean = graph_id(job)
    job["nodes"]["node"]["path"] = str(folder)
    assert graph_id(job) == clean


def test_tables_in_memory(job, tables, tmp_path):
    shardsage.run(job)
    nodes = job["nodes"]["node"] | {"path": pa.table(tables[0])}
    held = job | {
        "workdir": tmp_path / "held",
        "nodes": {"node": nodes},
        "edges": {"link": pandas.DataFrame(tables[1])},
    }
    shardsage.run(held)
    assert published(held).equals(published(job))
    assert shardsage.run(held) == {}
    held["edges"]["link"] = polars.DataFrame(tables[1])[1:]
    assert "ingest" in shardsage.embed(held)
    assert len(list((tmp_path / "held/_tables").iterdir())) == 2


def test_dgl_and_pyg_graphs_convert_in_one_call(tmp_path, tables):
    import torch
    from torch_geometric.data import Data, HeteroData

    from tests.stock import dgl

    ends, x = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]]), torch.randn(5, 3)
    y, mask = torch.tensor([0, 1, 0, 1, 0]), torch.tensor([True, True, True, False, False])
    theirs = dgl.graph(tuple(ends), num_nodes=5)
    theirs.ndata.update(x=x, label=y, train_mask=mask, test_mask=~mask)
    graphs = [theirs, Data(x=x, y=y, edge_index=ends, train_mask=mask, test_mask=~mask)]
    jobs = [shardsage.job_from_graph(graph, tmp_path / str(i)) for i, graph in enumerate(graphs)]
    assert graph_id(jobs[0]) == graph_id(jobs[1])
    assert shardsage.run(jobs[0], {"train.epochs": 1})["evaluate"]["test"]["nodes"] == 2
    assert published(jobs[0])["id"].to_pylist() == list(range(5))

    mixed = HeteroData(
        {"user": {"num_nodes": 4}, "item": {"num_nodes": 4}, ("user", "buys", "item"): {"edge_index": ends}}
    )
    graphs = [mixed, dgl.heterograph({("user", "buys", "item"): tuple(ends)})]
    assert len({graph_id(shardsage.job_from_graph(graph, tmp_path / "mixed")) for graph in graphs}) == 1


def test_a_label_spelt_two_ways_is_named(tmp_path, tables):
    job = make_job(tmp_path, tables[0] | {"label": np.array(["a", "A", "b"])[tables[0]["label"]]}, tables[1])
    with pytest.raises(JobError, match="both 'A' and 'a'"):
        shardsage.train(job)
    assert shardsage.train(job, {"nodes.node.task": "classes"})["train"]["current"]


def test_a_node_named_total_is_fine_at_the_end_of_a_block(tmp_path, monkeypatch):
    head = NODES + "Total,3,,true,\n"
    monkeypatch.setattr(blocks, "BLOCK_BYTES", len(head.partition("\n")[2]))
    assert shardsage.ingest(csv_job(tmp_path, head + "9,1,,true,0\n"))["ingest"]["nodes"] == 5


IDS = {"src": "id", "dst": "id"}


def read_text(tmp_path, content, roles=IDS, **keys):
    (path := tmp_path / "it's [a] {table}*.txt").write_bytes(content.encode())
    return read(path, roles, **keys)


@pytest.mark.parametrize(
    ("content", "keys", "sources"),
    [
        ("src dst\n#a b\n# a\nc d\n%e f\n", {}, ["#a", "c", "%e"]),
        ("#a\tb\n#c\td\n# a\tnote\n#e\tf\n", {"columns": ["src", "dst"]}, ["#a", "#c", "#e"]),
        ("#from\tto\na\tb\n", {"columns": ["src", "dst"]}, ["a"]),
        ("1,2,,\n5,6,x,y\n7,8,,\n", {}, ["1", "5", "7"]),
        ("1::2::4\n3::4::5\n", {}, ["1", "3"]),
        ("src\tdst\na,b\tc\n", {"delimiter": "\\t"}, ["a,b"]),
        ("%MatrixMarket matrix coordinate real general\n3 3 1\n3 1 0.5\n", {}, ["3"]),
        ("src^dst\na,b^c\n", {"delimiter": "^"}, ["a,b"]),
        ("src,dst\r\na,b\nc,d\re,f", {}, ["a", "c", "e"]),
        ("src,dst\na,b\n\ufeffsrc,dst\nc,d\n\x1a", {}, ["a", "c"]),
        ('src,dst\n"a ""b"", c",d\n', {}, ['a "b", c']),
        ('src,dst\n"a \\"b\\", c",d\n', {}, ['a "b", c']),
        ("src,dst\n'a,b',c\n", {"quote": "'"}, ["a,b"]),
        ('src\tdst\n"Weird Al" Y\tb\n"open\tc\nd\te\n', {}, ['"Weird Al" Y', '"open', "d"]),
        ('src\tdst\n"a\tb\nc"\td\n', {"quote": ""}, ['"a', 'c"']),
        ('"src" "dst"\n"a b" "c"\n', {}, ["a b"]),
        ("1 2 3\n4\n5 6 7 8\n", {}, ["1", "1", "5", "5", "5"]),
        ("a: b c\nd: e\n", {"adjacency": True}, ["a", "a", "d"]),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n% note\n3 3 1\n3 1\n", {}, ["3", "1"]),
        ('{"dst": "b", "src": "007"}\n\n{"src": "x", "dst": "c"}\n', {}, ["007", "x"]),
    ],
)
def test_every_line_is_a_row(tmp_path, content, keys, sources):
    assert read_text(tmp_path, content, **keys)["src"] == sources


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('src,dst,note\na,b,ok\nc,d,"best\ne,f,ok\ng,h,12"\n', "line 3: .*quote opens here"),
        (
            'src,dst,note\n"a",b,ok\nc,d,"best\ne,f,ok\n',
            r"line 3: .*unterminated quote.*set the table's .*quote",
        ),
        ("# web\n1 2\n3 4\n5\n6 7\n", "line 4: '5'"),
        ("alice,bob\n", "no column 'src'.*no header"),
        ('{"src": 1, "dst": 2}\n{"src": 3, "ds', "cannot be read as a table"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n3 1\n", "Truncated"),
    ],
)
def test_a_line_that_is_no_row_is_named(tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        read_text(tmp_path, content)


def test_a_column_named_in_two_ways_is_not_used_twice(tmp_path):
    with pytest.raises(JobError, match="'is-fraud' and 'Is Fraud' are both the column 'is_fraud'"):
        read_text(tmp_path, "is_fraud\n1\n", {"is-fraud": "feature", "Is Fraud": "label"})


def test_skipped_lines_are_counted_once(tmp_path, capsys):
    edges = "Export\n# of today\nsrc,dst,weight\n007,7,2\n# a note\n\nsrc,dst,weight\n7,8,1\n"
    job = csv_job(tmp_path, edges=edges)
    job["edges"]["link"]["unknown_nodes"] = "add"  # so that the table is read twice
    shardsage.ingest(job)
    assert re.findall(r"(\w+)\.csv: skipped (\d+)", capsys.readouterr().err) == [("edges", "4")]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "csv.bz2"])
def test_a_large_file_is_shared_between_tasks(tmp_path, monkeypatch, remote, suffix):
    monkeypatch.setattr(reading, "PIECE_BYTES", 3000), monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(blocks, "_SEARCHED_BYTES", 300)
    notes = ["a\nb" if i % 7 else f'say "{i}",\nand, go, on\nto the end' for i in range(600)]
    frame = pandas.DataFrame({"src": [f"é{i}" for i in range(600)], "note": notes})
    url = f"{'memory://' * remote}{tmp_path}/edges.{suffix}"
    frame.to_json(url, orient="records", lines=True) if suffix == "jsonl" else frame.to_csv(url, index=False)
    roles = {"src": "id", "note": "word"}
    assert read(url, roles) == frame.to_dict("list")
    pieces = reading.survey("t", TableFile(path=url), reading.find_files("t", url), roles).pieces
    assert (len(pieces) > 2) == (suffix != "csv.bz2")


def test_a_line_longer_than_the_head(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "HEAD_BYTES", 100)
    assert read_text(tmp_path, f"src,dst,note\n1,2,{'x' * 3_000_000}\n3,4,y\n")["src"] == ["1", "3"]


@pytest.mark.parametrize(
    ("cells", "role", "keys", "expected"),
    [
        (["5.250\t8", "1.125\t8,10", "2\t8"], "label", {}, [5.25, 1.125, 2]),
        (["1,250\t0,5", "2\t1,25"], "feature", {}, [1.25, 2]),
        (["5.250\t0,5", "2\t1,25"], "feature", {"decimal": ","}, [5250, 2]),
        (["1.5", "#DIV/0!", "—"], "label", {}, [1.5, None, None]),
        (["1", "2", "other"], "label", {}, ["1", "2", "other"]),
        (["3", "-1", "gone"], "label", {"null_values": {"x": [-1, "Gone"]}}, [3, None, None]),
        (["0.5,0.08,1", "2,3,4"], "feature", {}, [[0.5, 0.08, 1], [2, 3, 4]]),
        (["1 0 1", "0 0 1"], "feature", {}, [[1, 0, 1], [0, 0, 1]]),
        (["[ 1.  -2.5]", "{3,4}"], "number", {}, [[1, -2.5], [3, 4]]),
        (["3|17", "4|5"], "feature", {}, ["3|17", "4|5"]),
        (["3,17,2", "4,5,8,9"], "feature", {}, ["3,17,2", "4,5,8,9"]),
        (["1.2.3", "99.2.10"], "feature", {}, ["1.2.3", "99.2.10"]),
        (["['a', 'b c']", "[]"], "label", {}, [["a", "b c"], []]),
        (["02/01/24 0:00"], "time", {"time_format": "%D %R"}, [datetime(2024, 2, 1, tzinfo=UTC)]),
        (["[0, 1]", "[1, 1]"], "tags", {}, [[0, 1], [1, 1]]),
        (
            ["2024-02-01T01:00:00.000+01:00", "2024/02/01", "Feb 1, 2024"],
            "time",
            {},
            [datetime(2024, 2, 1, tzinfo=UTC)] * 3,
        ),
    ],
)
def test_a_columns_own_values_say_how_it_is_read(tmp_path, cells, role, keys, expected):
    rows = "".join(f"{i}\t{cell}" + "\t" * ("\t" not in cell) + "\n" for i, cell in enumerate(cells))
    assert read_text(tmp_path, f"id\tx\tunused\n{rows}", {"id": "id", "x": role}, **keys)["x"] == expected


@pytest.mark.parametrize(
    ("rows", "role", "message"),
    [
        ("1\t5.250\t0,5\n", "feature", "5.250, but others have decimal commas. Set decimal"),
        ("1\t1.5\t\n2\t2.5\t\n3\tsold out\t\n", "label", "'sold out', which is no plain number.*null_values"),
        ("1\t31/02/2024\t\n", "time", "no known time"),
        ("1\t(4,[0,2],[1.0,3.0])\t\n", "feature", "no list of numbers"),
    ],
)
def test_a_doubtful_value_is_refused_by_name(tmp_path, rows, role, message):
    with pytest.raises(JobError, match=message):
        read_text(tmp_path, f"id\tx\tunused\n{rows}", {"id": "id", "x": role})


def test_a_column_that_starts_empty_is_typed_by_its_first_values(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "HEAD_BYTES", 50)
    lines = "".join(f'{{"id": {i}}}\n' for i in range(30)) + '{"id": 30, "y": 1.5}\n'
    assert read_text(tmp_path, lines, {"id": "id", "y": "label"})["y"] == [None] * 30 + [1.5]
    with pytest.raises(JobError, match="no column 'z'"):
        read_text(tmp_path, lines, {"id": "id", "z": "label"})


def test_a_bare_list_loses_no_id(tmp_path):
    job = make_job(tmp_path, None, {"src": ["ann", "bob", "cy"], "dst": ["bob", "cy", "dee"]})
    shardsage.train(job)
    for lines in (["ann", "cy"], ["person", "ann", "cy"]):
        (tmp_path / "only.txt").write_text("\n".join(lines))
        run = shardsage.embed(job, only=str(tmp_path / "only.txt"))["embed"]["path"]
        assert sorted(pandas.read_parquet(f"{run}/node")["id"]) == ["ann", "cy"]


def test_duckdb_fetches_no_extension_and_parquet_jobs_do_not_import_it(job):
    settings = "current_setting('autoinstall_known_extensions') OR current_setting('autoload_known_extensions')"
    assert duck.select(settings, pa.array([1])).to_pylist() == [False]
    code = f"import shardsage, sys; shardsage.ingest({job!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"duckdb", "deltalake", "pyiceberg", "scipy.io"} & set(modules.split())
