"""Train: plan, launch the trainers, and make their model the current one if it has earned that."""

from collections.abc import Callable
from typing import Any

from shardsage import progress
from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.nn.card import CARD, Model, ModelCard
from shardsage.storage.records import digest
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store
from shardsage.store.snapshot import Snapshot
from shardsage.train import launch, promotion
from shardsage.train.plan import make_plan, settings_of
from shardsage.train.promotion import Verdict


def _parent(job: Job, snapshot: Snapshot) -> Model | None:
    """The current model, if training is to start from it and can."""
    if not job.train.warm_start or not (current := Model.find(job.workdir)):
        return None
    card = current.card
    try:
        names = card.transforms.names_in(snapshot)
    except JobError:
        return None
    agrees = all(value is None or getattr(card.architecture, name, value) == value for name, value in job.model)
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
    verdict = Verdict.find(workdir.verdict(model.card.id))
    return bool(
        verdict
        and verdict.against == workdir.models.current()
        and not verdict.passes(job.train.promotion_margin)
    )


def train(job: Job, store: Store) -> dict[str, Any]:
    launch.check_fit(store.cluster, job.train.workers)
    if (parent := _parent(job, store.snapshot)) or job.train.warm_start:
        progress.say(
            f"Starting from the model {parent.card.id}" if parent else "No model fits, so starting afresh"
        )
    plan = make_plan(job, store, model_id(job, store.snapshot, parent), parent=parent)
    seen = launch.launch(plan, store.cluster, store.layout, job.train.workers)
    entry = promote(
        job, store.workdir, Model(plan.folder, ModelCard.read(f"{plan.folder}/{CARD}")), lambda: store
    )
    store.workdir.keep_only(store.workdir.checkpoints, ())
    return entry | {
        "examples": seen["examples"],
        "examples_per_second": round(seen["examples"] / max(seen["seconds"], 1e-9), 1),
        "seconds_waiting_for_batches": round(seen["waiting"], 3),
        "remote_bytes": seen["counts"].get("remote_bytes", 0),
        "resumed_at_step": seen["first_step"],
        **{name: seen[name] for name in ("workers", "device", "precision")},
    }


def promote(job: Job, workdir: Workdir, model: Model, store: Callable[[], Store]) -> dict[str, Any]:
    current, verdict = Model.find(workdir.url), None
    if current and promotion.is_rival(job, model, current):
        verdict = Verdict.find(workdir.verdict(model.card.id))
        if not verdict or verdict.against != current.card.id:
            verdict = promotion.judge(job, store(), model, current)
    if verdict and not verdict.passes(job.train.promotion_margin):
        progress.say(
            f"The new model scores {verdict.metric} {verdict.score:.4f} where the current one scores "
            f"{verdict.score_to_match:.4f}, so CURRENT stays. --set train.promotion_margin=null would move it"
        )
    elif workdir.models.current() != model.card.id:
        workdir.models.point_at(model.card.id)
    return summary(workdir, model.card) | (
        {"verdict": verdict.model_dump(exclude={"version"})} if verdict else {}
    )


def summary(workdir: Workdir, card: ModelCard) -> dict[str, Any]:
    return {
        "model": card.id,
        "path": workdir.models.entry(card.id),
        "current": workdir.models.current() == card.id,
        "parent": card.parent,
        "objective": card.train.objective,
        "epochs": len(card.history),
        "best_epoch": card.best_epoch,
        "loss": card.history[-1].loss,
        "validation": card.validation,
        "examples": 0,
        "examples_per_second": 0.0,
    }
