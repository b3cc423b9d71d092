"""A model is refused ids among which it would not find its learned vectors."""

import json

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.tables import reading as reading

from tests.graphs import make_link_job, model_folder, ratings, vectors, write


@pytest.fixture
def job(tmp_path):
    job = make_link_job(tmp_path, *ratings())
    shardsage.run(job, run_id="a")
    return job


def deliver_users_as(job, kind):
    log = ratings()[1]
    write(job["edges"]["link"]["path"], log | {"src": pa.array(log["src"]).cast(kind)})


@pytest.mark.parametrize("recorded", [True, False])
def test_ids_of_another_type_are_refused_until_the_model_is_trained_on_them(job, tmp_path, recorded):
    card = model_folder(job) / "model.json"
    if not recorded:  # as by the first release
        card.write_text(json.dumps(json.loads(card.read_text()) | {"ids": None}))
    deliver_users_as(job, pa.string())
    elsewhere = job | {"workdir": str(tmp_path / "elsewhere")}
    for refused in (
        lambda: shardsage.embed(job, run_id="b"),
        lambda: shardsage.embed(job, only=pa.table({"id": ["7"]})),
        lambda: shardsage.load(job),
        lambda: shardsage.embed(elsewhere, model=job["workdir"]),
        lambda: shardsage.load(elsewhere, model=card.parent),
    ):
        with pytest.raises(JobError, match="user ids of the type int64, which are now string"):
            refused()
    assert shardsage.train(job, {"train.max_steps": 1})["train"]["current"]  # however much worse
    with pytest.raises(JobError, match="model of LATEST; `shardsage embed`"):
        shardsage.load(job)
    assert shardsage.embed(job, run_id="b")["embed"]["model"] == shardsage.load(job).model


def test_another_width_keeps_the_vectors_and_another_salt_is_refused(job):
    before = vectors(job, "user")
    deliver_users_as(job, pa.int16())
    shardsage.embed(job, run_id="b")
    np.testing.assert_allclose(vectors(job, "user"), before, atol=1e-6)
    with pytest.raises(JobError, match=r"graph\.id_salt 0"):
        shardsage.embed(job, {"graph.id_salt": 1}, run_id="c")
