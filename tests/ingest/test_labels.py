"""Label tables in the store."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.tables.types import as_seconds

from tests.graphs import node_numbers, open_store, write

PAIRS = {"src": [3, 1, 1, 2], "dst": [0, 2, 0, 9], "label": [1, None, 0, 1], "at": [4, 9, 2, 1]}
PAIRS |= {"channel": ["web", None, "shop", "web"], "receipt": ["a", "b", "c", "d"]}


def job_in(folder, rows=PAIRS, **entry):
    write(folder / "asked/0.parquet", rows)
    asked = {"path": str(folder / "asked"), "src": "src", "timestamp": "at", "features": "channel"}
    return {
        "workdir": str(folder / "out"),
        "edges": {"paid": {"path": write(folder / "edges.parquet", {"src": [0, 1, 2], "dst": [1, 2, 3]})}},
        "labels": {"fraud": asked | {"keep": "receipt"} | entry},
        "graph": {"shards": 3},
    }


def stored(store):
    return pa.Table.from_batches(map(store.layout.labels("fraud").read, store.layout.parts))


def test_each_question_lies_with_its_first_node_and_a_type_without_a_table_gains_its_ids(tmp_path):
    store = open_store(job_in(tmp_path))
    rows, numbers = stored(store).sort_by("kept:receipt").to_pydict(), node_numbers(store)
    assert list(numbers) == [0, 1, 2, 3, 9]
    assert (rows["node"], rows["other"]) == tuple([numbers[i] for i in PAIRS[end]] for end in ("src", "dst"))
    assert (rows["label"], rows["kept:timestamp"]) == (PAIRS["label"], PAIRS["at"])
    for part in store.layout.parts:
        assert np.isin(store.layout.labels("fraud").read(part)["node"], store.layout.numbers(part)).all()


@pytest.mark.parametrize(("unknown", "nodes", "questions"), [("drop", 4, 3), ("add", 5, 4)])
def test_an_id_that_the_node_table_lacks_is_refused_dropped_or_added(tmp_path, unknown, nodes, questions):
    job = job_in(tmp_path) | {"nodes": {"node": {"path": write(tmp_path / "nodes.parquet", {"id": range(4)})}}}
    with pytest.raises(
        JobError, match=r"labels\.fraud: 1 question .* dst = 9\. Set labels\.fraud\.unknown_nodes"
    ):
        shardsage.ingest(job)
    store = open_store(job, {"labels.fraud.unknown_nodes": unknown})
    assert (store.snapshot.node_count, len(stored(store))) == (nodes, questions)


def test_added_files_give_the_store_of_a_fresh_ingest(tmp_path):
    job = job_in(tmp_path)
    shardsage.ingest(job)
    write(tmp_path / "asked/1.parquet", PAIRS | {"src": [7, 1, 8, 5], "at": [5, 5, 5, 5]})
    extended, fresh = open_store(job), open_store(job | {"workdir": str(tmp_path / "fresh")})
    assert stored(extended).equals(stored(fresh))
    assert extended.snapshot.manifest.id == fresh.snapshot.manifest.id


DAYS = np.array([19_700, 19_701, 19_702, 19_703])
SECONDS = DAYS * 86_400


def dated_job(folder, edges, questions):
    job = job_in(folder, PAIRS | {"at": questions})
    write(folder / "edges.parquet", {"src": [0, 1, 2, 3], "dst": [1, 2, 3, 0], "at": edges})
    job["edges"]["paid"]["timestamp"] = "at"
    return job


@pytest.mark.parametrize(
    ("edges", "questions", "message"),
    [
        (SECONDS, SECONDS * 1000, "holds milliseconds since 1970"),
        (SECONDS * 10**9, SECONDS + 10**7, "holds nanoseconds since 1970"),
        (DAYS.astype("M8[D]"), [20231209] * 4, "holds numbers, such as 20231209, but .* holds dates"),
        (DAYS, SECONDS, "holds numbers"),
    ],
)
def test_times_in_another_unit_than_the_graphs_are_refused(tmp_path, edges, questions, message):
    with pytest.raises(JobError, match=message):
        shardsage.ingest(dated_job(tmp_path, edges, questions))


@pytest.mark.parametrize(
    ("edges", "questions"),
    [
        (SECONDS, [date(2031, 1, 1)] * 4),
        (DAYS.astype("M8[D]"), ["2023-12-10 08:00"] * 4),
        (DAYS, [10**9] * 4),
        (SECONDS, [10**18] * 4),
    ],
)
def test_questions_may_lie_long_after_the_graph_and_spell_times_their_own_way(tmp_path, edges, questions):
    assert len(stored(open_store(dated_job(tmp_path, edges, questions)))) == 4


def test_an_instant_is_one_time_in_every_unit():
    times = pa.array([None, *range(1_700_000_000_000, 1_700_000_001_000)], pa.timestamp("ms"))
    for unit in ("us", "ns"):
        np.testing.assert_array_equal(as_seconds(times.cast(pa.timestamp(unit))), as_seconds(times))


def test_some_files_may_lack_the_label_but_a_table_to_learn_from_may_not(tmp_path):
    job = job_in(tmp_path)
    (tmp_path / "asked/1.csv").write_text("src,dst,at,channel,receipt\n1,2,10,web,e\n")
    assert stored(open_store(job)).sort_by("kept:receipt")["label"].to_pylist() == [*PAIRS["label"], None]
    with pytest.raises(JobError, match=r"has no column 'lable'\. Did you mean 'label'"):
        shardsage.ingest(job, {"labels.fraud.label": "lable"})
