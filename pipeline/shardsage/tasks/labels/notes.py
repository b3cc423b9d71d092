"""What a reader of a label's scores might miss, each with its likeliest cause."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardsage.store.snapshot import Split
from shardsage.tasks.labels.outcome import Outcome
from shardsage.tasks.labels.subtask import Subtask
from shardsage.tasks.scoring import cut_short, is_clear, merit, shortfall

if TYPE_CHECKING:
    from shardsage.tasks.labels.task import LabelTask

_NEAR_CHANCE = 0.55  # as ROC AUC
_OWN_COLUMNS, _LINEAR = ("features_only", "trees"), ("features_only", "neighbor_means")  # of the baselines


def notes_on(
    task: "LabelTask", subtask: Subtask, scores: dict[str, Any], own: Outcome, baselines: dict[str, Outcome]
) -> Iterator[str]:
    assert task.model
    split, main, noun = list(own.scores)[-1], subtask.metrics.main, subtask.questions.noun
    if subtask.questions.is_dated and not (scores["method"] == "head" and subtask.labels.dated):
        yield "The scores may be too high: these embeddings have seen what came after each question's time."
    lost = shortfall(scores, split, main) if main in scores[split] else None
    if not lost and own.exceptions is None:
        return
    winners = [name for name, b in baselines.items() if is_clear(merit(main, 1) * (b.folds - own.folds))]
    if max(found.roc_auc for found in (own, *baselines.values())) < _NEAR_CHANCE:
        cause = "neither the features nor the graph tell much about the label: both rank it near chance"
    elif scores["method"] == "probe":
        cause = "the model was trained without these labels; train.objective: supervised uses them"
    else:
        cause = cut_short(task.model.card, task.count) or _graph_cause(subtask, winners)
    if own.exceptions is not None:
        but = f" but {own.exceptions:,}" if own.exceptions else ""
        why = (own.roc_auc >= _NEAR_CHANCE and _imbalance(subtask, own.roc_auc)) or cause
        yield f"Every {split} {noun}{but} gets the same prediction, most likely because {why}."
    if lost and winners:
        yield f"{lost[1]}, most likely because {cause}."
    elif lost:
        yield f"{lost[1]}, by no more than the noise of {scores[split]['nodes']:,} {noun}s."


def _imbalance(subtask: Subtask, roc_auc: float) -> str | None:
    """Why a model that ranks well may still give one answer, if the training labels show it."""
    labels, top = subtask.labels, float(subtask.shares.max(initial=0))
    if labels.task == "multilabel":
        return f"the commonest label is on {top:.1%} of the training {subtask.questions.noun}s" if top else None
    if top <= 0.5:
        return None
    advice = f"; rank by `probability`, whose ROC AUC is {roc_auc:.2f}" if labels.is_binary else ""
    return f"{top:.1%} of the training labels are {labels.values[int(subtask.shares.argmax())]!r}{advice}"


def _graph_cause(subtask: Subtask, winners: list[str]) -> str:
    """`winners` are the baselines that are better by more than noise."""
    labels, count = subtask.labels, len(subtask.examples(Split.TRAIN))
    if not count:
        return "these tables have no training labels, and the model learned from others"
    if winners and set(winners).isdisjoint(_LINEAR):
        return (
            f"the label turns on thresholds, which trees find in {count:,} training labels and a network blurs"
        )
    if winners and set(winners).isdisjoint(_OWN_COLUMNS):
        return f"{count:,} training labels are too few to learn more than the neighbours' means and counts tell"
    is_plain = (
        labels.task == "classes" and labels.reads_embedding_alone and len(subtask.store.layout.types) == 1
    )
    if is_plain and not subtask.is_homophilous():
        return "neighbours share their class little more often than random nodes do, so the edges add noise"
    return f"{count:,} training labels are too few to learn more from the graph than the features tell"
