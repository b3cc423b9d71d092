"""Every type that can be an id or a vector is one, and every format gives the same model inputs."""

import json
import tempfile
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardsage
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from shardsage import JobError
from shardsage.features.encoders import fit_encoder
from shardsage.store.files import as_numpy
from shardsage.store.snapshot import FEATURE

from tests.graphs import make_job, open_store, published, write

ID_COLUMNS = [
    pa.array([Decimal(n) for n in (1, -2, 10**30, 2**64 + 1)], pa.decimal128(38, 0)),
    pa.array([Decimal(n) for n in (1, 2, 30, 400)], pa.decimal128(38, 10)),
    pa.array([UUID(int=n << 100) for n in range(4)], pa.uuid()),
    pa.array([b"abc", b"abd", b"xyz", b"007"], pa.binary(3)),
]


@pytest.mark.parametrize("ids", ID_COLUMNS, ids=lambda ids: str(ids.type))
def test_ids_go_out_as_they_came_in(tmp_path, ids):
    spelt = [value.decode() if isinstance(value, bytes) else str(value) for value in ids.to_pylist()]
    nodes = {
        "id": ids,
        "x": [0.0, 1.0, 2.0, 4.0],
        "label": [0, 1, 0, 1],
        "split": ["train"] * 4,
        "name": list("abcd"),
    }
    job = make_job(tmp_path, nodes, {"src": ids[:2], "dst": ids[1:3]})
    job["nodes"]["node"]["display"] = "name"
    shardsage.train(job)
    found = pq.read_table(shardsage.embed(job, run_id="a")["embed"]["path"] + "/node")["id"]
    assert (found.type, sorted(found.to_pylist())) == (ids.type, sorted(ids.to_pylist()))
    near = shardsage.similar(job, spelt[2])["similar"]["neighbors"]
    assert {(n["id"], n["display"]) for n in near} == {(ids[i].as_py(), "abcd"[i]) for i in (0, 1, 3)}
    job["edges"]["link"]["path"] = path = tmp_path / "edges.csv"
    path.write_text("src,dst\n" + "".join(f"{spelt[i]},{spelt[i + 1]}\n" for i in range(3)))
    shardsage.embed(job, run_id="b", since="LATEST")
    assert pq.read_table(tmp_path / "out/changes/b/node")["id"].type == ids.type


def test_decimal_ids_match_integers(tmp_path):
    job = make_job(tmp_path, {"id": ID_COLUMNS[1]}, {"src": [1], "dst": pa.array([30], pa.uint8())})
    assert shardsage.ingest(job)["ingest"]["edges"] == 1


@pytest.mark.parametrize(
    ("ids", "edges", "message"),
    [
        ([Decimal("1.5")], {"src": [1], "dst": [1]}, "an id with a fraction"),
        (pa.array([2**64 - 1, 1], pa.uint64()), {"src": [-1], "dst": [1]}, "-1, but these ids are uint64"),
        (None, {"src": pa.array([2**63 + 5], pa.uint64()), "dst": [1]}, "but these ids are int64"),
        (ID_COLUMNS[2], {"src": ["a"], "dst": ["b"]}, "Give the ids one type"),
    ],
)
def test_ids_that_do_not_fit_are_never_matched(tmp_path, ids, edges, message):
    with pytest.raises(JobError, match=message):
        shardsage.ingest(make_job(tmp_path, ids and {"id": ids}, edges))


def by_id(store):
    nodes = pa.Table.from_batches([store.layout.nodes.read(part) for part in store.layout.parts])
    spelt = (str(UUID(bytes=value) if isinstance(value, bytes) else value) for value in nodes["id"].to_pylist())
    return nodes.take(np.argsort(list(spelt)))


def stored(job, column):
    return by_id(open_store(job))[column].combine_chunks()


ROWS = [[1.0, 0.0, 0.0, 2.5], None, [0.0, 3.0, 0.0, 0.0]]
SPARK = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
VECTORS = {
    "spark": pa.array(
        [{"type": 1, "values": ROWS[0]}, None, {"type": 0, "size": 4, "indices": [1], "values": [3]}], SPARK
    ),
    "tensor": pa.array(ROWS, pa.list_(pa.float32(), 4)).cast(pa.fixed_shape_tensor(pa.float32(), [2, 2])),
    "matrix": pa.array([row and [row[:2], row[2:]] for row in ROWS]),
    "view": pa.array(ROWS, pa.list_view(pa.float16())),
    "decimals": pa.array([row and [Decimal(value) for value in row] for row in ROWS]),
    "commas": pa.array([row and ",".join(map(str, row)) for row in ROWS]),
    "json": pa.array([row and str(row) for row in ROWS], pa.json_()),
    "spaces": pa.array([row and " ".join(map(str, row)) for row in ROWS]).dictionary_encode(),
}


@pytest.mark.parametrize("column", VECTORS.values(), ids=VECTORS)
def test_vectors(tmp_path, column):
    job = make_job(tmp_path, {"id": [1, 2, 3], "x": column}, {"src": [1], "dst": [2]})
    np.testing.assert_array_equal(as_numpy(stored(job, FEATURE + "x")), [ROWS[0], [np.nan] * 4, ROWS[2]])


def test_a_sparse_vector_cannot_write_beyond_itself(tmp_path):
    column = pa.array([{"size": 2, "indices": [2], "values": [1]}] * 2, SPARK)
    with pytest.raises(JobError, match="column 'x' has 2, as an index beyond"):
        shardsage.ingest(make_job(tmp_path, {"id": [1, 2], "x": column}, {"src": [1], "dst": [2]}))


def test_far_dates_durations_and_half_labels(tmp_path):
    nodes = {
        "id": [1],
        "x": [datetime(9999, 12, 31)],
        "span": [timedelta(minutes=2)],
        "label": np.float16([1.5]),
    }
    job = make_job(tmp_path, nodes, {"src": [1], "dst": [1]})
    pq.write_table(pa.table(nodes), job["nodes"]["node"]["path"], use_deprecated_int96_timestamps=True)
    job["nodes"]["node"]["features"] = ["x", "span"]
    found = [stored(job, name).to_pylist() for name in (FEATURE + "x", FEATURE + "span", "label")]
    assert found == [[[253402214400]], [[120]], [1.5]]


@pytest.mark.parametrize("scale", [1e-300, 1e200, 1.7e308])
def test_extreme_features_train(tmp_path, tables, scale):
    job = make_job(tmp_path, tables[0] | {"x": scale * np.sign(np.linspace(-1, 1.1, 300))}, tables[1])
    shardsage.train(job), shardsage.embed(job)
    assert np.isfinite(published(job)["embedding"].to_pylist()).all()


def test_an_extreme_label_is_named(tmp_path):
    with pytest.raises(JobError, match=r"column 'label' has .* beyond 3.4e\+38, first in the row with id = 2"):
        shardsage.ingest(make_job(tmp_path, {"id": [1, 2], "label": [1, 1e200]}, {"src": [1], "dst": [2]}))


def test_minus_one_is_pointed_out_and_can_mean_no_label(tmp_path, capsys):
    job = make_job(tmp_path, {"id": [1, 2, 3, 4], "label": [0, -1, 1, -1]}, {"src": [1], "dst": [2]})
    assert stored(job, "label").to_pylist() == [0, -1, 1, -1]
    assert (
        "the label -1 in 2 rows. If it stands for no label, set null_values: {label: [-1]}"
        in capsys.readouterr().err
    )
    job["nodes"]["node"]["null_values"] = {"label": [-1]}
    assert stored(job, "label").to_pylist() == [0, None, 1, None]


ROW_COUNT = 6
WORDS = st.text("abé,;\"'\\\t\n#| ", max_size=6).map(lambda text: f"w{text}z")
TAGS = st.lists(st.sampled_from(["red", "dark blue", "grün"]), min_size=1, max_size=3)
NUMBERS = st.floats(-1e9, 1e9) | st.floats(-1, 1)
IDS = [st.integers(-(2**63), 2**63 - 1), st.integers(0, 999).map("{:04d}".format), WORDS, st.uuids()]
FEATURES = {
    "number": NUMBERS,
    "count": st.integers(-(10**9), 10**9),
    "flag": st.booleans(),
    "vector": st.lists(NUMBERS, min_size=3, max_size=3),
    "time": st.datetimes(datetime(1900, 1, 1), datetime(9999, 1, 1)),
    "day": st.dates(datetime(1900, 1, 1).date()),
    "category": st.sampled_from(["a", "B", "c d"]),
    "tags": TAGS,
    "text": WORDS,
}
LABELS = [
    st.integers(0, 3),
    st.booleans(),
    NUMBERS,
    WORDS,
    TAGS,
    st.lists(st.integers(0, 1), min_size=2, max_size=2),
]


def column_of(values):
    """With missing values, but not throughout."""
    return st.tuples(values, *[values | st.none()] * (ROW_COUNT - 1)).map(list)


def saved(path, columns):
    if path.suffix == ".parquet":
        return write(path, columns)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".jsonl":  # as Spark does, without nulls
        lines = (json.dumps({k: v for k, v in row.items() if v is not None}, default=str) for row in rows)
        path.write_text("\n".join(lines))
    else:
        pandas.DataFrame(rows, dtype=object).to_csv(
            path, sep="," if path.suffix == ".csv" else "\t", index=False
        )
    return str(path)


def model_inputs(job):
    """Each column as its own encoder makes it, and the labels."""
    store = open_store(job)
    nodes, forms = by_id(store), store.snapshot.node_type("node").forms
    found = {"label": nodes["label"].to_pylist(), "edges": store.snapshot.edge_count}
    for name in FEATURES:
        column = nodes[FEATURE + name].combine_chunks()
        encoder = fit_encoder(column, forms.get(name), job["nodes"]["node"]["kinds"].get(name))
        if forms.get(name) == "words":
            found[name] = encoder, sorted(zip(*encoder.entries(column), strict=True))
        else:
            encoder.encode(column, out := np.zeros((len(column), encoder.width), np.float16), 0)
            found[name] = out.tolist()
    return found


@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.one_of([st.lists(ids, min_size=ROW_COUNT, max_size=ROW_COUNT, unique=True) for ids in IDS]),
    st.fixed_dictionaries({name: column_of(values) for name, values in FEATURES.items()}),
    st.one_of([column_of(labels) for labels in LABELS]),
)
def test_every_format_gives_the_same_model_inputs(ids, features, labels):
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("parquet", "csv", "tsv", "jsonl"):
            nodes = saved(Path(folder, f"nodes.{suffix}"), {"id": ids, **features, "label": labels})
            edges = saved(Path(folder, f"edges.{suffix}"), {"src": ids[1:], "dst": ids[:-1]})
            kinds = {kind: kind for kind in ("category", "tags", "text")}
            table = {"path": nodes, "features": list(FEATURES), "kinds": kinds, "label": "label"}
            job = {"workdir": f"{folder}/{suffix}", "nodes": {"node": table}, "edges": {"e": {"path": edges}}}
            found.append(model_inputs(job | {"graph": {"shards": 1}}))
    assert found[1:] == found[:1] * 3
