"""Deleting what killed jobs left, old runs, and unused models."""

from typing import Any

from shardsage import progress, storage
from shardsage.features.sentences import Sentences, text_encoders
from shardsage.nn.card import CARD, VALIDATED, Model, ModelCard
from shardsage.publish.folders import Folder
from shardsage.publish.latest import history
from shardsage.publish.manifest import RunManifest
from shardsage.publish.run_ids import date_in
from shardsage.storage.workdir import Workdir


def prune(workdir: Workdir, keep: int | None, *, models: bool) -> dict[str, Any]:
    workdir.lease.take("publish")
    if models:
        workdir.lease.take("train")  # or a model that is about to become CURRENT would look unused
        RunManifest.latest(workdir)  # raises if it is damaged, and so its model unknown
    entry = prune_runs(workdir, keep)
    with workdir.lease.holding("store"):
        workdir.keep_only(workdir.graphs.url, [workdir.graphs.current()])
    if not workdir.lease.others():
        workdir.keep_only(workdir.scratch, ())
    return entry | {"models": _prune_models(workdir) + _prune_tuning(workdir) if models else []}


def prune_runs(workdir: Workdir, keep: int | None) -> dict[str, Any]:
    """The newest `keep` stay, and the last `keep` that readers were sent to, which differ after a rollback."""
    runs, held = sorted(RunManifest.all(workdir), key=_age, reverse=True), history(workdir)[:keep]
    old = [
        run.run
        for partial in (False, True)
        for run in [r for r in runs if r.partial == partial][keep or len(runs) :]
        if run.run not in (*held, workdir.runs.current())
    ]
    others = [Folder.of_run(workdir, name) for name in sorted({*workdir.runs.names()} - {r.run for r in runs})]
    unreadable = [folder.run for folder in others if storage.exists(folder.manifest)]
    unfinished = [f.run for f in others if f.run not in unreadable and storage.exists(f.marker)]
    for name in unreadable:
        progress.say(f"{workdir.runs.entry(name)} stays: its manifest is damaged, or is another run's")
    for name in (*unfinished, *old):
        Folder.of_run(workdir, name).delete()
    kept = [run for run in runs if run.run not in old]
    workdir.keep_only(workdir.fingerprints, {run.inputs for run in kept})
    return {"runs": old, "unfinished": unfinished, "unreadable": unreadable, "kept": [run.run for run in kept]}


def _age(run: RunManifest) -> tuple[str, str]:
    """A backfill is as old as its date, so it pushes out no later run."""
    return date_in(run.run) or date_in(run.created), run.created


def _folders(workdir: Workdir, model: str) -> tuple[str, str]:
    """`tune` leaves models that `train` has not completed yet."""
    return workdir.models.entry(model), f"{workdir.models.entry(model)}/{VALIDATED}"


def _prune_tuning(workdir: Workdir) -> list[str]:
    """`tune` holds the role `train` of the job's workdir while it works in these."""
    deleted = []
    for name in storage.children(workdir.tuning):
        inner = Workdir(f"{workdir.tuning}/{name}", workdir.lease)
        deleted += _prune_models(inner)
        for folder in (inner.graphs.url, inner.cache, inner.scratch, inner.checkpoints):
            inner.keep_only(folder, ())
        inner.delete([inner.graphs.entry(inner.graphs.pointer)], workdir.url)
    return deleted


def _prune_models(workdir: Workdir) -> list[str]:
    models, deleted = workdir.models, []
    used = {models.current(), *(run.model for run in RunManifest.all(workdir))}
    for name in (name for name in models.names() if name not in used):
        for folder in _folders(workdir, name):
            card = ModelCard.find_whole(f"{folder}/{CARD}")
            if card and card.id == name:  # and not a user's copy of one
                for file in reversed(Model(folder, card).files):  # the card first: no half model is found
                    workdir.delete([f"{folder}/{file}"], models.url)
                workdir.delete([workdir.verdict(name)], workdir.url)
                deleted.append(name)
    cards = (
        ModelCard.find_whole(f"{own}/{CARD}") for name in models.names() for own in _folders(workdir, name)
    )
    encoders = (own for card in cards for own in text_encoders(card) if isinstance(own, Sentences))
    workdir.keep_only(workdir.text, {encoder.checksum for encoder in encoders})
    return list(dict.fromkeys(deleted))
