import numpy as np
import pytest
from shardsage.store.snapshot import Split

from tests.graphs import (
    make_job,
    node_numbers,
    open_task,
)


def splits_by_id(job):
    task = open_task(job)
    return task.store.reader().gather(task.node_splits, np.array(list(node_numbers(task.store).values())))


@pytest.mark.parametrize(
    "as_time",
    [
        lambda days: days,
        lambda days: days.astype("datetime64[D]"),
        lambda days: days.astype("datetime64[D]").astype(str),
    ],
)
def test_without_a_split_the_newest_nodes_are_held_out(tmp_path, as_time):
    nodes = {"id": range(100), "label": [0, 1] * 50, "timestamp": as_time(np.arange(100))}
    splits = splits_by_id(make_job(tmp_path, nodes, {"src": [0], "dst": [1]}))
    assert splits.tolist() == [Split.TRAIN] * 80 + [Split.VAL] * 10 + [Split.TEST] * 10


def test_without_a_time_the_split_follows_the_id(tmp_path):
    few, many = (
        splits_by_id(
            make_job(tmp_path / str(n), {"id": range(n), "label": [0, 1] * (n // 2)}, {"src": [0], "dst": [1]})
        )
        for n in (1000, 4000)
    )
    assert (few == many[:1000]).all()
    assert np.bincount(many)[1:] / 4000 == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
