"""Published runs as a test sees them."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from shardsage.store.files import as_numpy
from shardsage.tables import reading as reading

from tests.graphs import write


def latest(job):
    return Path(job["workdir"], "embeddings/LATEST").read_text().strip()


def manifest(job, run):
    return json.loads(Path(job["workdir"], "embeddings", run, "_manifest.json").read_text())


def drop_edges(job, tables, count):
    write(job["edges"]["link"]["path"], {name: column[count:] for name, column in tables[1].items()})


def rows_of(folder, node_type="node"):
    table = pq.read_table(Path(folder, node_type))
    return dict(zip(table["id"].to_pylist(), as_numpy(table["embedding"].combine_chunks()), strict=True))


def assert_rows(found, expected):
    assert sorted(found) == sorted(expected)
    np.testing.assert_allclose([found[i] for i in expected], list(expected.values()), atol=1e-5)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
