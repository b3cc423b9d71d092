"""A small job trains a few candidates in turn, and keeps the one that validates best."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from shardsage import progress
from shardsage.job.grid import Candidate, with_defaults
from shardsage.nn.card import CARD, Model, ModelCard
from shardsage.tasks.base import Task
from shardsage.train.plan import Plan, make_plan, merits

Seen = dict[str, Any]  # a Throughput
Launch = Callable[[Plan], Seen]

_SUMMED = ("examples", "seconds", "waiting")


def train_best(task: Task, plan: Plan, launch: Launch) -> Seen:
    """Leaves the model that `plan` names. Each candidate lies among the checkpoints, so a rerun goes on."""
    options = [_inherited(task.parent.card)] if task.parent else task.candidates()
    candidates = list({str(own): own for own in (with_defaults(task.job, s) for s in options)}.values())
    if len(candidates) == 1:
        return launch(_plan_for(candidates[0], task, plan))
    best: Model | None = None
    seen = []
    for index, candidate in enumerate(candidates):
        folder = f"{plan.output.checkpoints}/{index}"
        if candidate is candidates[-1] or not ModelCard.find_whole(f"{folder}/{CARD}"):
            progress.say(f"Trying {str(candidate) or 'the defaults'} ({index + 1} of {len(candidates)})")
            output = replace(plan.output, folder=folder, checkpoints=folder, card=CARD)
            rival = _best_so_far(best.card) if best else ()
            seen.append(launch(replace(_plan_for(candidate, task, plan), output=output, rival=rival)))
        model = Model(folder, ModelCard.read(f"{folder}/{CARD}"))
        best = max(filter(None, (best, model)), key=lambda own: _best_so_far(own.card)[-1])
    assert best
    plan.output.guard()
    best.copy(plan.output.folder, plan.output.card)
    return added_up(seen)


def added_up(seen: list[Seen]) -> Seen:
    return seen[0] | {name: sum(own[name] for own in seen) for name in _SUMMED}


def _inherited(parent: ModelCard) -> dict[str, Any]:
    """A warm start has its parent's layers already."""
    return {key: value for key, value in parent.chosen.items() if key.startswith("train.")}


def _plan_for(candidate: Candidate, task: Task, plan: Plan) -> Plan:
    """Under the name of the job's own model."""
    if not candidate.settings:
        return plan
    own = make_plan(
        type(task)(candidate.job, task.store, parent=task.parent), plan.config.id, plan.config.run_id
    )
    named = {"settings": plan.config.settings, "chosen": candidate.settings}
    return replace(own, config=own.config.model_copy(update=named), output=plan.output)


def _best_so_far(card: ModelCard) -> tuple[list[float], ...]:
    return tuple(accumulate(map(merits, card.history), max))
