"""`load(job).predict` gives the rows that a run publishes."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError

from tests.graphs import make_job, published, write
from tests.payments import WITH_AGE, payments, payments_job, predictions


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The model is loaded before the last two rows, which bring a new account, are ingested."""
    folder, (accounts, paid) = tmp_path_factory.mktemp("served"), payments(200)
    job = payments_job(folder, accounts, paid, paid)
    job["nodes"]["account"] |= {"label": "tier", **WITH_AGE}
    job["labels"]["fraud"]["unknown_nodes"] = "add"
    shardsage.train(job, {"train.max_steps": 5})
    model, rows = shardsage.load(job), pa.table(paid).to_pylist()
    rows += [
        rows[0] | {"payee": "new", "time": 150, "ref": 200},
        rows[1] | {"amount": None, "time": None, "ref": 201},
    ]
    write(folder / "asked.parquet", pa.Table.from_pylist(rows))
    shardsage.embed(job)
    return job, model, rows


def test_answers_agree_with_the_published_rows_also_for_a_new_node_and_missing_values(served):
    job, model, rows = served
    found = pa.Table.from_pylist(model.predict(rows, "fraud"))
    assert found["prediction"].to_pylist() == predictions(job)["prediction"].to_pylist()
    np.testing.assert_allclose(found["probability"], predictions(job)["probability"], atol=1e-5)
    own = predictions(job, "account", by="id").to_pylist()[7]
    assert model.predict({"id": "007"}, "account") == pytest.approx(
        {name: own[name] for name in ("prediction", "score", "probability")}, abs=1e-5
    )


def test_a_row_without_a_time_is_asked_after_the_last_event(served):
    _, model, rows = served
    now = {name: rows[-3][name] for name in ("payer", "payee", "amount")}
    later, earlier = (model.predict(now | {"time": time}, "fraud")["probability"] for time in (199.00001, 100))
    assert model.predict(now, "fraud")["probability"] == pytest.approx(later, abs=1e-4) != earlier


@pytest.mark.parametrize(
    ("row", "name", "message"),
    [
        ({"payer": "001", "payee": "002"}, "fraud", "a row lacks 'amount'"),
        ({"payer": "001", "payee": None, "amount": 1}, "fraud", "a null id"),
        ({"payer": "001", "payee": "002", "amount": "much"}, "fraud", "column 'amount' has 'much'"),
        ({"id": "nobody"}, "account", "No account has the id 'nobody'"),
        ({"payer": "001", "payee": "002", "amount": 1, "tmie": 5}, "fraud", "has 'tmie' but no 'time'"),
        (
            {"payer": "001", "payee": "002", "amount": 1, "time": date(2027, 1, 1)},
            "fraud",
            "cannot be compared",
        ),
        ("001", "account", "takes a dict by column"),
        ({"id": "001"}, None, "Name one of the model's labels"),
    ],
)
def test_a_wrong_row_is_named(served, row, name, message):
    with pytest.raises(JobError, match=message):
        served[1].predict(row, name)


def test_a_table_of_a_few_nodes_labels_gives_every_node_a_prediction(tmp_path, tables):
    nodes, edges = tables
    asked = {"id": nodes["id"][:100], "label": nodes.pop("label")[:100]}
    job = make_job(tmp_path, nodes, edges) | {
        "labels": {"kind": {"path": write(tmp_path / "y.parquet", asked)}}
    }
    shardsage.run(job)
    everyone = published(job)
    found = shardsage.load(job).predict(everyone.select(["id"]))
    np.testing.assert_allclose([row["score"] for row in found], everyone["score"], atol=1e-5)
    listed = everyone.filter(np.isin(everyone["id"], asked["id"])).drop_columns("embedding")
    assert predictions(job, "kind", by="id").to_pydict() == listed.to_pydict()
