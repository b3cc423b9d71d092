"""Train: plan, launch the trainers, and make their model the current one."""

from typing import Any

from shardsage import storage
from shardsage.derive.store import Store
from shardsage.graph.snapshot import Snapshot
from shardsage.job import Job
from shardsage.model.card import CARD, ModelCard
from shardsage.records import digest
from shardsage.train import launch
from shardsage.train.plan import make_plan
from shardsage.workdir import Workdir


def model_id(job: Job, snapshot: Snapshot) -> str:
    """A digest of all that the weights depend on, so a checkpoint never resumes into another job."""
    train = job.train.model_dump(exclude={"workers", "checkpoint_seconds"})
    tasks = {name: table.task for name, table in job.nodes.items()}
    return digest(snapshot.manifest.id, job.seed, job.model, train, tasks)


def trained(job: Job, snapshot: Snapshot) -> ModelCard | None:
    return ModelCard.find(f"{Workdir(job.workdir).models.entry(model_id(job, snapshot))}/{CARD}")


def train(job: Job, store: Store) -> dict[str, Any]:
    launch.check_fit(store.cluster, job.train.workers)
    plan = make_plan(job, store, model_id(job, store.snapshot))
    seen = launch.launch(plan, store.cluster, store.layout, job.train.workers)
    card = ModelCard.read(f"{plan.folder}/{CARD}")
    store.workdir.models.point_at(card.id)
    storage.remove(store.workdir.checkpoints)
    return summary(store.workdir, card) | {
        "examples": seen["examples"],
        "examples_per_second": round(seen["examples"] / max(seen["seconds"], 1e-9), 1),
        "seconds_waiting_for_batches": round(seen["waiting"], 3),
        "resumed_at_step": seen["first_step"],
        "workers": seen["workers"],
        "device": seen["device"],
        "remote_bytes": seen["counts"].get("remote_bytes", 0),
        "precision": seen["precision"],
    }


def summary(workdir: Workdir, card: ModelCard) -> dict[str, Any]:
    return {
        "model": card.id,
        "path": workdir.models.entry(card.id),
        "objective": card.recipe.objective,
        "epochs": len(card.history),
        "best_epoch": card.best_epoch,
        "loss": card.history[-1].loss,
        "validation": card.validation,
        "examples": 0,
        "examples_per_second": 0.0,
    }
