"""A small job tries a few settings, and validation chooses."""

from pathlib import Path

import numpy as np
import pytest
import shardsage
from shardsage.train.loop import Trainer
from torch.testing import assert_close

from tests.graphs import make_job, model_card, open_task, vectors, write
from tests.train.test_loop import weights

COUNT = 800
AMOUNTS = np.exp(3 * np.random.default_rng(0).normal(size=COUNT))
BANDS = np.argsort(np.argsort(AMOUNTS)) // 100 % 2


def banded(folder, val=200):
    """The label alternates with each eighth of a heavy-tailed amount."""
    split = np.repeat(["val", "test", "train"], [val, 100, COUNT - 100 - val])
    nodes = {"id": np.arange(COUNT), "x": AMOUNTS, "label": BANDS, "split": split}
    job = make_job(folder, nodes, {"src": [0], "dst": [1]})
    return job | {"train": {"precision": "fp32", "learning_rate": 0.03}}


def candidates_of(job, settings=()):
    return open_task(job, settings).candidates()


def test_the_winner_is_published_and_a_rerun_goes_on_from_the_unfinished_candidate(tmp_path, monkeypatch):
    undisturbed, job, lengths = banded(tmp_path / "a"), banded(tmp_path / "b"), []
    write_model = Trainer._write_model

    def counted(trainer):
        lengths.append(trainer.state.position.step / trainer.plan.steps)
        write_model(trainer) if len(lengths) != 5 else 1 / 0

    monkeypatch.setattr(Trainer, "_write_model", counted)
    result = shardsage.run(undisturbed)
    assert result["train"]["chosen"]["model.quantiles"] == 24
    assert result["evaluate"]["test"]["roc_auc"] > 0.95
    assert lengths[2] < 0.4  # the one without quantiles stopped early
    assert not any(Path(undisturbed["workdir"]).glob("_checkpoints/*"))
    served = shardsage.load(undisturbed).embed({"x": AMOUNTS[5]})
    np.testing.assert_allclose(served, vectors(undisturbed)[5], atol=1e-4)

    with pytest.raises(ZeroDivisionError):
        shardsage.train(job)
    shardsage.train(job)
    assert len(lengths) == 7
    assert_close(weights(job), weights(undisturbed), atol=0, rtol=0)
    assert shardsage.train(job)["train"]["examples"] == 0


def test_a_key_that_the_job_names_is_never_varied(tmp_path):
    shardsage.train(job := banded(tmp_path), {"model.quantiles": 0, "model.typed": False, "model.dropout": 0})
    architecture = model_card(job).architecture
    assert (architecture.quantiles, architecture.typed, architecture.dropout) == (0, False, 0)


@pytest.mark.parametrize(
    ("val", "settings"), [(199, {}), (200, {"train.epochs": 3}), (200, {"model.aggregator": "mean"})]
)
def test_nothing_is_tried_with_few_validation_rows_or_a_named_length_or_layer(tmp_path, val, settings):
    assert candidates_of(banded(tmp_path, val), settings) == [{}]


def test_a_third_hop_is_tried_where_it_reaches_more_features(tmp_path):
    job, path = (
        banded(tmp_path),
        write(tmp_path / "chain.parquet", {"id": [0], "src": [0], "dst": [0], "x": [1]}),
    )
    ends = {"a": "node", "b": "a", "c": "b"}
    job["edges"] = {end: {"path": path, "src_type": end, "dst_type": near} for end, near in ends.items()}
    assert not any("model.fanouts" in own for own in candidates_of(job))
    job["nodes"]["c"] = {"path": path, "features": ["x"]}
    assert len(candidates_of(job)[-1]["model.fanouts"]) == 3
