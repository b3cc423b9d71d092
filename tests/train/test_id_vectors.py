import numpy as np
import pytest
from shardsage.train.loop import Trainer

from tests.graphs import (
    make_link_job,
    node_numbers,
    ratings,
    training_plan,
)


@pytest.fixture
def job(tmp_path):
    return make_link_job(tmp_path, *ratings())


def test_the_id_table_is_bounded_and_gives_strangers_zero(job):
    plan, store = training_plan(job, {"model.max_ids": 20})
    trainer, reader = Trainer(plan, store.reader()), store.reader()
    trainer.run()
    numbers = np.array([n for name in ("film", "user") for n in node_numbers(store, name).values()])
    has_row = trainer.network.ids.eval()(reader.gather(reader.keys, numbers), 0, None).any(dim=1).numpy()
    degrees = reader.degrees(plan.training.hops[0][0].edges, numbers)
    assert has_row.sum() == 20
    assert degrees[has_row].min() >= degrees[~has_row].max()


def test_a_step_updates_only_the_rows_that_it_read(job):
    plan, store = training_plan(job, {"train.batch_size": 2, "train.negatives": 2, "model.fanouts": [1]})
    trainer = Trainer(plan, store.reader())
    table, step = trainer.network.ids, trainer.objective.prepare(trainer.reader, trainer.process_group, 0)
    before = table.vectors.clone()
    trainer.backward(step), trainer._update(step)
    changed = table.keys[(table.vectors != before).any(dim=1)[:-1]].numpy().view(np.uint64)
    assert set() < set(changed) <= set(step.batch.keys)
