"""Features as users have them."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
import shardsage
from shardsage import JobError
from shardsage.features.encoders import Scaling
from shardsage.store.files import vectors as as_vectors

from tests.features.helpers import encoded
from tests.graphs import make_job, model_card, vectors, write

COUNT = 600
CLASSES = np.arange(COUNT) % 2
RNG = np.random.default_rng(0)
START = datetime(2024, 1, 1)
# Each alone gives the class away.
COLUMNS = {
    "huge numbers": (1e18 * (CLASSES + RNG.random(COUNT) / 2), None),
    "tiny numbers": (1e-18 * (CLASSES + RNG.random(COUNT) / 2), None),
    "what is missing": ([None if c else RNG.normal() for c in CLASSES], None),
    "NaN": (np.where(CLASSES, np.nan, RNG.normal(size=COUNT)), None),
    "missing vectors": ([None if c else RNG.normal(size=3) for c in CLASSES], None),
    "half vectors": (as_vectors((CLASSES[:, None] + RNG.random((COUNT, 4)) / 2).astype(np.float16)), None),
    "booleans": (CLASSES == 1, None),
    "categories": (pa.array([f"{'AB'[c]}{i % 7}" for i, c in enumerate(CLASSES)]).dictionary_encode(), None),
    "codes": (np.arange(COUNT) % 20, "category"),
    "tag lists": ([["all", f"t{i % 5}", "ab"[c]] for i, c in enumerate(CLASSES)], None),
    "tag strings": ([f"All|t{i % 5}|{'ab'[c]}" for i, c in enumerate(CLASSES)], None),
    "ragged codes": ([[c] * (1 + i % 3) for i, c in enumerate(CLASSES)], "tags"),
    "time of day": ([START + timedelta(days=i, hours=12 * int(c)) for i, c in enumerate(CLASSES)], None),
    "text": ([f"The {('Cat', 'dog')[c]}, no. {i}" for i, c in enumerate(CLASSES)], None),
}


def job_of(folder, column, **keys):
    job = make_job(folder, {"id": np.arange(COUNT), "x": column, "label": CLASSES}, {"src": [0], "dst": [2]})
    job["nodes"]["node"] |= keys
    return job | {"train": job["train"] | {"epochs": 12, "learning_rate": 0.02}}


@pytest.mark.parametrize(("column", "kind"), COLUMNS.values(), ids=COLUMNS)
def test_the_model_learns_from(tmp_path, column, kind):
    result = shardsage.run(job_of(tmp_path, column, kinds={"x": kind} if kind else {}))
    assert result["evaluate"]["test"]["accuracy"] > 0.95


def test_a_category_first_seen_tonight_counts_as_missing(tmp_path):
    column = ["ab"[c] for c in CLASSES]
    job = job_of(tmp_path, column)
    shardsage.run(job)
    before = vectors(job)
    write(
        tmp_path / "nodes.parquet",
        {"id": np.arange(COUNT), "x": [*column[:-3], " B", "new", None], "label": CLASSES},
    )
    shardsage.embed(job)
    np.testing.assert_allclose(vectors(job)[:-2], before[:-2], atol=1e-6)
    np.testing.assert_allclose(vectors(job)[-2], vectors(job)[-1], atol=1e-6)
    np.testing.assert_allclose(shardsage.load(job).embed({"x": "b"}), before[-1], atol=1e-6)
    write(tmp_path / "nodes.parquet", {"id": np.arange(COUNT), "x": CLASSES, "label": CLASSES})
    with pytest.raises(JobError, match="'x' holds numbers, unlike in training"):
        shardsage.embed(job)


def test_the_vocabulary_comes_from_training_rows_alone(tmp_path, tables):
    job = make_job(tmp_path, tables[0] | {"x": [f"only {split}" for split in tables[0]["split"]]}, tables[1])
    shardsage.train(job)
    assert model_card(job).transforms.types["node"]["x"].vocabulary == ["only train"]


def test_scaling_by_hand():
    scaling = Scaling(center=[10], scale=[2], flags_missing=True)
    rows = encoded(scaling, as_vectors(np.array([[12], [np.nan], [10 - 2 * (2 + np.e)]])))
    np.testing.assert_allclose(rows, [[1, 0], [0, 1], [-4, 0]], atol=2e-3)


def test_quantile_intervals_by_hand():
    scaling = Scaling(center=[10, 0], scale=[1, 1], flags_missing=True, knots=[[0, 10, 110], [7]])
    rows = encoded(scaling, as_vectors(np.array([[5, 7], [35, 9], [1e308, 0], [-1, 7], [np.nan, np.nan]])))
    np.testing.assert_array_equal(
        rows, [[-0.5, 0, 0, 0], [0, 0.25, 0, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]]
    )


def test_quantiles_leave_a_flag_one_input_and_a_time_or_a_long_vector_as_it_is():
    sample = np.column_stack([np.arange(COUNT) == 0, np.arange(COUNT) ** 3.0])
    assert list(map(len, Scaling.fit(as_vectors(sample), quantiles=8).knots)) == [2, 9]
    assert not Scaling.fit(as_vectors(sample[:, 1:].copy()), is_time=True, quantiles=8).knots
    assert not Scaling.fit(as_vectors(np.tile(sample, 51)), quantiles=8).knots
