"""Learned id vectors, from their choice to the part files of checkpoints and models."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import shardsage
import torch
from safetensors.torch import load_file
from shardsage import RunError
from shardsage.features import learned_ids
from shardsage.nn import id_files
from shardsage.nn.files import load_ids
from shardsage.nn.tensor_files import save_tensors
from shardsage.train.loop import Trainer

from tests.graphs import (
    make_link_job,
    model_card,
    model_folder,
    node_numbers,
    ratings,
    training_plan,
    vectors,
    write,
)
from tests.runs import assert_rows, flip_a_bit, rows_of
from tests.train.test_loop import interrupt


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(id_files, "_PART_VALUES", 1000)
    return make_link_job(tmp_path, *ratings())


def degrees_and_who_has_a_vector(job, settings):
    plan, store = training_plan(job, settings | {"train.max_steps": 2})
    trainer, reader = Trainer(plan, store.reader()), store.reader()
    trainer.run()
    numbers = np.array([n for name in ("film", "user") for n in node_numbers(store, name).values()])
    has_row = trainer.network.ids.eval()(reader.gather(reader.keys, numbers), 0, None).any(dim=1).numpy()
    return reader.degrees(plan.training.hops[0][0].edges, numbers), has_row


def test_a_large_catalogue_gets_narrower_vectors_and_no_id_goes_without(job, monkeypatch):
    monkeypatch.setattr(learned_ids, "_DEFAULT_VALUES", 1000)
    assert training_plan(job, {"model.dim": None})[0].config.architecture.dim == 32
    degrees, has_row = degrees_and_who_has_a_vector(job, {"model.dim": None})
    np.testing.assert_array_equal(has_row, degrees > 0)


@pytest.mark.parametrize(("sample", "fewest"), [(1000, 10), (40, 10), (15, 1)])
def test_a_limit_keeps_the_ids_with_most_edges(job, monkeypatch, sample, fewest):
    monkeypatch.setattr(learned_ids, "_CUT_SAMPLE", sample)
    degrees, has_row = degrees_and_who_has_a_vector(job, {"model.max_ids": 10})
    assert fewest <= has_row.sum() <= 10
    assert degrees[has_row].min() >= degrees[~has_row].max()


@pytest.mark.parametrize("owners", [1, 2, 3, 4, 7, 300])
def test_any_number_of_owners_splits_the_keys_in_order(job, owners):
    plan, store = training_plan(job)
    reader, chosen = store.reader(), plan.learned_ids.chosen
    shares = (plan.learned_ids.share(reader, owner, owners) for owner in range(owners))
    keys, rows = map(np.concatenate, zip(*shares, strict=True))
    assert len(keys) == len(chosen) and (keys[1:] > keys[:-1]).all()
    np.testing.assert_array_equal(reader.gather(chosen.column("key"), rows), keys)


def test_a_step_updates_only_the_rows_that_it_read(job):
    plan, store = training_plan(job, {"train.batch_size": 2, "train.negatives": 2, "model.fanouts": [1]})
    trainer = Trainer(plan, store.reader())
    table, step = trainer.network.ids, trainer.objective.prepare(trainer.reader, trainer.process_group, 0)
    before = table.vectors.clone()
    trainer._update(step)
    changed = table.keys[(table.vectors != before).any(dim=1)[:-1]].numpy().view(np.uint64)
    assert set() < set(changed) <= set(step.batch.keys)


def test_a_table_that_memory_cannot_hold_is_refused(job, monkeypatch):
    plan, store = training_plan(job)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(RunError, match=r"vectors of \d+ ids need .* lower model\.dim from 16"):
        Trainer(plan, store.reader())


@pytest.mark.parametrize(("damage", "resumed_at"), [(False, 40), (True, 30)])
def test_training_resumes_exactly_with_the_best_epochs_vectors(job, tmp_path, monkeypatch, damage, resumed_at):
    settings = {"train.epochs": 4, "train.checkpoint_seconds": 0, "train.patience": None}
    undisturbed = job | {"workdir": str(tmp_path / "undisturbed")}
    monkeypatch.setattr(Trainer, "_matches", lambda *_: False)  # so the first epoch stays the best
    shardsage.train(undisturbed, settings), interrupt(job, settings, monkeypatch, 42)
    if damage:
        flip_a_bit(max(Path(job["workdir"]).glob("_checkpoints/*/*40-0-*.safetensors")))
    assert shardsage.train(job, settings)["train"]["resumed_at_step"] == resumed_at
    assert model_card(job) == model_card(undisturbed)  # with every loss and checksum
    assert model_card(job).best_epoch == 1 and len(model_card(job).id_parts) > 2
    assert not list(Path(job["workdir"]).glob("_checkpoints/*"))


def test_a_checkpoint_of_version_1_has_its_id_vectors_in_one_file(job, tmp_path, monkeypatch):
    settings = {"train.checkpoint_seconds": 0}
    undisturbed = job | {"workdir": str(tmp_path / "undisturbed")}
    shardsage.train(undisturbed, settings), interrupt(job, settings, monkeypatch, 22)
    path = max(Path(job["workdir"]).glob("_checkpoints/*/*.json"))
    header, file = json.loads(path.read_text()), str(path.with_suffix(".safetensors"))
    parts = [load_file(path.with_name(part["file"])) for part in header["id_parts"]]
    rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    rows |= {name: torch.cat([own, 0 * own[:1]]) for name, own in rows.items() if "keys" not in name}
    checksum = save_tensors(file, load_file(file) | rows)
    path.write_text(json.dumps({"version": 1, "position": header["position"], "checksum": checksum}))
    assert shardsage.train(job, settings)["train"]["resumed_at_step"] == 20
    assert model_card(job) == model_card(undisturbed)


def test_a_reader_maps_only_the_parts_of_its_keys(job):
    shardsage.train(job)
    card = model_card(job)
    for part in card.id_parts[:1] + card.id_parts[2:]:
        (model_folder(job) / part.file).unlink()
    keys = np.array([card.id_parts[1].first_key, card.id_parts[2].first_key - 1], np.uint64)
    assert torch.any(load_ids(str(model_folder(job)), card)(keys), dim=1).tolist() == [True, False]


def test_a_model_serves_a_store_with_other_nodes_and_shards(job, tmp_path):
    films, log = ratings()
    shardsage.train(job), shardsage.embed(job, run_id="a")
    strangers = pa.table({"src": [-1, -2], "dst": ["new", "new"], "split": ["train"] * 2})
    films = {"id": [*films["id"], "new"], "x": [*films["x"], np.ones(4)], "title": [*films["title"], "New"]}
    later = make_link_job(tmp_path / "later", films, log, graph={"shards": 7})
    write(later["edges"]["link"]["path"], pa.concat_tables([pa.table(log), strangers]))
    shardsage.embed(later, run_id="b", model=job["workdir"])
    np.testing.assert_allclose(vectors(later, "user")[2:], vectors(job, "user"), atol=1e-5)
    shardsage.embed(
        later, run_id="c", model=job["workdir"], only=write(tmp_path / "few.parquet", {"id": [-1, 5]})
    )
    full, listed = (rows_of(Path(later["workdir"], "embeddings", run), "user") for run in "bc")
    assert_rows(listed, {user: full[user] for user in (-1, 5)})


def test_a_damaged_part_is_named_by_whoever_needs_it(job):
    shardsage.train(job), shardsage.embed(job, run_id="a")
    flip_a_bit(path := model_folder(job) / model_card(job).id_parts[1].file)
    shardsage.nn.files._ids.cache_clear()
    for command in (shardsage.verify, shardsage.load, lambda job: shardsage.embed(job, run_id="b")):
        with pytest.raises(RunError, match=f"{path} is missing or damaged"):
            command(job)


def test_pruning_a_refitted_model_deletes_the_parts_of_both(job, tmp_path):
    films, log = ratings()
    job = make_link_job(tmp_path, films, {"src": log["src"], "dst": log["dst"]})
    shardsage.train(job)
    first = model_folder(job)
    assert list(first.glob("ids/*")) and list(first.glob("validated/ids/*"))
    shardsage.train(job, {"seed": 1, "train.promotion_margin": None}), shardsage.prune(job, models=True)
    assert not first.exists()
