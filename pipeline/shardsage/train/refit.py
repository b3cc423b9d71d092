"""After validation has chosen the length of training, the model learns the held-out examples too.

The model from before that stays inside the new one's folder. All scores are its, and warm starts begin from it.
"""

import math
from dataclasses import replace
from typing import Any

from shardsage import progress
from shardsage.nn.card import CARD, VALIDATED, Model, ModelCard
from shardsage.sampling.splits import HELD_OUT
from shardsage.tasks.base import Task
from shardsage.train.candidates import Launch, added_up, train_best
from shardsage.train.plan import Plan, configure, plan_training

_LENGTH = 0.5  # of the steps that validation chose, if a fifth was held out
_RATES = ("learning_rate", "id_learning_rate")


def until_validated(task: Task, plan: Plan, launch: Launch) -> tuple[Model, dict[str, Any] | None]:
    """The model that has seen no held-out example, and what `launch` returned, unless it was there already."""
    plan = replace(plan, output=replace(plan.output, folder=f"{plan.output.folder}/{VALIDATED}", card=CARD))
    url = f"{plan.output.folder}/{CARD}"
    seen = None if ModelCard.find_whole(url) else train_best(task, plan, launch)
    return Model(plan.output.folder, ModelCard.read(url)), seen


def fit(task: Task, plan: Plan, launch: Launch) -> dict[str, Any] | None:
    """Returns what `launch` does, over both runs. None if `tune` has left nothing to train."""
    if not task.unsplit(None):
        tuned = f"{plan.output.folder}/{VALIDATED}"
        if not (card := ModelCard.find_whole(f"{tuned}/{CARD}")):
            return train_best(task, plan, launch)
        Model(tuned, card).copy(plan.output.folder, plan.output.card)
        return None
    validated, first = until_validated(task, plan, launch)
    progress.say("Refitting with the held-out edges")
    second = launch(_plan_refit(task, plan, validated))
    return added_up([first, second]) if first else second


def _plan_refit(task: Task, plan: Plan, validated: Model) -> Plan:
    """Training goes on from the validated weights: the less was held out, the shorter and the more gently.

    If those are the spectral start, that takes in all edges, and no step follows.
    """
    card = validated.card
    whole = task.unsplit(validated if card.best_epoch else None)
    assert whole
    config, learned_ids = configure(whole)
    effort = min(1, max(1, whole.count - task.count) / whole.count / (2 * HELD_OUT))
    steps = math.ceil(_LENGTH * effort * min(plan.steps, card.best_epoch * plan.steps_per_epoch))
    rates = {name: getattr(card.train, name) * effort**0.5 for name in _RATES}
    train = card.train.model_copy(update={"epochs": steps, "max_steps": steps, "patience": None, **rates})
    draft = plan.config.model_copy(update={"architecture": config.architecture, "train": train})
    return replace(
        plan,
        config=draft,
        training=plan_training(whole, draft, whole.terms(draft) if steps else []),
        validation=None,
        parent=whole.parent,
        learned_ids=learned_ids,
        output=replace(plan.output, roster=None, checkpoints=f"{plan.output.checkpoints}-refit"),
        validated=card,
    )
