"""A change that is meant to leave the results alone does."""

import json

import numpy as np
import pytest

from tests.golden import jobs


@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_job_trains_and_embeds_as_recorded(name, tmp_path):
    recorded, found = json.loads(jobs.RECORD.read_text())[name], jobs.outcome(jobs.JOBS[name](tmp_path))
    np.testing.assert_allclose(found["loss"], recorded["loss"], rtol=2e-4)
    np.testing.assert_allclose(found["rows"], recorded["rows"], atol=2e-3)
