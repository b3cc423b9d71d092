"""Whatever reads a run checks it first."""

from functools import partial
from pathlib import Path

import pytest
import shardsage
from shardsage import JobError, RunError
from shardsage.tables import reading as reading

from tests.graphs import make_link_job, published, ratings
from tests.runs import flip_a_bit


def test_vectors_are_the_latest_runs_rows(job, tmp_path):
    with pytest.raises(JobError, match="no embeddings"):
        shardsage.vectors(job)
    shardsage.run(job)
    assert shardsage.vectors(job).sort_by("id").equals(published(job))
    rated = make_link_job(tmp_path / "rated", *ratings())
    shardsage.run(rated)
    assert shardsage.vectors(rated, "film").sort_by("id").equals(published(rated, "film"))
    with pytest.raises(JobError, match="node types: film, user"):
        shardsage.vectors(rated)
    with pytest.raises(JobError, match="Did you mean 'film'"):
        shardsage.vectors(rated, "films")


def test_every_reader_refuses_a_damaged_run(job, tables):
    shardsage.train(job), shardsage.embed(job, run_id="a")
    flip_a_bit(Path(job["workdir"], "embeddings/a/node/part-00002.parquet"))
    similar = partial(shardsage.similar, node=int(tables[0]["id"][0]))
    for read in (shardsage.vectors, similar, shardsage.recommend, shardsage.evaluate):
        with pytest.raises(RunError, match=r"part-00002\.parquet is missing or damaged"):
            read(job)
    shardsage.embed(job, run_id="a", replace=True)
    assert shardsage.recommend(job, k=1)["recommend"]["rows"] == 300
