"""Tune: train several jobs as far as validation, and rank them. No model becomes current."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardsage import progress, storage
from shardsage.errors import JobError
from shardsage.job.grid import Candidate
from shardsage.nn.card import VALIDATED, Model
from shardsage.storage.workdir import Workdir
from shardsage.store.cache import Store
from shardsage.store.snapshot import Snapshot, Split
from shardsage.tasks.registry import task_to_train
from shardsage.tasks.scoring import merit
from shardsage.train import launch
from shardsage.train.plan import make_plan
from shardsage.train.refit import until_validated
from shardsage.train.stage import model_id

_COVERAGE = ("nodes", "of", "exact")


@dataclass
class Tuning:
    """The results so far."""

    scored: list[dict[str, Any]] = field(default_factory=list)
    failed: list[dict[str, Any]] = field(default_factory=list)
    _first: tuple[Candidate, str] | None = None  # with the hash of its roster

    def take_finished(
        self, candidates: list[Candidate], workdir: Workdir, snapshot: Snapshot
    ) -> list[Candidate]:
        """Returns those that no earlier command has trained."""
        left = []
        for candidate in candidates:
            folder = workdir.models.entry(model_id(candidate.job, snapshot))
            model = Model.find(f"{folder}/{VALIDATED}") or Model.find(folder)
            if model and model.card.splits:
                self._check_rows(candidate, model.card.splits.roster if model.card.validation else None)
                self._note(candidate, model, trained=False)
            else:
                left.append(candidate)
        return left

    def train(self, candidates: list[Candidate], store: Store, run_id: str | None) -> None:
        for candidate in candidates:
            task = task_to_train(candidate.job, store)
            roster = task.roster if task.count and task.validation(Split.VAL, []) else None
            self._check_rows(candidate, storage.hash_of(roster.to_bytes()) if roster else None)
        for number, candidate in enumerate(candidates, 1):
            progress.say(f"Candidate {number} of {len(candidates)}: {candidate}")
            job = candidate.job
            run = partial(launch.launch, store=store, workers=job.train.workers)
            try:
                task = task_to_train(job, store)
                plan = make_plan(task, model_id(job, store.snapshot), run_id)
                model, _ = until_validated(task, plan, run)
            except JobError as error:  # such as a rate at which the loss diverges
                progress.say(str(error))
                self.failed.append(_described(candidate) | {"error": str(error)})
            else:
                store.workdir.clear(plan.output.checkpoints)
                self._note(candidate, model, trained=True)

    def _check_rows(self, candidate: Candidate, roster: str | None) -> None:
        if not roster:
            raise JobError(
                f"With {candidate} there are no validation rows to rank by. Give some labels the split val or, "
                "in a job without labels, hold out edges with --set train.objective=link."
            )
        first, theirs = self._first = self._first or (candidate, roster)
        if roster != theirs:
            raise JobError(
                f"{candidate} is validated on other rows than {first}, so their scores cannot be compared. "
                "Try no keys that change the split or the objective."
            )

    def _note(self, candidate: Candidate, model: Model, *, trained: bool) -> None:
        card = model.card
        facts = {"model": card.id, "path": model.folder, "trained": trained, "validation": card.validation}
        self.scored.append(
            _described(candidate) | facts | {"epochs": len(card.history), "best_epoch": card.best_epoch}
        )

    def ranking(self) -> dict[str, Any]:
        """By the metrics that choose an epoch, in their order."""
        if not self.scored:
            raise JobError(f"No candidate could be trained. {self.failed[0]['error']}")
        each = [[name for name in own["validation"] if name not in _COVERAGE] for own in self.scored]
        if not (metrics := [name for name in each[0] if all(name in names for names in each)]):
            raise JobError("The candidates share no validation metric, so they cannot be ranked.")
        ranked = sorted(
            self.scored,
            key=lambda own: ([-merit(name, own["validation"][name]) for name in metrics], own["set"]),
        )
        ranked = [own | {"score": own["validation"][metrics[0]]} for own in ranked]
        return {
            "metrics": metrics,
            "best": ranked[0]["settings"],
            "candidates": ranked,
            "failed": self.failed,
        }


def _described(candidate: Candidate) -> dict[str, Any]:
    return {"settings": candidate.settings, "set": candidate.assignments}
