"""Whether a model that was retrained on changed data may take the current one's place."""

from functools import partial
from typing import Literal

from shardsage import progress
from shardsage.errors import JobError
from shardsage.job import Job
from shardsage.nn.card import Model
from shardsage.storage.records import Record
from shardsage.store.cache import Store
from shardsage.store.reader import Reader
from shardsage.tasks.metrics import merit
from shardsage.train.plan import Plan, make_plan


class Verdict(Record):
    """Both models' scores on the same held-out data."""

    version: Literal[1] = 1
    against: str
    """The model that was current."""
    metric: str
    score: float
    score_to_match: float

    def passes(self, margin: float | None) -> bool:
        allowed = float("inf") if margin is None else margin * abs(self.score_to_match)
        return merit(self.metric, self.score) >= merit(self.metric, self.score_to_match) - allowed


def is_rival(job: Job, new: Model, current: Model | None) -> bool:
    """Changed settings are the user's decision, and need no verdict."""
    if not current or job.train.promotion_margin is None:
        return False
    return new.card.settings == current.card.settings and new.card.graph != current.card.graph


def judge(job: Job, store: Store, new: Model, current: Model) -> Verdict | None:
    """None if the current model cannot read tonight's data."""
    try:
        current.card.transforms.names_in(store.snapshot)
        work = [(model, make_plan(job, store, model.card.id, given=model.card)) for model in (new, current)]
    except JobError as error:
        progress.say(
            f"The current model cannot be scored on this data, so the new one takes its place: {error}"
        )
        return None
    (metric, score), (their_metric, theirs) = store.cluster.map(
        "scoring", partial(_score, store.reader()), work
    )
    if metric != their_metric:
        return None
    verdict = Verdict(against=current.card.id, metric=metric, score=score, score_to_match=theirs)
    verdict.write(store.workdir.verdict(new.card.id))
    return verdict


def _score(reader: Reader, work: tuple[Model, Plan]) -> tuple[str, float]:
    from shardsage.train.validation import score_model

    return score_model(*work, reader)
