from pathlib import Path

import numpy as np
import pytest
import shardsage
from safetensors.torch import load_file
from shardsage.sampling.batch import Sampler
from shardsage.store.snapshot import Split
from shardsage.train.loop import Trainer, learning_rate
from shardsage.train.process_group import ProcessGroup
from torch.testing import assert_close

from tests.graphs import (
    make_job,
    model_card,
    model_folder,
    open_task,
    random_tables,
    training_plan,
    vectors,
)

LONGER = {"train.epochs": 30, "train.learning_rate": 0.01, "model.dropout": 0}


RESUMABLE = {"train.batch_size": 4, "train.checkpoint_seconds": 0, "train.objective": "joint"}


def weights(job, overrides=()):
    shardsage.train(job, overrides)
    return load_file(model_folder(job) / "weights.safetensors")


def interrupt(job, overrides, monkeypatch, at_step):
    update = Trainer._update

    def failing(self, step):
        if self.state.position.step == at_step:
            raise KeyboardInterrupt
        return update(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_update", failing)
        with pytest.raises(KeyboardInterrupt):
            shardsage.train(job, overrides)


@pytest.mark.parametrize("objective", ["supervised", "unsupervised", "joint"])
def test_the_same_job_gives_the_same_rows_however_it_is_cut(tmp_path, tables, objective):
    rows = []
    for i, (shards, seed) in enumerate([(3, 0), (3, 0), (8, 0), (3, 1)]):
        job = make_job(tmp_path / str(i), *tables, graph={"shards": shards}, train={"objective": objective})
        shardsage.run(job, {"seed": seed})
        rows.append(vectors(job))
    np.testing.assert_array_equal(rows[0], rows[1])
    np.testing.assert_allclose(rows[0], rows[2], atol=1e-5)
    assert not np.allclose(rows[0], rows[3], atol=0.01)


@pytest.mark.parametrize("workers", [1, 7, 100])
def test_an_epoch_uses_every_seed_once(job, workers):
    plan, store = training_plan(job)
    trainer, steps = Trainer(plan, store.reader()), range(plan.steps_per_epoch)
    shares = [
        trainer.objective.prepare(trainer.reader, ProcessGroup(r, workers), s)
        for s in steps
        for r in range(workers)
    ]
    labelled = open_task(job).examples(Split.TRAIN).table
    expected = np.concatenate([labelled.table.read(part)["node"] for part in store.layout.parts])
    assert sorted(np.concatenate([step.draws[0].seeds for step in shares])) == sorted(expected)


@pytest.mark.parametrize(("damage", "resumed_at"), [(False, 40), (True, 20)])
def test_training_resumes_exactly_from_the_last_whole_checkpoint(
    tmp_path, tables, monkeypatch, damage, resumed_at
):
    undisturbed, job = make_job(tmp_path / "undisturbed", *tables), make_job(tmp_path, *tables)
    interrupt(job, RESUMABLE, monkeypatch, 41)
    if damage:
        newest = max(Path(job["workdir"]).glob("_checkpoints/*/*.safetensors"))
        newest.write_bytes(newest.read_bytes()[:1000])
    assert shardsage.train(job, RESUMABLE)["train"]["resumed_at_step"] == resumed_at
    assert_close(weights(job, RESUMABLE), weights(undisturbed, RESUMABLE), atol=0, rtol=0)
    assert model_card(job).history == model_card(undisturbed).history


def test_an_average_of_the_weights_is_kept_and_resumes_exactly(tmp_path, tables, monkeypatch):
    plain, undisturbed, job = (make_job(tmp_path / name, *tables) for name in ("plain", "undisturbed", "cut"))
    settings = RESUMABLE | {"train.average_weights": True}
    interrupt(job, settings, monkeypatch, 41)
    assert shardsage.train(job, settings)["train"]["resumed_at_step"] == 40
    assert_close(weights(job, settings), weights(undisturbed, settings), atol=0, rtol=0)
    shardsage.train(plain, RESUMABLE)
    ours, theirs = model_card(job).history, model_card(plain).history
    assert [epoch.loss for epoch in ours] == [epoch.loss for epoch in theirs]  # the steps are the same
    assert ours[-1].validation != theirs[-1].validation


def test_penalties_shrink_the_neighbours_weights_most_and_spare_what_the_loss_never_reaches(job, tmp_path):
    job["edges"]["link"] |= {"src_type": "node", "dst_type": "node"}
    job["edges"]["sells"] = job["edges"]["link"] | {"src_type": "shop"}
    job["train"] |= {
        "epochs": 20,
        "learning_rate": 0.02,
        "weight_decay": 0,
        "patience": None,
        "promotion_margin": None,
    }
    plain, held = weights(job), weights(job, {"train.l2": 0.01, "train.neighbor_l2": 10})
    kept = {name: held[name].norm() / own.norm() for name, own in plain.items()}
    assert kept["layers.0.conv.sent.weights.0"] < 0.7 * kept["layers.0.conv.own.weights.0"]
    assert_close(*(own["layers.1.conv.own.weights.1"] for own in (plain, held)))  # the shops' last layer


def test_changed_settings_never_resume_stale_work(job, monkeypatch):
    interrupt(job, RESUMABLE, monkeypatch, 41)
    assert shardsage.train(job, RESUMABLE | {"train.learning_rate": 0.1})["train"]["resumed_at_step"] == 0


def test_an_error_in_the_background_stops_training(job, monkeypatch):
    batch = Sampler.batch
    monkeypatch.setattr(
        Sampler, "batch", lambda self, r, s, step, *_: batch(self, r, s, step) if step < 3 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        shardsage.train(job)


def test_patience_stops_early_and_null_never_does(job):
    impatient = shardsage.train(job, LONGER | {"train.patience": 2})["train"]
    assert impatient["epochs"] == impatient["best_epoch"] + 2 < 30
    assert shardsage.train(job, LONGER | {"train.patience": None})["train"]["epochs"] == 30


def test_the_rate_warms_up_and_decays(job):
    train_config = training_plan(job, {"train.learning_rate": 1, "train.warmup": 0.1})[0].config.train
    rates = [learning_rate(train_config, step, 100) for step in range(100)]
    assert rates[:11] == pytest.approx([*np.arange(1, 11) / 10, 1])
    assert rates[10:] == sorted(rates[10:], reverse=True)
    assert rates[-1] < 0.02


def test_validation_on_a_graph_too_large_for_it_says_what_it_did(job, monkeypatch):
    monkeypatch.setattr("shardsage.nn.card._BATCH_EDGES", 10)
    monkeypatch.setattr("shardsage.tasks.labels.validation.MIN_NODES", 8)
    facts = shardsage.train(job)["train"]["validation"]
    assert (facts["nodes"], facts["exact"]) == (8, False)
    assert facts["of"] > 8


def test_bf16_trains_as_well(tmp_path):
    job = make_job(tmp_path, *random_tables(), train={"precision": "bf16"})
    result = shardsage.run(job, LONGER | {"model.layer_norm": True, "model.dropout": 0.1})
    assert result["train"]["precision"] == "bf16"
    assert result["evaluate"]["test"]["accuracy"] > 0.8
