"""What a task's scores have in common: in validation, and on the published rows beside baselines."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from shardsage.nn.card import ModelCard, ModelConfig
from shardsage.publish.reading import Part, read_embeddings
from shardsage.sampling.times import Times
from shardsage.sampling.views import GraphView
from shardsage.store.cache import Store
from shardsage.store.ids import by_part
from shardsage.store.native import Array
from shardsage.summary import shown

if TYPE_CHECKING:
    from torch import Tensor

    from shardsage.nn.network import Network


MIN_NODES = 1_000  # that validation embeds, however large their neighbourhoods


def merit(metric: str, score: float) -> float:
    """A score turned so that higher is better. Among several labels, a metric is `<label name>/<metric>`."""
    return -score if metric.rpartition("/")[2] in ("rmse", "loss") else score


def is_clear(gains: Array) -> bool:
    """Whether the mean of these independent gains is over twice its standard error."""
    return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)))


class Trainers(Protocol):
    """Those who share the work of a validation."""

    def share(self, items: Array) -> Array: ...

    def gather[T](self, value: T) -> list[T]: ...


@dataclass(frozen=True)
class Scores:
    """One model's results on some rows, from which metrics follow for any subset of them."""

    rows: int
    metric: Callable[[str, Array], float]  # by name, over the rows at these positions


@dataclass(frozen=True)
class Coverage:
    """How much of a split is scored."""

    nodes: int
    of: int
    exact: bool = True  # whether each node's score is what `evaluate` would find


class Validation(Protocol):
    """Held-out rows, drawn once and scored for many sets of weights."""

    nodes: Array  # to embed. If not all fit a batch, the first are taken; empty if nothing can be scored
    fewest: int  # that have to be
    times: Times | None  # of each node, if they are questions that see less than the whole graph
    selects_by: tuple[str, ...]  # the metric that chooses the epoch, then those that break its ties
    gates_by: tuple[str, ...]  # a clear fall in any of them keeps a model from becoming current

    def coverage(self, embedded: int) -> Coverage:
        """If this many of `nodes` are embedded."""

    def score(
        self, config: ModelConfig, network: "Network", embeddings: "Tensor", trainers: Trainers
    ) -> Scores:
        """From the embeddings of the first of `nodes`."""


@dataclass(frozen=True)
class Embeddings:
    """Parquet files with a row for each node of the store."""

    parts: dict[int, Part]  # by the store's part, if it has nodes
    dim: int

    def only(self, parts: list[int]) -> "Embeddings":
        return Embeddings({part: self.parts[part] for part in parts}, self.dim)

    def of_part(self, part: int) -> Array:
        return _read((self.parts[part], None))

    def of_nodes(self, store: Store, nodes: Array) -> Array:
        """float32 [nodes, dim]."""
        wanted, positions = np.unique(nodes, return_inverse=True)
        work = [(self.parts[part], rows) for part, rows in by_part(wanted).items()]
        found = store.executor.map("reading embeddings", _read, work)
        return np.concatenate([np.empty((0, self.dim), np.float32), *found])[positions]


def _read(work: tuple[Part, Array | None]) -> Array:
    return read_embeddings(work[0].verified(), work[1])


class Published(Protocol):
    """The run that is evaluated."""

    embeddings: Embeddings

    def seeing(self, view: GraphView) -> AbstractContextManager[Embeddings]:
        """Its model's embeddings of a graph that may lack some of the edges."""


def shortfall(scores: dict[str, Any], split: str, metric: str) -> tuple[str, str] | None:
    """The best baseline that beats the embeddings, if one does, and the start of a sentence that says so."""
    own = scores[split][metric]
    theirs = {name: by[split][metric] for name, by in scores.items() if isinstance(by, dict) and split in by}
    best = max(theirs, key=lambda name: merit(metric, theirs[name]), default=None)
    if best is None or merit(metric, theirs[best]) <= merit(metric, own) or shown(own) == shown(theirs[best]):
        return None
    figures = f"{metric} {shown(own)} against {shown(theirs[best])}"
    return best, f"The embeddings lose to {best.replace('_', ' ')} ({figures})"


def cut_short(card: ModelCard, examples: int) -> str | None:
    """A cause for poor scores, if training ended while it still made progress."""
    train, history = card.train, card.history
    if card.best_epoch < len(history) or not history:
        return None
    if train.max_steps and train.max_steps * train.batch_size < train.epochs * examples:
        return f"train.max_steps ended training after {train.max_steps:,} steps"
    if len(history) > 1 and history[-1].loss > 0.98 * history[-2].loss:
        return None
    return f"training was still improving at its last epoch, {len(history)}; raise train.epochs"
