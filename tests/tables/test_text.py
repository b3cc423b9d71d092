"""Tables as people and warehouses save them."""

import gzip

import duckdb
import numpy as np
import pandas
import polars
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.tables import blocks

from tests.graphs import make_job, node_numbers, open_store, published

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
