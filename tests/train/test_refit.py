"""The published model learns shardsage's held-out edges too, and nothing scores it on them."""

import numpy as np
import pytest
import shardsage
from shardsage.nn.card import Model
from shardsage.train.loop import Trainer
from torch.testing import assert_close

from tests.graphs import make_link_job, model_card, model_folder, ratings, vectors
from tests.train.test_loop import weights

SETTINGS = {"train.epochs": 6, "train.learning_rate": 0.01, "model.dim": 32}


def noise(folder, *, timed, seed=0):
    """Random edges cannot be predicted, unless they were learned."""
    src, dst = np.random.default_rng(seed).integers(400, size=(2, 2000))
    log = {"src": src, "dst": dst} | ({"timestamp": np.arange(2000)} if timed else {})
    return make_link_job(folder, {"id": range(400), "title": ["a film"] * 400}, log)


def test_items_that_only_held_out_edges_reach_get_vectors_of_their_own(tmp_path):
    films, log = ratings()
    order = np.argsort(log["dst"] >= "0055", kind="stable")
    job = make_link_job(
        tmp_path, films, {"src": log["src"][order], "dst": log["dst"][order], "timestamp": range(1200)}
    )
    assert shardsage.train(job)["train"]["refit_steps"] > 0
    model = Model.find(job["workdir"])
    assert model.validated.card.architecture.id_rows < model.card.architecture.id_rows == 60
    assert model.card.validation == model.validated.card.validation


def test_edges_that_the_user_marked_are_never_learned(tmp_path):
    films, log = ratings()
    assert shardsage.train(make_link_job(tmp_path / "marked", films, log))["train"]["refit_steps"] is None
    log["split"] = np.where(log["split"] == "val", "train", log["split"])
    without = {name: column[log["split"] != "test"] for name, column in log.items()}
    jobs = make_link_job(tmp_path / "a", films, log), make_link_job(tmp_path / "b", films, without)
    assert shardsage.run(jobs[0])["evaluate"]["method"] == "published"
    shardsage.run(jobs[1])
    assert model_card(jobs[0]).refit_steps > 0
    np.testing.assert_array_equal(*(vectors(job, "user") for job in jobs))


@pytest.mark.parametrize("timed", [False, True])
def test_neither_evaluation_nor_the_gate_nor_a_warm_start_scores_what_was_refitted(tmp_path, timed):
    job, chance = noise(tmp_path, timed=timed), 20 / 400
    assert shardsage.run(job, SETTINGS)["evaluate"]["test"]["recall@20"] < 2 * chance
    entry = shardsage.train(job, SETTINGS | {"train.warm_start": True, "train.epochs": 1})["train"]
    assert entry["parent"]
    assert max(entry["verdict"]["score_to_match"], entry["validation"]["recall@20"]) < 2 * chance


def test_a_refit_resumes_exactly_and_does_not_train_the_first_model_again(tmp_path, monkeypatch):
    settings = SETTINGS | {"train.checkpoint_seconds": 0, "train.epochs": 1, "train.batch_size": 16}
    undisturbed, job = noise(tmp_path / "a", timed=True), noise(tmp_path / "b", timed=True)
    write = Trainer._write_model
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_write_model", lambda self: 1 / 0 if self.plan.validated else write(self))
        with pytest.raises(ZeroDivisionError):
            shardsage.train(job, settings)
    entry = shardsage.train(job, settings)["train"]
    assert entry["resumed_at_step"] == entry["refit_steps"] // 20 * 20 > 0
    assert entry["examples"] <= 20 * 16
    assert_close(weights(job, settings), weights(undisturbed, settings), atol=0, rtol=0)


def test_pruning_deletes_both_models(tmp_path):
    shardsage.train(job := noise(tmp_path, timed=False))
    first = model_folder(job)
    shardsage.train(job, {"seed": 1, "train.promotion_margin": None})
    assert shardsage.prune(job, models=True)["prune"]["models"] == [first.name]
    assert not first.exists()
