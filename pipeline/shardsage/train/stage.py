"""Train: plan, launch the trainers, and make their model the current one if it has earned that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.features.sentences import reads_text_as
from shardsage.job import Job
from shardsage.nn.card import CARD, VALIDATED, Model, ModelCard
from shardsage.publish.run_ids import is_backfill
from shardsage.storage.records import digest
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store
from shardsage.store.snapshot import Snapshot
from shardsage.tasks.registry import task_to_train
from shardsage.train import launch, promotion
from shardsage.train.plan import make_plan, settings_of
from shardsage.train.promotion import Verdict
from shardsage.train.refit import fit

_DRAFT = "unfinished.json"
_OVERRIDE = "--set train.promotion_margin=null"


@dataclass(frozen=True)
class Night:
    """When a command trains."""

    run_id: str | None
    latest: str | None  # as it began: a run that is published while it trains does not make it a backfill


def _parent(job: Job, snapshot: Snapshot) -> Model | None:
    """The current model, if training is to start from it and can."""
    if not job.train.warm_start or not (current := Model.find(job.workdir)):
        return None
    if not (card := current.card).best_epoch:  # a spectral start is better computed from today's edges
        return None
    try:
        names = card.transforms.names_in(snapshot)
    except JobError:
        return None
    named = job.model.model_dump(exclude_none=True, exclude={"backend"}) | {"layer": job.model.layer}
    agrees = all(getattr(card.architecture, name, value) == value for name, value in named.items())
    agrees &= reads_text_as(job, card)
    agrees &= bool(card.transforms.edges) >= job.has_edge_features
    agrees &= not card.labels or any(labels.dated for labels in card.labels) == job.has_dated_questions
    return (
        current
        if agrees and card.train.objective == job.objective and set(names) == set(card.transforms.types)
        else None
    )


def model_id(job: Job, snapshot: Snapshot, parent: Model | None = None) -> str:
    """A digest of all that the weights depend on, so a checkpoint never resumes into another job."""
    return digest(snapshot.manifest.id, settings_of(job, snapshot), parent and parent.card.id)


def trained(job: Job, snapshot: Snapshot) -> Model | None:
    """A model of this graph and these settings, whatever it started from."""
    current = Model.find(job.workdir)
    if current and (current.card.graph, current.card.settings) == (
        snapshot.manifest.id,
        settings_of(job, snapshot),
    ):
        return current
    return Model.find(Workdir(job.workdir).models.entry(model_id(job, snapshot, _parent(job, snapshot))))


def is_settled(job: Job, snapshot: Snapshot) -> bool:
    """Whether `train` would neither train nor move CURRENT."""
    workdir = Workdir(job.workdir)
    if not (model := trained(job, snapshot)) or model.card.id == workdir.models.current():
        return bool(model)
    verdict = Verdict.find_whole(workdir.verdict(model.card.id))
    return bool(
        verdict
        and verdict.against == workdir.models.current()
        and not verdict.passes(job.train.promotion_margin)
    )


def train(job: Job, store: Store, night: Night, finished: Callable[[Model], ModelCard]) -> dict[str, Any]:
    """`finished` may still change the new model's weights. The card that it returns completes the model."""
    launch.check_fit(store.executor, job.train.workers)
    if (parent := _parent(job, store.snapshot)) or job.train.warm_start:
        progress.say(
            f"Starting from the model {parent.card.id}" if parent else "No model fits, so starting afresh"
        )
    task = task_to_train(job, store, parent)
    plan = make_plan(task, model_id(job, store.snapshot, parent), night.run_id)
    run = partial(launch.launch, store=store, workers=job.train.workers)
    seen, folder = fit(task, replace(plan, output=replace(plan.output, card=_DRAFT)), run), plan.output.folder
    card = finished(Model(folder, ModelCard.read(f"{folder}/{_DRAFT}")))
    plan.output.guard()
    card.write(f"{folder}/{CARD}")
    storage.remove(f"{folder}/{_DRAFT}")
    entry = promote(job, store.workdir, Model(folder, card), night, lambda: store)
    store.workdir.keep_only(store.workdir.checkpoints, ())
    if not seen:  # the model is a copy of one that `tune` made
        tuned = Model(f"{folder}/{VALIDATED}", card)
        store.workdir.delete([f"{tuned.folder}/{name}" for name in reversed(tuned.files)], folder)
        return entry
    return entry | {
        "examples": seen["examples"],
        "examples_per_second": round(seen["examples"] / max(seen["seconds"], 1e-9), 1),
        "seconds_waiting_for_batches": round(seen["waiting"], 3),
        "remote_bytes": seen["counts"].get("remote_bytes", 0),
        "resumed_at_step": seen["first_step"],
        **{name: seen[name] for name in ("workers", "device", "precision")},
    }


def promote(
    job: Job, workdir: Workdir, model: Model, night: Night, store: Callable[[], Store]
) -> dict[str, Any]:
    """Make the model CURRENT, unless it is a backfill's or clearly worse. The entry's `reason` says which."""
    current = Model.find(workdir.url)
    why: dict[str, Any] = {}
    if current and current.card.id == model.card.id:
        return summary(workdir, model.card)
    newer = (night.latest, current.card.run_id if current else None)
    if later := next((other for other in newer if is_backfill(night.run_id, other)), None):
        why = {"reason": f"It was trained for {night.run_id}, a backfill before {later}"}
    elif current and (verdict := _verdict(job, workdir, model, current, store)):
        why = {"verdict": verdict.model_dump(exclude={"version"})}
        if not verdict.passes(job.train.promotion_margin):
            why["reason"] = (
                f"It scores {verdict.metric} {verdict.score:.4g} where the current one scores "
                f"{verdict.score_to_match:.4g}. {_OVERRIDE} would promote it all the same"
            )
    if "reason" in why:
        progress.say(f"The new model does not become CURRENT. {why['reason']}")
    else:
        workdir.models.point_at(model.card.id)
    return summary(workdir, model.card) | why


def _verdict(
    job: Job, workdir: Workdir, new: Model, current: Model, store: Callable[[], Store]
) -> Verdict | None:
    if job.train.promotion_margin is None:
        return None
    verdict = Verdict.find_whole(workdir.verdict(new.card.id))
    if verdict and verdict.against == current.card.id:
        return verdict
    if verdict := promotion.judge(job, store(), new, current):
        verdict.write(workdir.verdict(new.card.id))
    return verdict


def model_to_publish(workdir: Workdir, entry: dict[str, Any], run_id: str | None) -> str | None:
    """For `run`, after training: the folder of the model that embeds, if that is not CURRENT.

    A model that was retrained and turned down leaves the night to CURRENT. If the two differ in their
    settings, though, CURRENT's vectors are not what the command asked for.
    """
    if entry["current"]:
        return None
    if is_backfill(run_id, workdir.runs.current()):
        return str(entry["path"])
    own, current = Model.find(entry["path"]), Model.find(workdir.url)
    if own and current and own.card.settings != current.card.settings:
        raise JobError(
            f"Nothing was published: the model of these settings, {own.card.id}, did not replace the current "
            f"one, {current.card.id}, which has other settings. {entry['reason']}."
        )
    return None


def summary(workdir: Workdir, card: ModelCard) -> dict[str, Any]:
    return {
        "model": card.id,
        "path": workdir.models.entry(card.id),
        "current": workdir.models.current() == card.id,
        "parent": card.parent,
        "objective": card.train.objective,
        "chosen": card.chosen,
        "epochs": len(card.history),
        "best_epoch": card.best_epoch,
        "refit_steps": card.refit_steps,
        "loss": card.history[-1].loss if card.history else None,
        "validation": card.validation,
        "examples": 0,
        "examples_per_second": 0.0,
    }
