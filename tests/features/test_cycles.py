"""A question's time of day, week and year."""

import numpy as np
import pytest
import shardsage
from shardsage.features.cycles import fit_cycles
from shardsage.features.encoders import phases

from tests.graphs import write

DAY, WEEK, YEAR = 86_400, 7 * 86_400, 365.2425 * 86_400
START = 1_600_000_000
SHARES = np.random.default_rng(0).random(600)


@pytest.mark.parametrize(
    ("times", "periods"),
    [
        (START + 10 * YEAR * SHARES, [DAY, WEEK, YEAR]),
        (START + YEAR * SHARES, [DAY, WEEK]),  # one winter is not a season
        (START + DAY * np.arange(30), [WEEK]),
        (START + WEEK * np.arange(200), [YEAR]),
        (1000 * (START + WEEK * SHARES), [1000 * DAY]),
        (np.arange(700.0), []),
        (np.array([np.nan]), []),
    ],
)
def test_only_periods_that_training_goes_round_twice_are_read(times, periods):
    assert fit_cycles(times) == periods


def test_a_time_is_a_point_on_a_circle_and_no_time_is_its_centre():
    found = phases([DAY], np.array([DAY / 4, -DAY / 2, np.nan, np.inf]))
    np.testing.assert_allclose(found, [[1, 0], [0, -1], [0, 0], [0, 0]], atol=1e-6)


def test_a_label_that_follows_the_hour_is_learned_and_served(tmp_path):
    times = (START + 30 * DAY * SHARES).astype(np.int64)
    rows = {"id": np.arange(600) % 20, "at": times, "night": times % DAY < DAY / 3}
    job = {
        "workdir": str(tmp_path / "out"),
        "edges": {"knows": {"path": write(tmp_path / "e.parquet", {"src": range(20), "dst": range(1, 21)})}},
        "labels": {"q": {"path": write(tmp_path / "q.parquet", rows), "label": "night", "timestamp": "at"}},
        "train": {"learning_rate": 0.01},
        "publish": {"min_spread": 0},
    }
    assert shardsage.run(job)["evaluate"]["test"]["roc_auc"] > 0.95
    midnight = (START // DAY + 40) * DAY
    answers = shardsage.load(job).predict([{"id": 3, "at": midnight + hour * 3600} for hour in (4, 16)])
    assert [own["prediction"] for own in answers] == [True, False]
